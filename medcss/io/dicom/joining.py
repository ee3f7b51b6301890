"""When the series of one examination are the channels of one scan."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np

from medcss.io.case import Case
from medcss.io.channel_names import ChannelName, ChannelSets
from medcss.io.dicom.drawings import DrawnLabels
from medcss.io.dicom.series import DicomScan
from medcss.io.dicom.stack import depths_of
from medcss.io.guards import notice
from medcss.io.names import listed

ORDER: tuple[str, ...] = get_args(ChannelName)
MIN_OVERLAP = 0.5
"""Of the smaller of two volumes. With less, they show other parts of the body."""


class Examinations:
    """The volumes of an export that can be channels, by patient and frame of reference."""

    def __init__(self, cases: Iterable[Case]) -> None:
        self._groups: dict[tuple[str, str], list[DicomScan]] = defaultdict(list)
        for scan in (case.scan for case in cases if isinstance(case.scan, DicomScan)):
            if scan.series.channel and scan.series.frame_of_reference and not scan.channels:
                self._groups[scan.series.patient, scan.series.frame_of_reference].append(scan)

    @cached_property
    def _boxes(self) -> dict[DicomScan, np.ndarray]:
        return {scan: _box(scan) for group in self._groups.values() if len(group) > 1 for scan in group}

    def around(self, scan: object) -> dict[str, list[DicomScan]]:
        """By name, the volumes that could be a scan's channels. Under its own name there is only itself."""
        if not isinstance(scan, DicomScan) or scan not in self._boxes:
            return {}
        found = defaultdict(list)
        for other in self._groups[scan.series.patient, scan.series.frame_of_reference]:
            if _overlap(self._boxes[scan], self._boxes[other]) >= MIN_OVERLAP:
                found[str(other.series.channel)].append(other)
        return {**found, str(scan.series.channel): [scan]}

    def joined(self, scan: DicomScan, sets: ChannelSets) -> DicomScan:
        """The scan with the channels of each set that it is part of, and that is complete."""
        around = self.around(scan)
        usable = [own for own in sets if scan.series.channel in own and around.keys() >= set(own)]
        names = sorted({name for own in usable for name in own}, key=ORDER.index)
        if len(names) < 2:
            return scan
        problems = [
            f"{scan.files[0].parent}: {len(around[name])} volumes could be its {name} channel, in series "
            f"{listed(dict.fromkeys(other.series.number for other in around[name]))}. Export it with one of them."
            for name in names
            if len(around[name]) > 1
        ]
        return replace(scan, channels=tuple(around[name][0] for name in names), problems=scan.problems or problems[:1])


def joined_for_labels(
    where: Path,
    cases: Sequence[Case],
    found: Examinations,
    sets: ChannelSets | None,
    structures: Callable[[Case], set[str]],
) -> list[Case]:
    """Give the labelled cases their channels. Each stays on the grid that its labels were drawn on.

    Without `sets`, the channels are those that every labelled case has. `structures` gives a case's wanted ones.
    """
    labelled = [case for case in cases if structures(case)]
    sets = _shared(where, labelled, found, structures) if sets is None else sets
    joined: dict[Case, Case] = {}
    hosts: dict[tuple[DicomScan, ...], Case] = {}
    volumes = {case: case.scan for case in labelled if isinstance(case.scan, DicomScan) and _is_drawn(case)}
    for case in sorted(volumes, key=lambda case: _fineness(volumes[case])):
        scan = found.joined(volumes[case], sets)
        if not scan.channels:
            continue
        host = hosts.setdefault(scan.channels, case)
        if host is case or structures(joined[host]) & structures(case):
            joined[case] = replace(case, scan=scan)
        else:
            moved = (
                replace(own, is_on_other_channel=True) if isinstance(own, DrawnLabels) else own
                for own in case.annotations
            )
            joined[host] = replace(joined[host], annotations=(*joined[host].annotations, *moved))
    used = {scan for channels in hosts for scan in channels}
    result = [joined.get(case, case) for case in cases if case in joined or case.scan not in used]
    lacking = [case.name for case in volumes if case.scan not in used]
    if lacking and sets and all(len(own) > 1 for own in sets):
        notice(f"{listed(lacking)}: read as one channel, for lack of {' or '.join('+'.join(own) for own in sets)}")
    return result


def _shared(
    where: Path, labelled: Sequence[Case], found: Examinations, structures: Callable[[Case], set[str]]
) -> ChannelSets:
    """The channels that every case has just once. Two that have the same structure drawn are separate scans."""
    if not labelled or not all(map(_is_drawn, labelled)):
        return []
    around = {
        case: {name: own[0] for name, own in found.around(case.scan).items() if len(own) == 1} for case in labelled
    }
    names = [name for name in ORDER if all(name in own for own in around.values())]
    drawn = {case.scan: structures(case) for case in labelled}
    for case, own in around.items():
        others = [own[name] for name in names if own[name] is not case.scan]
        if len(others) == len(names) or any(drawn[case.scan] & drawn.get(other, set()) for other in others):
            return []
    if len(names) < 2:
        return []
    notice(
        f"{where}: {', '.join(names)} are read as the channels of one scan, and a step that learns from them needs "
        'them all to predict. For one alone, give [dicom] channels = ["' + names[0] + '"] in the config'
    )
    return [names]


def joined_for_steps(cases: Sequence[Case], sets: ChannelSets) -> list[Case]:
    """Join the series that a step takes together, on the finest of them.

    The others are then no cases of their own, unless a step takes their modality alone.
    """
    found, several = Examinations(cases), [own for own in sets if len(own) > 1]
    alone = {own[0] for own in sets if len(own) == 1}
    joined = {}
    for case in cases:
        if isinstance(scan := case.scan, DicomScan):
            led = [own for own in several if _leads(scan, found.joined(scan, [own]).channels)]
            joined[case] = found.joined(scan, led)
    used = {channel for scan in joined.values() for channel in scan.channels}

    def is_only_a_channel(case: Case) -> bool:
        return case.scan in used and not joined[case].channels and joined[case].series.modality not in alone

    return [
        replace(case, scan=joined[case]) if case in joined else case for case in cases if not is_only_a_channel(case)
    ]


def _leads(scan: DicomScan, channels: Collection[DicomScan]) -> bool:
    return bool(channels) and min(channels, key=_fineness) is scan


def _is_drawn(case: Case) -> bool:
    return any(isinstance(own, DrawnLabels) for own in case.annotations)


def _fineness(scan: DicomScan) -> tuple[bool, float, int]:
    """Lowest for the volume that the others are best brought onto: CT, else that with the smallest voxels."""
    frames, name = scan.frames, scan.series.channel
    voxel = np.linalg.norm(np.cross(*frames[0].axes)) * np.ptp(depths_of(frames)) / (len(frames) - 1)
    return name != "CT", float(f"{voxel:.2g}"), ORDER.index(name) if name else 0


def _box(scan: DicomScan) -> np.ndarray:
    """The lowest and the highest LPS+ coordinates of its slices."""
    first = scan.frames[0]
    corners = (np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * first.shape - 0.5) @ first.axes
    points = (np.array([frame.position for frame in scan.frames])[:, None] + corners).reshape(-1, 3)
    return np.array([points.min(axis=0), points.max(axis=0)])


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    shared = (np.minimum(first[1], second[1]) - np.maximum(first[0], second[0])).clip(0).prod()
    return float(shared / max(min(np.ptp(first, axis=0).prod(), np.ptp(second, axis=0).prod()), 1e-9))
