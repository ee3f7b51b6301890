"""Flat cuts through a scan and its structures, in true proportion and in the patient's own directions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from contourpy import contour_generator
from nibabel.orientations import io_orientation
from PIL import Image

from medcss.io.boxes import grow, hull, sizes, whole
from medcss.io.volume import Mask, Volume

CT_WINDOW_HU = (-200.0, 500.0)
AIR_BELOW_HU = -900
MARGIN_MM = 25
MIN_VIEW_MM = 160
THICK_MM, THICK_RATIO = 3.0, 2.5
"""Slices at least this far apart, and this many times their pixels' size, make blocky reformats."""
SHOWN_SLICES = 4


@dataclass(frozen=True)
class Plane:
    name: str
    normal: int
    across: int
    down: int
    """Axes of RAS+. Both run against their axis, which puts the patient's right on the left."""
    sides: str
    """At the left, right, top and bottom."""


PLANES = (Plane("axial", 2, 0, 1, "RLAP"), Plane("coronal", 1, 0, 2, "RLSI"), Plane("sagittal", 0, 1, 2, "APSI"))


@dataclass(frozen=True, eq=False)
class Section:
    title: str
    sides: str
    """Empty if the patient's directions are unknown."""
    pixels: np.ndarray
    """(row, column) or (row, column, colour), from 0 to 255."""
    size: tuple[float, float]
    """Its width and height, in the unit of the scan's spacing."""
    outlines: Mapping[str, Sequence[np.ndarray]]
    """Of the structures that it meets, the largest first: closed lines of (x, y), from the top left corner."""


class SectionCutter:
    """Cuts along a scan's own axes, where most of the structures show. `focus` outweighs them all."""

    def __init__(self, image: Volume, masks: Mapping[str, Mask], focus: Mask | None = None) -> None:
        voxels = {name: mask.voxels for name, mask in masks.items()}
        self.image, self.focus = image, focus if focus and focus.voxels else None
        self.masks = {name: masks[name] for name in sorted(masks, key=lambda name: -voxels[name]) if voxels[name]}
        self.box = hull([mask.box for mask in self.masks.values()]) if self.masks else whole(image.shape)
        patient_axes, self.signs = io_orientation(image.affine).T
        self.axis_of = np.argsort(patient_axes).tolist()
        """The scan's axis that is closest to each of RAS+."""

    def overview(self) -> list[Section]:
        """Three planes. Of thick slices, several as they were acquired. Of a 2-D image, itself."""
        if self.image.is_2d:
            return [self.best()]
        axis = self._thick_axis()
        if axis is None:
            return [self.cut(plane) for plane in PLANES]
        return [self.cut(self._plane_across(axis), index) for index in self._spread_slices(axis)]

    def best(self, pixels: int = 512) -> Section:
        """One section, which is axial unless the scan was acquired in thick slices of another plane."""
        axis = 2 if self.image.is_2d else self._thick_axis()
        return self.cut(PLANES[0] if axis is None else self._plane_across(axis), pixels=pixels)

    def cut(self, plane: Plane, index: int | None = None, *, pixels: int = 768) -> Section:
        """`pixels` limits the picture's longer side."""
        image = self.image
        normal, down, across = axes = [self.axis_of[axis] for axis in (plane.normal, plane.down, plane.across)]
        index = self._best_slice(normal) if index is None else index
        rows, columns = self._view(down), self._view(across)
        flips = [-int(self.signs[axis]) for axis in (down, across)]
        channels = slice(None) if image.rgb else self._channel
        flat = image.array.transpose(*(axis + 1 for axis in axes), 0)[index, rows, columns, channels]
        low, high = self._window
        grey = np.clip((flat[:: flips[0], :: flips[1]].astype(np.float32) - low) / (high - low), 0, 1)
        picture = Image.fromarray(np.rint(255 * grey).astype(np.uint8))
        picture.thumbnail((pixels, pixels))

        counts, spacing = np.array(sizes((columns, rows))), image.spacing[[across, down]]
        centre = np.array([columns.start, rows.start]) + (counts - 1) / 2
        outlines = {
            name: [((line - centre) * flips[::-1] + counts / 2) * spacing for line in lines]
            for name, mask in self.masks.items()
            if (lines := _outline(mask, axes, index))
        }
        width, height = (counts * spacing).tolist()
        sides = "" if image.is_2d else plane.sides
        return Section(self._title(plane, normal, index), sides, np.asarray(picture), (width, height), outlines)

    def _title(self, plane: Plane, axis: int, index: int) -> str:
        numbers = self._slice_numbers(axis)
        parts = [] if self.image.is_2d else [plane.name, f"slice {numbers[index] + 1} of {numbers[-1] + 1}"]
        if len(self.image.array) > 1 and not self.image.rgb:
            parts.append(f"channel {self._channel + 1}")
        return ", ".join(parts)

    def _plane_across(self, axis: int) -> Plane:
        return next(plane for plane in PLANES if self.axis_of[plane.normal] == axis)

    def _slice_numbers(self, axis: int) -> np.ndarray:
        """For each index along an axis, the slice that was acquired there."""
        acquired = self.image.acquired
        return acquired if axis == 2 and acquired is not None else np.arange(self.image.shape[axis])

    def _thick_axis(self) -> int | None:
        spacing = self.image.spacing * [
            n / (self._slice_numbers(axis)[-1] + 1) for axis, n in enumerate(self.image.shape)
        ]
        _, pixel, gap = np.sort(spacing)
        return int(spacing.argmax()) if gap >= max(THICK_MM, THICK_RATIO * pixel) else None

    def _spread_slices(self, axis: int) -> list[int]:
        """Acquired slices that lie evenly through the structures. The best slice is one of them."""
        span, numbers = self.box[axis], self._slice_numbers(axis)
        places = span.start + (np.arange(SHOWN_SLICES) + 0.5) / SHOWN_SLICES * (span.stop - span.start)
        best = self._best_slice(axis)
        places[np.abs(places - best).argmin()] = best
        return [int(np.median(np.flatnonzero(numbers == number))) for number in np.unique(numbers[places.astype(int)])]

    def _best_slice(self, axis: int) -> int:
        """Each structure has one vote, spread by its area, so that a small one counts as much as a large one."""
        votes = np.zeros(self.image.shape[axis])
        voters = [(mask, 1) for mask in self.masks.values()]
        for mask, weight in [*voters, (self.focus, 4 * len(voters))] if self.focus else voters:
            areas = np.count_nonzero(mask.inside, axis=tuple(other for other in range(3) if other != axis))
            votes[mask.box[axis]] += weight * np.sqrt(areas / areas.max())
        return int(votes.argmax()) if voters else len(votes) // 2

    def _view(self, axis: int) -> slice:
        """What to show along one axis: the structures and a margin, or all of a 2-D image."""
        size, spacing, span = self.image.shape[axis], self.image.spacing[axis], self.box[axis]
        wanted = max(span.stop - span.start + 2 * MARGIN_MM / spacing, MIN_VIEW_MM / spacing)
        width = size if self.image.is_2d else min(size, round(wanted))
        start = int(np.clip((span.start + span.stop - width) // 2, 0, size - width))
        return slice(start, start + width)

    @cached_property
    def _channel(self) -> int:
        """The one in which the largest structure stands out most from what is around it."""
        if len(self.image.array) == 1 or not self.masks:
            return 0
        mask = next(iter(self.masks.values()))
        box = grow(mask.box, (4, 4, 4), mask.shape)
        values = self.image.array[:, *box].reshape(len(self.image.array), -1).astype(np.float32)
        contrast = np.abs(values[:, mask.within(box).ravel()].mean(axis=1) - values.mean(axis=1))
        return int((contrast / (values.std(axis=1) + 1e-9)).argmax())

    @cached_property
    def _window(self) -> tuple[float, float]:
        sample = self.image.array[slice(None) if self.image.rgb else self._channel, ::3, ::3, ::3]
        if sample.min() < AIR_BELOW_HU or (self.image.modality == "CT" and sample.min() < 0):
            return CT_WINDOW_HU
        low, high = np.percentile(sample, (0.5, 99.5))
        return low, high if high > low else low + 1


def _outline(mask: Mask, axes: Sequence[int], index: int) -> list[np.ndarray]:
    """Closed lines of (column, row) in one slice, midway between voxel centres. `axes` are normal, down and across."""
    through, rows, columns = (mask.box[axis] for axis in axes)
    if not through.start <= index < through.stop:
        return []
    flat = np.pad(mask.inside.transpose(axes)[index - through.start], 1)
    lines = contour_generator(z=flat, line_type="Separate").lines(0.5)
    return [np.asarray(line) + np.array([columns.start, rows.start]) - 1 for line in lines]
