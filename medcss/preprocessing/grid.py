"""The way from a scan's own grid to a step's, and exactly back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from nibabel import orientations

from medcss.io.boxes import Box, bounding_box, intersect, relative, shifted, sizes, whole
from medcss.io.volume import Volume
from medcss.preprocessing.plan import Preprocessing

KEEP_SLICES_WITHIN = 1.6
KEEP_PIXELS_WITHIN = 1.25
"""An axis whose spacing is within this factor of the view's is left alone: training covers such scales, and
interpolation would only blur a small structure."""
SLAB_VOXELS = 1 << 20
"""Slices are converted and shrunk so many voxels at a time, which stay in the processor's cache."""
BAND = 32
"""So many new indices along an axis are computed together, from the few old ones that they need."""


@dataclass(frozen=True, eq=False)
class CroppedArray:
    """A box of values in a larger grid that is zero elsewhere."""

    box: Box
    values: torch.Tensor

    def permuted(self, axes: Sequence[int]) -> Self:
        return type(self)(tuple(self.box[axis] for axis in axes), self.values.permute(*axes))

    def cropped(self, box: Box) -> Self:
        shared = intersect(self.box, box)
        return type(self)(shared, self.values[relative(shared, self.box)])


@dataclass(frozen=True)
class Axes:
    """A scan's axes in the order (slice, row, column), each pointing right, anterior or superior."""

    order: tuple[int, ...]
    """For each of them, the file's axis."""
    flipped: tuple[int, ...]
    """The file's axes that point the other way."""

    @classmethod
    def of(cls, image: Volume, slice_axis: int) -> Self:
        world, sign = orientations.io_orientation(image.affine).T
        order = tuple(int(np.flatnonzero(world == axis)[0]) for axis in world_axes(slice_axis))
        return cls(order, tuple(map(int, np.flatnonzero(sign < 0))))

    def apply(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, self.flipped).transpose(self.order)

    def undo(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array.transpose(np.argsort(self.order)), self.flipped)

    def flip_box(self, box: Box, shape: tuple[int, ...]) -> Box:
        ends = enumerate(zip(box, shape, strict=True))
        return tuple(slice(n - s.stop, n - s.start) if axis in self.flipped else s for axis, (s, n) in ends)


def world_axes(slice_axis: int) -> tuple[int, ...]:
    """The RAS axes along slices, rows and columns."""
    return (slice_axis, *(axis for axis in (2, 1, 0) if axis != slice_axis))


@dataclass(frozen=True)
class Grid:
    """A crop of a scan, reordered and resampled."""

    axes: Axes
    source_shape: tuple[int, ...]
    crop: Box
    """Along the reordered axes, in the scan's voxels."""
    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    @classmethod
    def of(cls, image: Volume, axes: Axes, crop: Box, view: Preprocessing) -> Self:
        native = image.spacing[list(axes.order)]
        wanted = np.array([view.slice_mm, view.pixel_mm, view.pixel_mm])
        near = np.abs(np.log(native / wanted)) <= np.log([KEEP_SLICES_WITHIN, KEEP_PIXELS_WITHIN, KEEP_PIXELS_WITHIN])
        size = np.array(sizes(crop))
        shape = np.where(near | (size == 1), size, np.maximum(1, np.round(size * native / wanted))).astype(int)
        return cls(axes, image.shape, crop, tuple(shape.tolist()), tuple((native * size / shape).tolist()))

    def forward(self, box: Box, array: np.ndarray, *, floor: float | None = None) -> CroppedArray:
        """Bring the values in one box of the scan onto this grid."""
        flipped = self.axes.flip_box(box, self.source_shape)
        box = tuple(flipped[axis] for axis in self.axes.order)
        shared = intersect(box, self.crop)
        source, box, old = self.axes.apply(array)[relative(shared, box)], relative(shared, self.crop), sizes(self.crop)

        def as_floats(part: np.ndarray) -> CroppedArray:
            values = torch.from_numpy(part.astype(np.float32, order="C"))
            return CroppedArray(box, values if floor is None else values.clamp_min_(floor))

        if source.size <= SLAB_VOXELS or math.prod(self.shape[1:]) >= math.prod(old[1:]):
            return resample(as_floats(source), old, self.shape)
        halfway, parts = (old[0], *self.shape[1:]), np.array_split(source, math.ceil(source.size / SLAB_VOXELS))
        slabs = [resample(as_floats(part), old, halfway) for part in parts]
        values = torch.from_numpy(np.concatenate([slab.values.numpy() for slab in slabs]))
        return resample(CroppedArray(slabs[0].box, values), halfway, self.shape)

    def forward_in_slabs(self, array: np.ndarray, *, floor: float | None = None) -> Iterator[CroppedArray]:
        """Bring the whole scan onto this grid: a few slices at a time, unless it is resampled across them."""
        axis, resampled = self.axes.order[0], self.shape[0] != sizes(self.crop)[0]
        slabs = 1 if resampled else min(math.ceil(array.size / SLAB_VOXELS), array.shape[axis])
        for slices in np.array_split(np.arange(array.shape[axis]), slabs):
            box = list(whole(array.shape))
            box[axis] = slice(int(slices[0]), int(slices[-1]) + 1)
            yield self.forward(tuple(box), array[*box], floor=floor)

    def forward_nearest(self, cropped: np.ndarray) -> np.ndarray:
        """For each voxel of this grid, the nearest of an array that has the crop's axes and shape."""
        for axis, (old, new) in enumerate(zip(cropped.shape, self.shape, strict=True)):
            if old != new:
                cropped = cropped[(slice(None),) * axis + (((np.arange(new) + 0.5) * old / new).astype(int),)]
        return cropped

    def forward_slices(self, axis: int, chosen: np.ndarray) -> CroppedArray:
        """The share of each voxel that lies in the `chosen` slices across one axis of the scan."""
        own = self.axes.order.index(axis)
        shares = torch.from_numpy(
            (chosen[::-1] if axis in self.axes.flipped else chosen)[self.crop[own]].copy()
        ).float()
        shares = _triangle_weights(len(shares), self.shape[own]) @ shares
        along = [-1 if other == own else 1 for other in range(3)]
        return CroppedArray(whole(self.shape), shares.half().view(along).expand(self.shape))

    def inverse(self, patch: CroppedArray) -> CroppedArray:
        """Bring values back to a box of the scan."""
        patch = resample(patch, self.shape, sizes(self.crop))
        box = shifted(patch.box, self.crop)
        unordered = tuple(box[axis] for axis in np.argsort(self.axes.order))
        values = torch.from_numpy(self.axes.undo(patch.values.numpy()).copy())
        return CroppedArray(self.axes.flip_box(unordered, self.source_shape), values)


def resample(patch: CroppedArray, old: tuple[int, ...], new: tuple[int, ...]) -> CroppedArray:
    """Linear, one axis at a time, smoothing where it shrinks. Both grids have the same outer faces."""
    box, values = list(patch.box), patch.values
    for axis in sorted(range(3), key=lambda a: new[a] / old[a]):
        if old[axis] != new[axis]:
            box[axis], bands = _bands(old[axis], new[axis], box[axis].start, box[axis].stop)
            values = torch.cat([_multiply_along(axis, weights, values, band) for band, weights in bands], axis)
    return CroppedArray(tuple(box), values)


@lru_cache(maxsize=16)
def _bands(old: int, new: int, start: int, stop: int) -> tuple[slice, list[tuple[slice, torch.Tensor]]]:
    """The new indices that the old ones from `start` to `stop` reach, and their weights without most of the zeros."""
    weights = _triangle_weights(old, new)[:, start:stop]
    [reached] = bounding_box(weights.any(1).numpy())
    blocks = weights[reached].split(BAND)
    bands = [bounding_box(block.any(0).numpy())[0] for block in blocks]
    return reached, [(band, block[:, band].contiguous()) for band, block in zip(bands, blocks, strict=True)]


def _multiply_along(axis: int, weights: torch.Tensor, values: torch.Tensor, band: slice) -> torch.Tensor:
    """No axis is moved, since that copy takes longer than the product."""
    if axis == 0:
        return (weights @ values[band].flatten(1)).unflatten(1, values.shape[1:])
    if axis == 1:
        return torch.bmm(weights.expand(len(values), -1, -1), values[:, band])
    return (values.flatten(0, 1)[:, band] @ weights.T).view(*values.shape[:2], len(weights))


@lru_cache(maxsize=16)
def _triangle_weights(old: int, new: int) -> torch.Tensor:
    step = old / new
    distance = ((torch.arange(new)[:, None] + 0.5) * step - 0.5 - torch.arange(old)).abs()
    weights = (1 - distance / max(step, 1)).clamp_min(0)
    return weights / weights.sum(dim=1, keepdim=True)
