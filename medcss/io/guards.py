"""What every reader does about a file that is damaged, absurd or in need of repair."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from medcss.errors import DataError, MedcssError
from medcss.io.hounsfield import AIR_HU
from medcss.io.library_warnings import hiding_warnings

MAX_VOXELS = 1 << 31
MAX_DEFLATE_RATIO = 1032
SPACING_RANGE_MM = (1e-3, 1e3)
LARGEST_VALUE = float(np.finfo(np.float32).max)
MIN_SQUARENESS = 0.1
"""A voxel's volume over that of a box with the same edges. A gantry tilt of 30 degrees gives 0.87."""

log = logging.getLogger("medcss.io")
_said: ContextVar[set[str] | None] = ContextVar("said", default=None)
_silent: ContextVar[bool] = ContextVar("silent", default=False)
_said_of_all: ContextVar[set[str] | None] = ContextVar("said_of_all", default=None)
_max_bytes: ContextVar[float] = ContextVar("max_bytes", default=math.inf)


def notice(message: str, *, once: bool = False) -> None:
    """Tell the user of a repair, in one line. With `once`, only one case of a data set says it."""
    if _silent.get():
        return
    said = (_said_of_all if once else _said).get()
    if said is None or message not in said:
        log.warning("%s", message)
    if said is not None:
        said.add(message)


@contextmanager
def remembering(said: set[str], said_of_all: set[str] | None = None) -> Iterator[None]:
    """Within the block, give no notice that is already in `said`, or in `said_of_all` if it is given `once`."""
    tokens = _said.set(said), _said_of_all.set(said if said_of_all is None else said_of_all)
    try:
        yield
    finally:
        _said.reset(tokens[0])
        _said_of_all.reset(tokens[1])


@contextmanager
def unpacking_at_most(limit_bytes: int) -> Iterator[None]:
    """Within the block, refuse a file whose voxels would take more memory than this."""
    token = _max_bytes.set(limit_bytes)
    try:
        yield
    finally:
        _max_bytes.reset(token)


@contextmanager
def without_notices() -> Iterator[None]:
    """For a look at what the user did not ask for."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a bad file into an error that names the file, and hide its warnings."""
    try:
        with hiding_warnings():
            yield
    except MedcssError:
        raise
    except FileNotFoundError:
        raise DataError(f"{path}: no such file. Restore it, or correct the path.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise DataError(f"{path}: cannot be opened ({error.strerror}). Check the path and its permissions.") from None
    except MemoryError:
        raise DataError(f"{path}: too large for the free memory. Crop it, or use a larger machine.") from None
    except Exception as error:  # parsers raise every kind of error on damaged bytes
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise DataError(f"{path}: truncated, damaged or not {kind} ({cause}). Copy or export it again.") from None


def report_cut(where: str, border: str, *, is_left: bool) -> None:
    """Tell of a structure that goes beyond a border of its scan, or refuse it if nothing of it is left."""
    if not is_left:
        raise DataError(f"{where} lies wholly outside the scan. Export the scan that it was drawn on.")
    notice(f"{where} goes on beyond the {border} of the scan, and is cut there")


def sized(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def check_size(where: Path | str, shape: Sequence[int]) -> None:
    if min(shape) < 1 or math.prod(map(int, shape)) > MAX_VOXELS:
        raise DataError(
            f"{where}: claims {sized(shape)} voxels, and the limit is {MAX_VOXELS:,}. "
            "Export it again if it is damaged, or crop it."
        )


def check_unpacked(path: Path, size_bytes: int) -> None:
    if size_bytes > (limit := _max_bytes.get()):
        raise DataError(f"{path}: unpacks to {size_bytes:,} bytes, and the limit is {limit:,}. Crop it.")


def check_stored(path: Path, shape: Sequence[int], voxel_bytes: int, *, deflated: bool) -> None:
    """Refuse, before anything is allocated, a header that claims more than its file can hold."""
    check_size(path, shape)
    check_unpacked(path, math.prod(map(int, shape)) * voxel_bytes)
    if math.prod(map(int, shape)) * voxel_bytes > path.stat().st_size * (MAX_DEFLATE_RATIO if deflated else 1):
        raise DataError(f"{path}: truncated: too short for its {sized(shape)} voxels. Copy or export it again.")


@np.errstate(all="ignore")
def check_affine(where: Path | str, affine: np.ndarray) -> None:
    low, high = SPACING_RANGE_MM
    edges = np.linalg.norm(affine[:3, :3], axis=0)
    if not (
        np.isfinite(affine).all()
        and low <= edges.min() <= edges.max() <= high
        and abs(np.linalg.det(affine[:3, :3])) >= MIN_SQUARENESS * edges.prod()
    ):
        raise DataError(
            f"{where}: its geometry is impossible (voxels of {sized(edges.round(4).tolist())} mm, or parallel axes). "
            "Export it again from the source."
        )


def finite(where: Path | str, array: np.ndarray, modality: str | None) -> np.ndarray:
    """(channel, i, j, k) voxels with background in place of NaN and infinity. A clean array is not copied."""
    if array.dtype.kind != "f" or -LARGEST_VALUE <= float(array.min()) <= float(array.max()) <= LARGEST_VALUE:
        return array
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    void = ~np.isfinite(array)
    if void.all(axis=(1, 2, 3)).any():
        channel = " of one of its channels" if len(array) > 1 else ""
        raise DataError(f"{where}: no voxel{channel} is a finite number. Export it again.")
    lowest = array.min(axis=(1, 2, 3), keepdims=True, where=~void, initial=np.inf)
    background = np.full_like(lowest, AIR_HU) if modality == "CT" else lowest
    np.copyto(array, background, where=void)
    values = ", ".join(f"{value:g}" for value in np.unique(background[void.any(axis=(1, 2, 3))]))
    notice(f"{where}: {np.count_nonzero(void):,} NaN or infinite voxels are read as background ({values})")
    return array
