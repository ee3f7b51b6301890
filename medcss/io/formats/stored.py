"""What the readers of all formats share: the voxels as a file holds them, and how they are taken from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Self, cast

import numpy as np
from isal import igzip  # more than twice as fast as gzip

from medcss.errors import DataError
from medcss.io.grid import LPS
from medcss.io.guards import check_affine, sized

CHUNK_BYTES = 1 << 22


@dataclass(frozen=True, eq=False)
class Stored:
    """A file's voxels, be they a scan or labels, before anything is repaired."""

    array: np.ndarray
    """(volume, i, j, k)."""
    affine: np.ndarray
    has_spacing: bool = True
    rgb: bool = False

    @classmethod
    def of(cls, path: Path | str, array: np.ndarray, affine: np.ndarray | None, *, rgb: bool = False) -> Self:
        """From (i, j) or (i, j, k, ...) voxels. Only a single slice may lack an affine."""
        if array.dtype.kind not in "iuf":
            raise DataError(f"{path}: holds colour or complex voxels. Export it with one real number for each voxel.")
        if array.ndim < 2 or sum(n > 1 for n in array.shape[3:]) > 1:
            raise DataError(f"{path}: has {sized(array.shape)} voxels, which is no volume. Export one 3-D scan.")
        array = np.atleast_3d(array).astype(array.dtype.newbyteorder("="), copy=False)
        is_2d = array.shape[2] == 1
        if affine is None and not is_2d:
            raise DataError(f"{path}: does not say how it lies in the patient. Export it with its geometry.")
        affine = LPS if affine is None else _with_thickness(affine) if is_2d else affine
        check_affine(path, affine)
        # Writers put pixels of 1 x 1 where they know no size.
        has_spacing = not (is_2d and np.allclose(np.linalg.norm(affine[:3, :2], axis=0), 1))
        return cls(np.moveaxis(array.reshape(*array.shape[:3], -1, order="F"), -1, 0), affine, has_spacing, rgb)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]


@np.errstate(all="ignore")  # absurd numbers are refused afterwards
def _with_thickness(affine: np.ndarray) -> np.ndarray:
    """The header of a single slice need not have a third axis."""
    if affine[:3, 2].any():
        return affine
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    return np.column_stack([affine[:, :2], [*normal / np.linalg.norm(normal), 0], affine[:, 3]])


@contextmanager
def unpacked(file: BinaryIO, *, deflated: bool) -> Iterator[BinaryIO]:
    """The rest of an open file, through gzip if it is `deflated`."""
    with igzip.IGzipFile(fileobj=file, mode="rb") if deflated else file as stream:
        yield cast(BinaryIO, stream)


def read_voxels(file: BinaryIO, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """The next voxels of a stream, first axis fastest. However long the stream is, no more than these is unpacked."""
    array = np.empty(shape, dtype, order="F")
    buffer = array.reshape(-1, order="F").view(np.uint8)
    for start in range(0, buffer.size, CHUNK_BYTES):
        chunk = buffer[start : start + CHUNK_BYTES]
        if file.readinto(chunk.data) < chunk.size:  # type: ignore[attr-defined]
            raise EOFError("the voxels end early")
    return array


def data_file(header: Path, written: str) -> Path:
    """The one file that a detached header names. A header cannot make medcss read outside the header's folder."""
    name = PurePosixPath(written.replace("\\", "/"))
    if written.split()[0] == "LIST" or "%" in written:
        raise DataError(f"{header}: keeps its voxels in a file for each slice. Save it again with one data file.")
    if name.is_absolute() or ".." in name.parts or ":" in written:
        raise DataError(f"{header}: its voxels are in another folder ({name}). Put them beside it, and name them so.")
    return header.parent / name


def require_data_file(header: Path, data: Path) -> None:
    if not data.is_file():
        raise DataError(f"{header}: is only a header, and its voxels, {data.name}, are missing. Copy that file too.")
