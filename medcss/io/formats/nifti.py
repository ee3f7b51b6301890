"""NIfTI-1 and NIfTI-2 files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import igzip
from nibabel import Nifti1Header, Nifti2Header
from nibabel.spatialimages import HeaderDataError

from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.io.checksum import STAMP, stamp_of_voxels
from medcss.io.formats.stored import Stored, read_voxels, unpacked
from medcss.io.grid import LPS, ROUNDING_MM, corner_shift
from medcss.io.guards import check_stored, notice, reading, sized

GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
MM_PER_UNIT = {1: 1000.0, 3: 0.001}
"""By the low three bits of xyzt_units: metres and microns. Anything else is millimetres."""


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as raw, unpacked(raw, deflated=_is_gzip(path)) as file:
        yield file


def read_header(path: Path) -> Nifti1Header:
    with reading(path, "NIfTI"), _open(path) as file:
        block = file.read(Nifti2Header.sizeof_hdr)
        for kind in (Nifti1Header, Nifti2Header):
            if kind.may_contain_header(block):
                return kind(block[: kind.sizeof_hdr], check=False)
        raise ValueError("no NIfTI header")


def read(path: Path, data: Path | None = None) -> Stored:
    """The voxels, rescaled. `data` holds them if `path` is only a header."""
    header, source = read_header(path), data or path
    with reading(source, "NIfTI"), _open(source) as file:
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        check_stored(source, shape, dtype.itemsize, deflated=_is_gzip(source))
        affine = _affine(path, header)
        file.seek(max(header.get_data_offset(), 0 if data else header.single_vox_offset))
        array = read_voxels(file, shape, dtype)
        file.read(1)  # gzip verifies its checksum on reaching the end
        slope, intercept = header.get_slope_inter()
    if array.dtype.names and array.squeeze().ndim == 2:
        colours = np.stack([np.atleast_3d(array[colour]) for colour in "RGB"], axis=-1)
        return Stored.of(path, colours, affine, rgb=True)
    if slope is not None and (slope, intercept) != (1, 0) and array.dtype.kind in "iuf":
        array = array.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    return Stored.of(path, array, affine)


@np.errstate(all="ignore")  # absurd numbers are refused afterwards
def _affine(path: Path, header: Nifti1Header) -> np.ndarray:
    """The sform where there is one, else the qform."""
    scale = np.diag([MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)] * 3 + [1.0])
    sform, qform = header.get_sform() if header["sform_code"] > 0 else None, _qform(header)
    is_2d = (*header.get_data_shape(), 1, 1)[2] == 1
    if is_2d and sform is None and qform is None:
        sizes = np.abs(header["pixdim"][1:3])
        return scale @ LPS @ np.diag([*sizes, 0, 1]) if sizes.all() else LPS
    if sform is not None:
        sform = _with_spacing(path, sform, qform, header["pixdim"][1 : 3 if is_2d else 4])
    if sform is not None and qform is not None:
        _compare_forms(path, scale @ sform, scale @ qform, (*header.get_data_shape(), 1, 1))
    if (form := qform if sform is None else sform) is None:
        raise DataError(f"{path}: has neither sform nor qform, so left and right are unknown. Convert it again.")
    return scale @ form


def _with_spacing(path: Path, sform: np.ndarray, qform: np.ndarray | None, pixdim: np.ndarray) -> np.ndarray:
    """Some converters put only the directions in the sform, and the voxel size only in pixdim."""
    edges, stated = np.linalg.norm(sform[:3, : len(pixdim)], axis=0), np.abs(pixdim.astype(float))
    if not (stated > 0).all() or np.allclose(stated, edges, rtol=0.01) or np.allclose(stated, 1):
        return sform
    sizes = f"voxels of {sized(edges.round(3).tolist())}, and pixdim says {sized(stated.round(3).tolist())}"
    if np.allclose(edges, 1, atol=1e-3):
        notice(f"{path}: its sform has {sizes}; the size in pixdim is used")
        return sform * [*stated, 1, 1][:4]
    if qform is None:  # which holds pixdim, and is compared with the sform anyway
        notice(f"{path}: its sform has {sizes}; the sform is used")
    return sform


def _qform(header: Nifti1Header) -> np.ndarray | None:
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads 0 as 1
    try:
        return header.get_qform() if header["qform_code"] > 0 else None
    except (HeaderDataError, ValueError):
        return None


def _compare_forms(path: Path, sform: np.ndarray, qform: np.ndarray, shape: tuple[int, ...]) -> None:
    mirrored = np.linalg.det(sform) * np.linalg.det(qform) < 0
    if mirrored or sform[0, :3] @ qform[0, :3] < 0:
        raise DataError(
            f"{path}: its qform and sform disagree on left and right. "
            "Find out which is true and set the other's code to 0, or convert it again."
        )
    # A quaternion in single precision is poor near a half turn, so only a difference of a voxel counts.
    distance = np.linalg.norm(corner_shift(sform, qform, shape))
    if distance > np.linalg.norm(sform[:3, :3], axis=0).min():
        notice(f"{path}: qform and sform differ by up to {distance:.1f} mm; the sform is used")


def is_unreviewed(path: Path) -> bool:
    """Whether the file holds a result of medcss, with the voxels that it was written with."""
    stamp = read_header(path)["intent_name"].item().decode("latin-1")
    return bool(STAMP.fullmatch(stamp)) and stamp == stamp_of_voxels(np.moveaxis(read(path).array, 0, -1))


def write(
    path: Path, array: np.ndarray, affine: np.ndarray, *, like: Nifti1Header | None = None, unreviewed: bool = False
) -> None:
    """Write (i, j, k, ...) voxels. `like` gives its geometry bit for bit, and nothing else of its header."""
    with atomic_path(path) as draft, draft.open("wb") as file:
        _write_to(file, array, _header(array, affine, like, unreviewed), deflated=_is_gzip(path))


def encode(
    array: np.ndarray,
    affine: np.ndarray,
    *,
    like: Nifti1Header | None = None,
    unreviewed: bool = False,
    deflated: bool = True,
) -> bytes:
    """The content that `write` gives a .nii.gz file or, unless `deflated`, a .nii file."""
    file = io.BytesIO()
    _write_to(file, array, _header(array, affine, like, unreviewed), deflated=deflated)
    return file.getvalue()


def _write_to(raw: BinaryIO, array: np.ndarray, header: Nifti1Header, *, deflated: bool) -> None:
    with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=raw, mtime=0) if deflated else nullcontext(raw) as file:
        header.write_to(file)
        file.write(np.ascontiguousarray(array.T).data)


def _header(array: np.ndarray, affine: np.ndarray, like: Nifti1Header | None, unreviewed: bool) -> Nifti1Header:
    header = Nifti1Header() if like is None else type(like)()
    same_size = like is not None and np.prod(like.get_data_shape()) == array.size
    header.set_data_shape(like.get_data_shape() if like is not None and same_size else array.shape)
    header.set_data_dtype(array.dtype)
    header.set_data_offset(header.single_vox_offset)
    header.set_slope_inter(1, 0)
    if unreviewed:
        header["intent_name"] = stamp_of_voxels(array).encode()
    if like is None:
        _set_geometry(header, affine)
    else:
        for field in GEOMETRY_FIELDS:
            header[field] = like[field]
    return header


def _set_geometry(header: Nifti1Header, affine: np.ndarray) -> None:
    header.set_xyzt_units("mm")
    header.set_sform(affine, code="scanner")
    header.set_qform(affine, code="scanner")
    if np.linalg.norm(corner_shift(affine, header.get_qform(), header.get_data_shape())) > ROUNDING_MM:
        header["qform_code"] = 0  # it cannot hold a shear
