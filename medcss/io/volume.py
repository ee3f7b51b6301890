"""Arrays that never travel without their geometry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from medcss.io.boxes import Box, bounding_box, hull, intersect, relative, sizes


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan on a regular grid, in the axis order of its file."""

    array: np.ndarray
    """(channel, i, j, k), finite, of any real type. Hounsfield units for CT."""
    affine: np.ndarray
    """4 x 4, from voxel indices to RAS+ millimetres. It may be oblique or sheared."""
    modality: str | None = None
    """A DICOM code such as "CT", "MR" or "PT", where the file or its data set states one."""
    acquired: np.ndarray | None = None
    """Where uneven slices were interpolated: for each k, the index of the nearest slice that was acquired."""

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

    def within(self, box: Box) -> np.ndarray:
        """Its booleans in any box of the grid."""
        array = np.zeros(sizes(box), bool)
        shared = intersect(box, self.box)
        if all(sizes(shared)):
            array[relative(shared, box)] = self.inside[relative(shared, self.box)]
        return array

    def __or__(self, other: "Mask") -> "Mask":
        box = hull([self.box, other.box])
        return Mask(self.shape, box, self.within(box) | other.within(box))


@dataclass(frozen=True, eq=False)
class SkippedSlices:
    """The slices on which nobody drew a structure, although it may be there."""

    axis: int
    """0, 1 or 2, for i, j or k of the image's array."""
    unlabelled: np.ndarray
    """A boolean for each slice along that axis."""

    def mask(self, shape: tuple[int, ...]) -> Mask:
        """These slices, whole, on a grid of `shape`."""
        [span] = bounding_box(self.unlabelled)
        box = tuple(span if axis == self.axis else slice(0, n) for axis, n in enumerate(shape))
        inside = np.zeros(sizes(box), bool)
        np.moveaxis(inside, self.axis, 0)[self.unlabelled[span]] = True
        return Mask(shape, box, inside)


@dataclass(frozen=True, eq=False)
class Labels:
    """What was annotated in one case. A structure without a mask here is unknown, not absent."""

    masks: Mapping[str, Mask]
    ignored: Mask | None = None
    """Voxels that count neither as a structure nor as background."""
    skipped: Mapping[str, SkippedSlices] = field(default_factory=dict)
    """For each structure that was drawn on only some slices, those that were left out."""

    def unknown(self, name: str) -> Mask | None:
        """The voxels where it is not known whether the structure is there: ignored ones, and its skipped slices."""
        if name not in self.skipped:
            return self.ignored
        skipped = self.skipped[name].mask(self.masks[name].shape)
        return skipped | self.ignored if self.ignored else skipped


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
    confidence: Mapping[str, float] = field(default_factory=dict)
    """For each structure that was looked for, an estimate of its mask's Dice."""
    notes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Reasons to review a structure's mask."""
