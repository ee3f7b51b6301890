"""Choosing among the structure sets of one scan: to learn from, to score, and to append to."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydicom.uid import RTStructureSetStorage

from medcss.errors import DataError
from medcss.io.case import Annotation, Case
from medcss.io.dicom.drawings import Drawing, DrawnLabels, outlines, read_drawings
from medcss.io.dicom.export import closest, files_at, is_dicom, stated_class
from medcss.io.dicom.frames import open_dataset, raw
from medcss.io.dicom.provenance import SUFFIX
from medcss.io.dicom.series import DicomScan
from medcss.io.guards import notice, reading, without_notices
from medcss.io.names import listed
from medcss.io.walk import walk


def with_best_version(case: Case, wanted: Collection[str], spell: Callable[[str], str]) -> Case:
    """Structure sets that share a structure are versions of one. The approved one is taken, then the newest.

    From the others comes only what is `wanted` by name, and is in no better one. Copies count once. Versions that
    nothing tells apart all stay, so that reading a structure which they share is refused.
    """
    drawn = [own for own in case.annotations if isinstance(own, DrawnLabels)]
    taken: list[DrawnLabels] = []
    for labels in _without_copies(sorted(drawn, key=lambda own: own.drawing.provenance.rank, reverse=True)):
        provenance, names = labels.drawing.provenance, set(map(spell, labels.names))
        better = [
            other
            for other in taken
            if labels.drawing.is_rtstruct and other.drawing.is_rtstruct
            if other.drawing.provenance.rank > provenance.rank and names.intersection(map(spell, other.names))
        ]
        if provenance.approval == "REJECTED":
            notice(f"{labels.path}: left out, as its ApprovalStatus is REJECTED")
        elif not better:
            taken.append(labels)
        else:
            held = {spell(name) for other in taken for name in other.names}
            extra = [name for name in labels.names if spell(name) not in held]
            asked = [name for name in extra if spell(name) in wanted]
            taken += [labels.only(asked)] if asked else []
            _mention_version(labels, better[0], asked, [] if wanted else extra)
    others = [own for own in case.annotations if not isinstance(own, DrawnLabels)]
    return replace(case, annotations=(*sorted(taken, key=lambda labels: labels.path), *others)) if drawn else case


def _without_copies(drawn: Sequence[DrawnLabels]) -> Iterator[DrawnLabels]:
    for n, labels in enumerate(drawn):
        if not any(_is_copy(labels, other) for other in drawn[:n]):
            yield labels


def _is_copy(labels: DrawnLabels, other: DrawnLabels) -> bool:
    with suppress(DataError):  # loading its case reports the fault
        return sorted(labels.names) == sorted(other.names) and labels.digest == other.digest
    return False


def _mention_version(labels: DrawnLabels, best: DrawnLabels, asked: Sequence[str], lost: Sequence[str]) -> None:
    why = "approved" if best.drawing.provenance.approved and not labels.drawing.provenance.approved else "newer"
    but = f", but for {listed(asked)}" if asked else f"; only it has {listed(lost)}" if lost else ""
    notice(f"{labels.path}: left out for the {why} structure set {best.path.name}{but}")


def as_results(annotations: Sequence[Annotation]) -> tuple[Annotation, ...]:
    """Of a file that `predict --append` wrote, only the ROIs that it added last, under their structures' names.

    The others are copies, most likely of the very labels against which it is scored.
    """
    appended = {
        own.path: own
        for own in annotations
        if isinstance(own, DrawnLabels) and own.drawing.provenance.is_appended and own.drawing.provenance.is_own_file
    }
    results = [own for own in annotations if own.path not in appended]
    for labels in appended.values():
        rois = tuple(replace(roi, name=re.sub(rf"{SUFFIX}\d*$", "", roi.name)) for roi in labels.drawing.rois)
        results.append(replace(labels, drawing=replace(labels.drawing, rois=rois)))
    return tuple(results)


def with_sets_to_extend(root: Path, cases: Sequence[Case]) -> list[Case]:
    """The cases, with each DICOM volume's `structure_set` set to the best of those under `root` that fit it.

    An earlier result of medcss that nobody has changed is passed over, so that appending twice adds nothing twice.
    """
    scans = [case.scan for case in cases if isinstance(case.scan, DicomScan)]
    slices = {file for case in cases for file in case.scan.files}
    found: dict[DicomScan, dict[Path, tuple[object, ...]]] = {scan: {} for scan in scans}
    problems: dict[object, str] = {}
    for path in (path for path in files_at(root, walk(root)) if scans and path not in slices):
        try:
            for scan, rank in _ranks(path, scans):
                found[scan][path] = rank
        except DataError as error:
            if stated_class(path) == RTStructureSetStorage:
                problems[closest(path, scans)] = str(error)

    def extending(case: Case) -> Case:
        if not isinstance(scan := case.scan, DicomScan):
            return case
        if scan in problems:
            return replace(case, scan=replace(scan, problems=[*scan.problems, problems[scan]]))
        if not (ranks := found[scan]):
            notice(f"{case.name}: {root} has no structure set to append to, so a new one is written")
            return case
        best = max(ranks, key=ranks.__getitem__)
        if sum(bool(rank[0]) for rank in ranks.values()) > 1:
            notice(f"{case.name}: of its structure sets, the approved or else the newest is extended: {best}")
        return replace(case, scan=replace(scan, structure_set=best))

    return list(map(extending, cases))


def _ranks(path: Path, scans: Sequence[DicomScan]) -> Iterator[tuple[DicomScan, tuple[object, ...]]]:
    """If the file is a structure set: each scan that it fits, and how well it is suited to be extended."""
    with reading(path, "DICOM"), without_notices():
        if not (path.is_file() and is_dicom(path)):
            return
        dataset = open_dataset(path)
        if raw(dataset, "SOPClassUID") != RTStructureSetStorage:
            return
        drawings, ranks = read_drawings(path, dataset), {}
        for drawing in drawings or outlines(path, dataset):
            for scan in drawing.candidates(scans):
                unchanged = [_is_unchanged(own, scan) for own in drawings]
                is_bare_result = drawing.provenance.is_own_file and all(unchanged)
                if not is_bare_result:
                    ranks[scan] = (not any(unchanged), *drawing.provenance.rank)
    yield from ranks.items()


def _is_unchanged(drawing: Drawing, scan: DicomScan) -> bool:
    """Whether it is in a file that medcss wrote, and is still as medcss drew it."""
    with suppress(DataError):
        return drawing.provenance.is_own_file and DrawnLabels(drawing, scan).is_unreviewed()
    return False
