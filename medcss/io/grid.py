"""Affines: where a voxel grid lies in the patient."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medcss.errors import DataError

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Turns an affine into RAS+ from DICOM's and ITK's LPS+, and back."""

ROUNDING_MM = 0.1
"""Positions that are this close are the same position, written with fewer digits."""

MM_PER_UNIT = {
    **dict.fromkeys(("", "?", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("um", "μm", "micron", "micrometer", "micrometre"), 0.001),
}


def mm_per_unit(where: Path | str, unit: str) -> float:
    """The length of a unit that a header names in words. One that it leaves blank is a millimetre."""
    key = unit.strip().casefold()
    key = key.removesuffix("s") if len(key) > len("ms") else key
    if key not in MM_PER_UNIT:
        raise DataError(f"{where}: measures its voxels in '{unit[:20]}'. Export it in m, cm, mm or µm.")
    return MM_PER_UNIT[key]


def transform(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ affine[:3, :3].T + affine[:3, 3]


def corner_shift(first: np.ndarray, second: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The longest vector between the places where two affines put a voxel of a grid."""
    corners = np.array(list(itertools.product(*((0, n - 1) for n in shape[:3]))))
    shifts = transform(first - second, corners)
    return shifts[np.linalg.norm(shifts, axis=1).argmax()]


def affine_of(axes: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """From one row for each axis, giving the step from a voxel to the next. What a 2-D grid lacks is zero."""
    affine = np.diag([0.0, 0, 0, 1])
    affine[: len(origin), : len(axes)], affine[: len(origin), 3] = np.transpose(axes), origin
    return affine
