"""Arrays that never travel without their geometry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from medcss.io.boxes import Box, bounding_box


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan on a regular grid, in the axis order of its file."""

    array: np.ndarray
    """(channel, i, j, k), finite, of any real type. Hounsfield units for CT."""
    affine: np.ndarray
    """4 x 4, from voxel indices to RAS+ millimetres. It may be oblique or sheared."""
    modality: str | None = None
    """A DICOM code such as "CT", "MR" or "PT", where the file or its data set states one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def spacing(self) -> np.ndarray:
        """Millimetres between voxels along i, j and k."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000


@dataclass(frozen=True, eq=False)
class Mask:
    """One structure on a volume's grid. Only its box is held, so many masks cost little more than one."""

    shape: tuple[int, ...]
    box: Box
    inside: np.ndarray
    """Booleans, with the shape of `box`."""

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        box = bounding_box(array)
        return cls(array.shape, box, array[box].astype(bool))

    @property
    def voxels(self) -> int:
        return int(np.count_nonzero(self.inside))

    def full(self) -> np.ndarray:
        array = np.zeros(self.shape, bool)
        array[self.box] = self.inside
        return array


@dataclass(frozen=True, eq=False)
class Labels:
    """What was annotated in one case. A structure without a mask here is unknown, not absent."""

    masks: Mapping[str, Mask]
    ignored: Mask | None = None
    """Voxels that count neither as a structure nor as background."""


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Structures on the grid of `image`."""

    image: Volume
    masks: Mapping[str, Mask]
    """Each structure whole, so masks may overlap. An empty mask means that it was not found."""
    values: Mapping[str, int]
    """Each structure's value in the label map."""
    label_map: np.ndarray
    """(i, j, k) unsigned integers, with overlaps settled."""
