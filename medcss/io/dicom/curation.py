"""From everything that a DICOM export holds to what is learned from, or segmented. Other cases pass unchanged."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from medcss.errors import DataError
from medcss.io.case import Case
from medcss.io.channel_names import ChannelSets
from medcss.io.dicom.anatomy import non_anatomy
from medcss.io.dicom.drawings import DrawnLabels
from medcss.io.dicom.export import PICTURE_MODALITIES
from medcss.io.dicom.joining import Examinations, joined_for_labels, joined_for_steps
from medcss.io.dicom.pictures import DicomPicture
from medcss.io.dicom.series import DicomScan
from medcss.io.dicom.structure_sets import with_best_version, with_sets_to_extend
from medcss.io.guards import notice
from medcss.io.names import listed
from medcss.io.style import Appearance, RoiType


@dataclass(frozen=True)
class Curated:
    cases: Sequence[Case]
    left_out: Mapping[str, str]
    """The ROIs that are no anatomy, and why."""
    appearances: Mapping[str, Appearance]


def curate(
    where: Path,
    cases: Sequence[Case],
    wanted: Sequence[str],
    spell: Callable[[str], str],
    *,
    found: Sequence[Case],
    kept: Collection[str],
    channels: ChannelSets | None,
) -> Curated:
    """Choose among structure sets, leave out what is no anatomy, and join series as channels.

    Args:
        where: The export, for messages.
        cases: With the labels that may be learned from.
        wanted: The structures that the user named. If there are any, none is left out.
        spell: From a name in a file to the structure's name.
        found: All cases of the export, whose scans may be channels.
        kept: Names that the site or its config has, which are never left out.
        channels: The sets of series to join. None means those that every labelled case has.
    """
    cases = [with_best_version(case, wanted, spell) for case in cases]
    left_out = {} if wanted else non_anatomy(cases, spell, set(map(spell, kept)))

    def structures(case: Case) -> set[str]:
        drawn = {spell(name) for labels in case.annotations for name in labels.names}
        return drawn.intersection(wanted) if wanted else drawn

    if left_out:
        cases = [_without(case, left_out, spell) for case in cases]
        if not any(map(structures, cases)):
            raise DataError(f"{where}: no ROI is anatomy: {_by_reason(left_out)}. Name any with --structures.")
        notice(f"{where}: left out as no anatomy, or as rare, unless named with --structures: {_by_reason(left_out)}")
    cases = joined_for_labels(where, cases, Examinations(found), channels, structures)
    return Curated(cases, left_out, _appearances(cases, spell))


def for_prediction(where: Path, cases: Sequence[Case], channels: ChannelSets, *, append: bool) -> tuple[Case, ...]:
    """The scans that steps with these `channels` segment. With `append`, each knows the structure set to extend."""
    if any(isinstance(case.scan, DicomScan) for case in cases):
        taken = {name for names in channels for name in names}.intersection(PICTURE_MODALITIES)
        pictures = {case: case.scan for case in cases if isinstance(case.scan, DicomPicture)}
        unused = {case: scan.files[0].name for case, scan in pictures.items() if scan.series.modality not in taken}
        if unused:
            notice(f"{where}: 2-D images beside volumes are read only if given alone: {listed(unused.values())}")
        cases = [case for case in cases if case not in unused]
    cases = joined_for_steps(cases, channels)
    return tuple(with_sets_to_extend(where, cases) if append else cases)


def _without(case: Case, names: Collection[str], spell: Callable[[str], str]) -> Case:
    annotations = (
        own.only([name for name in own.names if spell(name) not in names]) if isinstance(own, DrawnLabels) else own
        for own in case.annotations
    )
    return replace(case, annotations=tuple(annotations))


def _by_reason(left_out: Mapping[str, str]) -> str:
    names = defaultdict(list)
    for name, reason in left_out.items():
        names[reason].append(f"'{name}'")
    return "; ".join(f"{listed(own)} ({reason})" for reason, own in names.items())


def _appearances(cases: Sequence[Case], spell: Callable[[str], str]) -> dict[str, Appearance]:
    """Each structure's most frequent colour and ROI type."""
    colours: dict[str, Counter[str]] = defaultdict(Counter)
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for labels in (own for case in cases for own in case.annotations if isinstance(own, DrawnLabels)):
        for roi in labels.drawing.rois:
            colours[spell(roi.name)].update([roi.colour] if roi.colour else [])
            kinds[spell(roi.name)].update([roi.kind] if roi.kind in get_args(RoiType) else [])

    def usual(counts: Counter[str]) -> str | None:
        return max(counts, key=counts.__getitem__, default=None)

    return {
        name: Appearance.model_validate({"colour": usual(colours[name]), "roi_type": usual(kinds[name])})
        for name in colours
        if colours[name] or kinds[name]
    }
