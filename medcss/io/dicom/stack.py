"""Parallel frames in order, and the regular grid that stands for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from medcss.errors import DataError
from medcss.io.dicom.frames import Frame
from medcss.io.dicom.pixels import read_pixels
from medcss.io.grid import LPS, ROUNDING_MM, affine_of
from medcss.io.guards import check_affine, check_size, notice
from medcss.io.hounsfield import AIR_HU
from medcss.io.volume import Mask

SAME_POSITION_MM = 0.01
WIDE_GAP, DOUBLE_GAP = 1.5, 1.9
"""Relative to the gaps beside it."""
MAX_REFINEMENT = 16
"""The regular grid may have this many times the slices of an uneven series."""
INT16 = np.iinfo(np.int16)


def normal_of(frame: Frame) -> np.ndarray:
    normal = np.cross(*frame.axes)
    return normal / np.linalg.norm(normal)


def depths_of(frames: Sequence[Frame]) -> np.ndarray:
    """Millimetres along the slice normal."""
    return np.array([frame.position for frame in frames]) @ normal_of(frames[0])


def nearest(sorted_values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.searchsorted((sorted_values[:-1] + sorted_values[1:]) / 2, wanted)


@dataclass(frozen=True, eq=False)
class Stack:
    frames: tuple[Frame, ...]
    depths: np.ndarray
    """Of each frame, ascending."""
    planes: np.ndarray
    """The depths of the regular grid. It has more planes than there are frames if the spacing is uneven."""

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> Self:
        """Order frames by position alone, and refuse those that make no volume."""
        depths = depths_of(frames)
        frames, depths = tuple(frames[n] for n in depths.argsort()), np.sort(depths)
        _check_gaps(frames, np.diff(depths))
        _check_straight(frames, depths)
        stack = cls(frames, depths, _regular_planes(frames, depths))
        check_size(frames[0].path.parent, stack.shape)
        check_affine(frames[0].path, stack.affine)
        return stack

    @property
    def even(self) -> bool:
        return len(self.planes) == len(self.frames)

    @property
    def nearest_frames(self) -> np.ndarray:
        """For each plane, the index of its frame."""
        return nearest(self.depths, self.planes)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.frames[0].shape, len(self.planes))

    @property
    def affine(self) -> np.ndarray:
        """Sheared under gantry tilt, since the third axis runs through the slices' positions."""
        return self.affine_at(0)

    def affine_at(self, index: int) -> np.ndarray:
        """The grid's affine, moved to start at one frame."""
        step = (self.frames[-1].position - self.frames[0].position) / (len(self.planes) - 1)
        return LPS @ affine_of(np.vstack([self.frames[index].axes, step]), self.frames[index].position)

    def locate(self, where: object, points: np.ndarray) -> int | None:
        """The frame in whose plane LPS+ points lie, or None if they are beyond the ends of the scan."""
        depths = points @ normal_of(self.frames[0])
        gaps = np.diff(self.depths)
        if depths.max() < self.depths[0] - gaps[0] / 2 or depths.min() > self.depths[-1] + gaps[-1] / 2:
            return None
        index = int(nearest(self.depths, depths.mean()))
        distance = np.abs(depths - self.depths[index]).max()
        if not distance <= gaps[max(index - 1, 0) : index + 1].min() / 4:
            raise DataError(
                f"{where} lies {distance:.1f} mm off the nearest slice, {self.frames[index].path.name}. "
                "Export the labels with the series that they were drawn on."
            )
        return index

    def read(self, modality: str) -> np.ndarray:
        """Rescaled voxels on the regular grid, as int16 where that loses nothing."""
        slices = np.empty((len(self.frames), *self.frames[0].shape[::-1]), np.int16)
        for index, (frame, stored) in enumerate(zip(self.frames, read_pixels(self.frames), strict=True)):
            padding = _padded(frame, stored)
            if slices.dtype == np.int16 and _fits_int16(frame, stored):
                np.add(stored, int(frame.intercept), out=slices[index], dtype=np.int32, casting="unsafe")
            else:
                slices = slices.astype(np.float32, copy=False)
                slices[index] = np.nan_to_num(stored * frame.slope + frame.intercept, posinf=0, neginf=0)
            if padding is not None:
                background = AIR_HU if modality == "CT" else slices[index][~padding].min(initial=0)
                np.copyto(slices[index], background, where=padding)
        return (slices if self.even else self._interpolate(slices)).T

    def _interpolate(self, slices: np.ndarray) -> np.ndarray:
        gaps = np.diff(self.depths)
        notice(
            f"{self.frames[0].path.parent}: slices are {gaps.min():.3g} to {gaps.max():.3g} mm apart; "
            f"interpolated from their true positions to {self.planes[1] - self.planes[0]:.3g} mm"
        )
        result = np.empty((len(self.planes), *slices.shape[1:]), np.float32)
        for plane, place in zip(result, np.interp(self.planes, self.depths, range(len(slices))), strict=True):
            below = min(int(place), len(slices) - 2)
            weight = np.float32(place - below)
            plane[:] = (1 - weight) * slices[below] + weight * slices[below + 1]
        return result

    def to_grid(self, slices: dict[int, np.ndarray]) -> Mask:
        """A mask on the regular grid, from (column, row) masks on some of the frames."""
        array = np.zeros(self.shape, bool, order="F")
        for plane, index in enumerate(self.nearest_frames.tolist()):
            if index in slices:
                array[..., plane] = slices[index]
        return Mask.of(array)

    def to_frames(self, mask: Mask) -> dict[int, np.ndarray]:
        """For each frame that a mask reaches, its (column, row) part within the mask's box."""
        planes = nearest(self.planes, self.depths) - mask.box[2].start
        parts = {n: mask.inside[..., plane] for n, plane in enumerate(planes) if 0 <= plane < mask.inside.shape[2]}
        return {index: part for index, part in parts.items() if part.any()}


def _padded(frame: Frame, stored: np.ndarray) -> np.ndarray | None:
    """Where a frame is padded. Padding reaches the border, and lies outside the range of the image's own values."""
    if frame.padding is None:
        return None
    low, high = frame.padding
    border = np.concatenate([stored[0], stored[-1], stored[:, 0], stored[:, -1]])
    if not ((low <= border) & (border <= high)).any():
        return None
    least, most = stored.min(), stored.max()
    if least < low and high < most:
        return None
    return stored <= high if low <= least else stored >= low


def _fits_int16(frame: Frame, stored: np.ndarray) -> bool:
    whole = frame.slope == 1 and frame.intercept.is_integer() and stored.dtype.kind in "iu" and stored.itemsize <= 2
    return whole and INT16.min <= stored.min() + frame.intercept and stored.max() + frame.intercept <= INT16.max


def _check_gaps(frames: Sequence[Frame], gaps: np.ndarray) -> None:
    """Tell a missing slice from a change of spacing: by a skipped number, or by one double gap among regular ones."""
    if gaps.min() < SAME_POSITION_MM:
        first, second = frames[int(gaps.argmin()) :][:2]
        raise DataError(
            f"{first.path} and {second.path.name}: two slices at one position, and no tag tells their volumes apart. "
            "Export one volume for each series."
        )
    steps = np.diff([math.nan if frame.number is None else frame.number for frame in frames])
    numbered = (steps > 0).all() or (steps < 0).all()
    for n, gap in enumerate(gaps):
        beside = [gaps[m] for m in (n - 1, n + 1) if 0 <= m < len(gaps)] or [gap]
        skipped = numbered and abs(steps[n]) > np.abs(steps).min() and gap > WIDE_GAP * min(beside)
        if skipped or (gap > DOUBLE_GAP * max(beside) and (len(beside) == 2 or not numbered)):
            raise DataError(
                f"{frames[n].path.parent}: a slice is missing between {frames[n].path.name} and "
                f"{frames[n + 1].path.name}, which are {gap:.3g} mm apart in place of {min(beside):.3g}. "
                "Export the whole series again."
            )


def _check_straight(frames: Sequence[Frame], depths: np.ndarray) -> None:
    positions = np.array([frame.position for frame in frames])
    line = positions[0] + np.outer((depths - depths[0]) / np.ptp(depths), positions[-1] - positions[0])
    distances = np.linalg.norm(positions - line, axis=1)
    if distances.max() > 2 * ROUNDING_MM:
        raise DataError(
            f"{frames[distances.argmax()].path}: lies {distances.max():.1f} mm to the side of the other slices. "
            "Export the series again, with one field of view."
        )


def _regular_planes(frames: Sequence[Frame], depths: np.ndarray) -> np.ndarray:
    """The frames' own spacing if it is even, else one as fine as their finest, so that each keeps a plane."""
    even, finest = np.linspace(depths[0], depths[-1], len(depths)), np.diff(depths).min()
    if np.abs(even - depths).max() <= min(ROUNDING_MM, finest / 4):
        return even
    count = max(math.ceil(np.ptp(depths) / finest - 0.01), len(depths)) + 1
    if count > MAX_REFINEMENT * len(depths):
        raise DataError(
            f"{frames[0].path.parent}: some slices are only {finest:.2g} mm apart, as if two scans were mixed. "
            "Export one acquisition."
        )
    return np.linspace(depths[0], depths[-1], count)
