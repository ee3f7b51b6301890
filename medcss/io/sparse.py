"""Telling labels that were drawn on only some slices from structures that really come in pieces."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

import numpy as np

from medcss.io.boxes import intersect, relative, sizes
from medcss.io.volume import Labels, Mask, SkippedSlices, Volume

MANY_SLICES = 4
"""So many single slices, or so many at one stride, are no accident."""
MIN_OVERLAP = 0.2
"""The share of the smaller one that two sections of one body have in common."""
SHEET_ASPECT = 8
"""No lesion is so many times as wide as it is thick."""
EDGE_CONTRAST = 1.0
"""In standard deviations of the voxels on the two sides."""


@dataclass(frozen=True, eq=False)
class Profile:
    """One structure, seen slice by slice along one axis of its image."""

    mask: Mask
    image: Volume
    axis: int

    @cached_property
    def sections(self) -> np.ndarray:
        """The mask's box, with the slices first."""
        return np.moveaxis(self.mask.inside, self.axis, 0)

    @cached_property
    def runs(self) -> np.ndarray:
        """The first and the last slice of each unbroken run of drawn slices, as (run, 2) indices into the box."""
        changes = np.flatnonzero(np.diff(self.sections.any(axis=(1, 2)), prepend=False, append=False))
        return changes.reshape(-1, 2) - [0, 1]

    @property
    def start(self) -> int:
        return self.mask.box[self.axis].start

    @property
    def gaps(self) -> np.ndarray:
        """The number of empty slices between each run and the next."""
        return self.runs[1:, 0] - self.runs[:-1, 1] - 1

    @cached_property
    def thickness(self) -> np.ndarray:
        """Of each run, in slices as they were acquired."""
        ends = self.runs + self.start
        if self.axis == 2 and self.image.acquired is not None:
            ends = self.image.acquired[ends]
        return ends[:, 1] - ends[:, 0] + 1

    def is_sparse(self) -> bool:
        """Whether the structure alone shows that slices were skipped."""
        singles = np.count_nonzero(self.thickness == 1)
        if len(self.runs) == 2:
            striped = singles == 2 and self.gaps[0] > 1 and self._is_sheet()
        else:
            mostly_gaps = len(self.gaps) > (self.thickness - 1).sum()
            striped = mostly_gaps or singles >= max(MANY_SLICES, len(self.runs) / 2)
        return striped and (self._overlaps() or self._is_regular()) and not self.ends_in_image()

    def is_thin(self) -> bool:
        """Whether it may be drawn on only some slices, if other structures are."""
        return bool((self.thickness == 1).all()) and not self.ends_in_image()

    def _is_sheet(self) -> bool:
        thickness_mm = self.image.spacing[self.axis]
        area_mm2 = self.mask.voxels / len(self.runs) * self.image.spacing.prod() / thickness_mm
        return bool(np.sqrt(area_mm2) >= SHEET_ASPECT * thickness_mm)

    def _overlaps(self) -> bool:
        """Whether the sections on the two sides of a gap mostly lie over each other."""
        before, after = self.sections[self.runs[:-1, 1]], self.sections[self.runs[1:, 0]]
        smaller = np.minimum(before.sum(axis=(1, 2)), after.sum(axis=(1, 2)))
        return bool(np.mean((before & after).sum(axis=(1, 2)) >= MIN_OVERLAP * smaller) >= 0.5)

    def _is_regular(self) -> bool:
        """The sections of a thin, slanting structure do not overlap, but an even stride gives them away."""
        return len(self.runs) >= MANY_SLICES and np.ptp(self.gaps) == 0

    def ends_in_image(self) -> bool:
        """Whether the image changes on both sides of most runs, as it does at discs that are one slice thick."""
        box = tuple(slice(None) if axis == self.axis else side for axis, side in enumerate(self.mask.box))
        slices = np.moveaxis(self.image.array[(slice(None), *box)], self.axis + 1, 0)

        def is_edge(drawn: int, step: int) -> bool:
            index, inside = self.start + drawn, self.sections[drawn]
            if not 0 <= index + step < len(slices):
                return True
            here, beside = (slices[k][:, inside].astype(float) for k in (index, index + step))
            spread = np.sqrt((here.var(axis=1) + beside.var(axis=1)) / 2)
            return bool((np.abs(here.mean(axis=1) - beside.mean(axis=1)) > EDGE_CONTRAST * spread).any())

        return bool(np.mean([is_edge(first, -1) and is_edge(last, 1) for first, last in self.runs]) > 0.5)

    def has_open_gap(self, ignored: Mask | None) -> bool:
        """Whether there is a gap that the ignore label does not cover."""
        covered = np.zeros_like(self.mask.inside)
        if ignored and all(sizes(common := intersect(self.mask.box, ignored.box))):
            covered[relative(common, self.mask.box)] = ignored.inside[relative(common, ignored.box)]
        empty = ~self.sections.any(axis=(1, 2))
        return not np.moveaxis(covered, self.axis, 0)[empty][:, self.sections.any(axis=0)].all()

    def skipped(self, usual_gap: int) -> SkippedSlices:
        """The gaps, and one usual gap before and after them, since the structure may go on there."""
        side = self.mask.box[self.axis]
        unlabelled = np.zeros(self.mask.shape[self.axis], bool)
        unlabelled[max(side.start - usual_gap, 0) : side.stop + usual_gap] = True
        unlabelled[side] = ~self.sections.any(axis=(1, 2))
        return SkippedSlices(self.axis, unlabelled)


def find_skipped(labels: Labels, image: Volume) -> dict[str, SkippedSlices]:
    """The unlabelled slices of each structure that was drawn on only some."""
    profiles = _profiles(labels.masks, image)
    skipped: dict[str, SkippedSlices] = {}
    usual_gaps: dict[int, int] = {}
    for name, own in profiles.items():
        for profile in own:
            if len(profile.gaps) and profile.is_sparse() and profile.has_open_gap(labels.ignored):
                gap = int(np.ceil(np.median(profile.gaps)))
                skipped[name] = profile.skipped(gap)
                usual_gaps[profile.axis] = max(gap, usual_gaps.get(profile.axis, 0))
                break
    # A structure on one or two slices says nothing by itself, so it goes by the others.
    usual_gaps = usual_gaps or _common_gaps(profiles, labels.ignored)
    for name, own in profiles.items():
        for axis, gap in usual_gaps.items():
            if name not in skipped and own[axis].is_thin():
                skipped[name] = own[axis].skipped(gap)
    return {name: skipped[name] for name in profiles if name in skipped}


def _common_gaps(profiles: Mapping[str, list[Profile]], ignored: Mask | None) -> dict[int, int]:
    """By axis, the one gap that thin structures leave when they are seen together."""
    gaps = {}
    for axis in range(3):
        parts = [own[axis] for own in profiles.values()]
        several_slices = any(len(part.gaps) for part in parts)
        if len(parts) > 1 and several_slices and all((part.thickness == 1).all() for part in parts):
            union = Profile(reduce(or_, (part.mask for part in parts)), parts[0].image, axis)
            if len(union.gaps) > 1 and np.ptp(union.gaps) == 0 and union.has_open_gap(ignored):
                gaps[axis] = int(union.gaps[0])
    return gaps


def thin_structures(masks: Mapping[str, Mask], image: Volume) -> list[str]:
    """Those that would count as sparse beside a structure that is."""
    return [name for name, own in _profiles(masks, image).items() if any(profile.is_thin() for profile in own)]


def _profiles(masks: Mapping[str, Mask], image: Volume) -> dict[str, list[Profile]]:
    if image.is_2d:  # The rows of a picture are no slices.
        return {}
    return {
        name: [Profile(mask, image, axis) for axis in range(3)] for name, mask in masks.items() if mask.inside.any()
    }
