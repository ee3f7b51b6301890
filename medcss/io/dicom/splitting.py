"""Telling apart the volumes that one series holds, and joining a cine that has a series for each slice."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from medcss.io.dicom.frames import VARIANTS, Frame
from medcss.io.dicom.series import Series
from medcss.io.dicom.stack import SAME_POSITION_MM, WIDE_GAP, depths_of, normal_of
from medcss.io.grid import ROUNDING_MM
from medcss.io.guards import notice

MIN_INTERLEAVED_SLICES = 2
MIN_CINE_SLICES = 3


def volumes_of(series: Series) -> list[tuple[str, list[Frame]]]:
    """Split a series by orientation, echo, time point and so on. Each part comes with a suffix for its name.

    A part may lie in one plane: a single slice, or the cine of one.
    """
    folder = series.frames[0].path.parent
    groups = _parallel_groups(_without_copies(series.frames))
    singles = [("", group) for group in groups if len(group) == 1]
    groups = [group for group in groups if len(group) > 1]
    parts = [
        (f"_stack{n}" * (len(groups) > 1) + suffix, part)
        for n, group in enumerate(groups, start=1)
        for suffix, part in _split(group, series.modality)
    ]
    if len(parts) > 1:
        notice(f"{folder}: series {series.number} holds {len(parts)} volumes; each is a case of its own")
    return parts + singles


def in_one_plane(frames: Sequence[Frame]) -> list[Frame] | None:
    """The frames in the order of time, if they are a single slice or the cine of one."""
    if len(frames) > 1 and _positions(frames) > 1:
        return None
    ranked = _by_rank(frames, _trigger_time) or _by_rank(frames, _acquisition_time)
    return [frame for [frame] in ranked] or (list(frames) if len(frames) == 1 else None)


def with_cines_joined(all_series: Iterable[Series]) -> list[Series]:
    """Cardiac MR often has a series for each slice. Parallel ones of as many phases become one, under the first."""
    joined = []
    cines: dict[tuple[str, str, int], dict[Frame, Series]] = {}
    for series in all_series:
        is_cine = series.modality == "MR" and len(_by_rank(series.frames, _trigger_time)) == len(series.frames)
        if is_cine and series.frame_of_reference:
            key = (series.patient, series.frame_of_reference, len(series.frames))
            cines.setdefault(key, {})[series.frames[0]] = series
        else:
            joined.append(series)
    for by_frame in cines.values():
        for group in _parallel_groups(list(by_frame)):
            joined += _joined([by_frame[frame] for frame in group])
    return joined


def _joined(cines: Sequence[Series]) -> Sequence[Series]:
    cines = sorted(cines, key=lambda series: series.number.zfill(12))
    by_frame = {series.frames[0]: series for series in cines}
    latest = [max(own, key=list(by_frame).index) for own in _by_position(list(by_frame))]
    if len(latest) < MIN_CINE_SLICES:
        return cines
    repeats = "; of a repeated slice, the last is read" if len(latest) < len(cines) else ""
    notice(
        f"{cines[0].frames[0].path.parent}: series {cines[0].number} to {cines[-1].number} "
        f"are joined as the slices of one cine{repeats}"
    )
    return [replace(cines[0], frames=[frame for first in latest for frame in by_frame[first].frames])]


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


def _by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    depths = depths_of(frames)
    order = depths.argsort(kind="stable")
    starts = 1 + np.flatnonzero(np.diff(depths[order]) >= SAME_POSITION_MM)
    return [[frames[n] for n in own] for own in np.split(order, starts)]


def _trigger_time(frame: Frame) -> str:
    return frame.variant["phase"][-1]


def _acquisition_time(frame: Frame) -> str:
    date, time = frame.acquired
    return time and date[4:] + time.replace(":", "")


def _by_rank(frames: Sequence[Frame], time: Callable[[Frame], str]) -> list[list[Frame]]:
    """The first frame at each position, then the second and so on, if each position has as many distinct times.

    The times themselves differ between the slices of one volume: the heart rate drifts, or slices are taken in turn.
    """
    try:
        times = {frame: float(time(frame)) for frame in frames}
    except ValueError:
        return []
    columns = [sorted(own, key=times.__getitem__) for own in _by_position(frames)]
    counts = {n for own in columns for n in (len(own), len({times[frame] for frame in own}))}
    return [list(row) for row in zip(*columns, strict=True)] if len(counts) == 1 and counts != {1} else []


def _split(frames: list[Frame], modality: str) -> Iterator[tuple[str, list[Frame]]]:
    """Split by the first tag whose values are volumes of one region, and go on until there is no such tag."""
    positions = _positions(frames)
    by_number = sorted(frames, key=lambda frame: frame.number or 0)

    def parted(kind: str, parts: Sequence[list[Frame]]) -> Iterator[tuple[str, list[Frame]]]:
        for n, part in enumerate(parts, start=1):
            yield from ((f"_{kind}{n}{suffix}", own) for suffix, own in _split(part, modality))

    repeats = 1 < positions < len(frames)
    for kind in VARIANTS if positions > 1 else ():
        if repeats and kind == "phase" and (phases := _by_rank(frames, _trigger_time)):
            return parted(kind, phases)
        parts = _by_value(by_number, [frame.variant[kind] for frame in by_number])
        if len(parts) == 1:
            continue
        # A part may lack a slice, which its own check will name. A tag that varies along the scan gives slivers.
        repeated = repeats and all(_positions(part) > positions / 2 for part in parts)
        if repeated or (_interleaved(parts) and not _one_scan_in_passes(kind, parts, modality)):
            return parted(kind, parts)
    if repeats and (times := _by_rank(frames, _acquisition_time)):
        return parted("time", times)
    if modality == "CT" and _interleaved(parts := _by_value(by_number, [frame.acquired for frame in by_number])):
        return parted("acquisition", parts)
    return iter([("", frames)])


def _by_value(frames: Sequence[Frame], values: Sequence[tuple[str, ...]]) -> list[list[Frame]]:
    groups: dict[tuple[str, ...], list[Frame]] = {}
    for frame, value in zip(frames, values, strict=True):
        groups.setdefault(value, []).append(frame)
    return list(groups.values())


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
