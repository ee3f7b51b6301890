"""Scans that are kept as volume files, in any of the formats."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.channels import stack_channels
from medcss.io.formats import metaimage, nifti, nrrd
from medcss.io.guards import check_affine, finite, notice, reading, sized
from medcss.io.volume import Volume

SUFFIX = re.compile(r"(\.nii|\.nii\.gz|(\.seg)?\.nrrd|\.mha)$", re.IGNORECASE)
MAX_UNDECLARED_CHANNELS = 8


def suffix_of(path: Path) -> str:
    """The suffix that makes `path` a volume file, in lower case, or nothing."""
    match = SUFFIX.search(path.name)
    return match[0].lower() if match else ""


def stem_of(path: Path) -> str:
    return SUFFIX.sub("", path.name)


def by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in files:
        groups.setdefault(stem_of(path), []).append(path)
    return groups


def is_nifti(path: Path) -> bool:
    return suffix_of(path).startswith(".nii")


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files such as macOS's `._` companions."""
    with reading(folder, "a folder"):
        return sorted(path for path in folder.iterdir() if not path.name.startswith(".")) if folder.is_dir() else []


def volume_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if suffix_of(path) and not path.is_dir()]


@dataclass(frozen=True)
class Stored:
    """What a file holds, before anything is repaired."""

    array: np.ndarray
    affine: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]


def read_volume(path: Path) -> Stored:
    """A file's voxels and geometry. Whatever it has beyond three axes becomes channels."""
    if not (suffix := suffix_of(path)):
        raise DataError(f"{path}: not a .nii, .nii.gz, .nrrd or .mha file. Convert it to one of these.")
    array, affine = (nifti.read if is_nifti(path) else metaimage.read if suffix == ".mha" else nrrd.read)(path)
    check_affine(path, affine)
    if array.dtype.kind not in "iuf":
        raise DataError(f"{path}: holds colour or complex voxels. Export it with one real number for each voxel.")
    if array.ndim < 3 or sum(n > 1 for n in array.shape[3:]) > 1:
        raise DataError(f"{path}: has {sized(array.shape)} voxels, which is no volume. Export one 3-D scan.")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return Stored(np.moveaxis(array.reshape(*array.shape[:3], -1, order="F"), -1, 0), affine)


@dataclass(frozen=True)
class FileScan:
    """One file with all of a scan's channels, or one file for each."""

    files: tuple[Path, ...]
    modality: str | None = None
    channels: int | None = None
    """How many its data set declares."""

    def load(self) -> Volume:
        image = stack_channels([self._read(path) for path in self.files], self.files, self.modality)
        self._check_channels(len(image.array))
        return image

    def _read(self, path: Path) -> Volume:
        stored = read_volume(path)
        array = finite(path, stored.array, self.modality)
        return Volume(
            array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array, stored.affine, self.modality
        )

    def _check_channels(self, found: int) -> None:
        path, remedy = self.files[0], "If it is a time series, export the one time point to segment."
        if self.channels is not None and found != self.channels:
            raise DataError(f"{path}: holds {found} volume(s), and its data set declares {self.channels}. {remedy}")
        if self.channels is None and found > len(self.files):
            if found > MAX_UNDECLARED_CHANNELS:
                raise DataError(f"{path}: holds {found} volumes, too many for channels. {remedy}")
            notice(f"{path}: its {found} volumes are read as channels. {remedy}")
