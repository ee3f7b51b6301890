"""DICOM series, and the volumes that each one holds."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.dicom.frames import VARIANTS, Frame
from medcss.io.dicom.stack import SAME_POSITION_MM, WIDE_GAP, Stack, depths_of, normal_of
from medcss.io.grid import ROUNDING_MM
from medcss.io.guards import notice
from medcss.io.hounsfield import may_be_hounsfield
from medcss.io.volume import Volume

MIN_INTERLEAVED_SLICES = 2


@dataclass(eq=False)
class Series:
    """What the files of one SeriesInstanceUID say, gathered while an export is walked."""

    uid: str
    patient: str
    modality: str
    number: str
    frame_of_reference: str
    frames: list[Frame] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class DicomScan:
    """One volume of a series."""

    series: Series
    frames: Sequence[Frame]
    problems: Sequence[str] = ()
    """Unreadable files that may belong to it."""

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(frame.path for frame in self.frames))

    @cached_property
    def stack(self) -> Stack:
        if self.problems:
            more = f" {len(self.problems) - 1} more beside it cannot be read either." if self.problems[1:] else ""
            raise DataError(self.problems[0] + more)
        return Stack.of(self.frames)

    def load(self) -> Volume:
        stack = self.stack
        acquired = None if stack.even else stack.nearest_frames
        image = Volume(stack.read(self.series.modality)[None], stack.affine, self.series.modality or None, acquired)
        self._check_intercepts(image)
        return image

    def _check_intercepts(self, image: Volume) -> None:
        """CT must state its intercept. Without one it is read only if its values are Hounsfield units as they are."""
        lacking = [frame for frame in self.frames if not frame.has_intercept]
        if image.modality != "CT" or not lacking:
            return
        if any(frame.intercept for frame in self.frames) or not may_be_hounsfield(image.array[0]):
            raise DataError(
                f"{lacking[0].path}: has no RescaleIntercept, so its values are not Hounsfield units. "
                "Export the original images."
            )


def volumes_of(series: Series) -> list[tuple[str, list[Frame]]]:
    """Split a series by orientation, echo, time point and so on. Each part comes with a suffix for its name."""
    folder = series.frames[0].path.parent
    groups = _parallel_groups(_without_copies(series.frames))
    for [frame] in (group for group in groups if len(group) == 1):
        notice(f"{frame.path}: left out, as a single slice that forms no volume with others")
    groups = [group for group in groups if len(group) > 1]
    parts = [
        (f"_stack{n}" * (len(groups) > 1) + suffix, part)
        for n, group in enumerate(groups, start=1)
        for suffix, part in _split(group, series.modality)
    ]
    if len(parts) > 1:
        notice(f"{folder}: series {series.number} holds {len(parts)} volumes; each is a case of its own")
    return parts


def _without_copies(frames: Sequence[Frame]) -> list[Frame]:
    unique = {(frame.uid or frame.path, frame.index, *frame.position): frame for frame in reversed(frames)}
    if len(unique) < len(frames):
        notice(f"{frames[0].path.parent}: {len(frames) - len(unique)} slices are there twice; one copy is read")
    return list(unique.values())[::-1]


def _parallel_groups(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Frames belong together if, laid on one another, their far corners meet to within rounding."""
    groups: list[list[Frame]] = []
    for frame in frames:
        for group in groups:
            drift = np.abs(frame.shape @ np.abs(frame.axes - group[0].axes)).max()
            if frame.shape == group[0].shape and drift <= 2 * ROUNDING_MM:
                group.append(frame)
                break
        else:
            groups.append([frame])
    return groups


def _positions(frames: Sequence[Frame]) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(depths_of(frames))) >= SAME_POSITION_MM))


def _split(frames: list[Frame], modality: str) -> Iterator[tuple[str, list[Frame]]]:
    """Split by the first tag whose values are volumes of one region, and go on until there is no such tag."""
    positions = _positions(frames)
    by_number = sorted(frames, key=lambda frame: frame.number or 0)
    for kind in VARIANTS if positions > 1 else ():
        by_value: dict[tuple[str, ...], list[Frame]] = {}
        for frame in by_number:
            by_value.setdefault(frame.variant[kind], []).append(frame)
        parts = list(by_value.values())
        if len(parts) == 1:
            continue
        # A part may lack a slice, which its own check will name. A tag that varies along the scan gives slivers.
        repeated = positions < len(frames) and all(_positions(part) > positions / 2 for part in parts)
        if repeated or (_interleaved(parts) and not _one_scan_in_passes(kind, parts, modality)):
            for n, part in enumerate(parts, start=1):
                yield from ((f"_{kind}{n}{suffix}", own) for suffix, own in _split(part, modality))
            return
    yield "", frames


def _interleaved(parts: Sequence[Sequence[Frame]]) -> bool:
    """Whether each part is a stack of its own, and more than half of one lies within the extent of another."""
    if any(_positions(part) < MIN_INTERLEAVED_SLICES for part in parts):
        return False
    depths = [np.array([frame.position for frame in part]) @ normal_of(parts[0][0]) for part in parts]
    return any(
        np.mean((other.min() <= own) & (own <= other.max())) > 0.5 for own, other in itertools.permutations(depths, 2)
    )


def _one_scan_in_passes(kind: str, parts: Sequence[Sequence[Frame]], modality: str) -> bool:
    """MR may take every other slice in a pass of its own. Each pass then leaves room for the others."""
    if modality != "MR" or kind not in ("acquisition", "phase"):
        return False
    gap = np.median(np.diff(np.sort(depths_of(parts[0]))))
    thickness = parts[0][0].thickness
    return bool(thickness and gap >= WIDE_GAP * thickness)
