"""DICOM series, and the volumes that each one holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.dicom.frames import VARIANTS, Frame, variants
from medcss.io.dicom.stack import SAME_POSITION_MM, Stack, depths_of
from medcss.io.grid import ROUNDING_MM
from medcss.io.guards import notice
from medcss.io.volume import Volume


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
        return Volume(stack.read()[None], stack.affine, self.series.modality or None, acquired)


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
        for suffix, part in _without_repeats(group)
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


def _without_repeats(frames: list[Frame]) -> Iterator[tuple[str, list[Frame]]]:
    if _positions(frames) == len(frames):
        yield "", frames
    else:
        yield from _split(frames, dict(zip(frames, variants(frames), strict=True)), list(VARIANTS))


def _split(
    frames: list[Frame], tags: dict[Frame, dict[str, str]], kinds: list[str]
) -> Iterator[tuple[str, list[Frame]]]:
    """Split by the first tag whose every value covers all the positions, and go on until none repeats."""
    positions = _positions(frames)
    for kind in kinds if 1 < positions < len(frames) else ():
        parts: dict[str, list[Frame]] = {}
        for frame in sorted(frames, key=lambda frame: frame.number or 0):
            parts.setdefault(tags[frame][kind], []).append(frame)
        # A part may lack a slice, which its own check will name. A tag that varies along the scan gives slivers.
        if len(parts) > 1 and all(_positions(part) > positions / 2 for part in parts.values()):
            for n, part in enumerate(parts.values(), start=1):
                yield from ((f"_{kind}{n}{suffix}", own) for suffix, own in _split(part, tags, kinds))
            return
    yield "", frames
