"""Loading a whole data set once, to find every problem in it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from medcss.errors import DataError
from medcss.io.ahead import read_ahead
from medcss.io.dataset import Case, Dataset, files_behind, read_dataset
from medcss.io.guards import notice
from medcss.io.hounsfield import Units
from medcss.io.names import listed
from medcss.io.style import Style
from medcss.io.volume import Labels, Volume

Visitor = Callable[[Case, Volume, Labels], None]


@dataclass(frozen=True)
class CaseFacts:
    name: str
    patient: int
    """Patients are numbered from 1 in the order met."""
    modality: str | None
    channels: int
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    volumes_ml: Mapping[str, float]
    """Of the structures that are annotated in this case."""
    sparse: tuple[str, ...]
    """Those that were drawn on only some slices. Their volumes are of those slices."""


@dataclass(frozen=True)
class StructureFacts:
    name: str
    annotated: int
    empty: int
    """Cases in which it is annotated as absent. The volumes are of the others."""
    smallest_ml: float
    median_ml: float
    largest_ml: float


@dataclass(frozen=True)
class CheckReport:
    structures: tuple[StructureFacts, ...]
    patients: int
    cases: tuple[CaseFacts, ...]
    """Those that could be read."""
    problems: tuple[str, ...]

    def raise_problems(self) -> None:
        if len(self.problems) > 1:
            raise DataError("\n  ".join([f"{len(self.problems)} problems in the data:", *self.problems]))
        if self.problems:
            raise DataError(self.problems[0])


def check(
    path: str | Path,
    structures: str | Sequence[str] | None = None,
    *,
    styles: Mapping[str, Style] = {},
    sheet: Path | None = None,
    reviewed: bool = False,
    overwrite: bool = False,
) -> CheckReport:
    """Check the data set at `path`. `sheet` names a PNG to draw, with one tile for each case.

    `reviewed` is as in `read_dataset`. `overwrite` allows replacing a file at `sheet` that medcss did not write, or
    that was changed since.
    """
    dataset = read_dataset(path, structures, styles=styles, reviewed=reviewed)
    if sheet is None:
        return check_dataset(dataset)
    from medcss.io.outputs.folder import OutputFile, origin_from
    from medcss.pictures.overlay import Sheet

    tiles = Sheet(sheet, dataset.structures, styles)
    output = OutputFile(
        sheet, origin_from("sheet", path), inputs=files_behind(path, dataset.cases), overwrite=overwrite
    )
    report = check_dataset(dataset, visit=lambda case, image, labels: tiles.add(case.name, image, labels.masks))
    with output.writing():
        tiles.save()
    return report


def check_dataset(dataset: Dataset, *, visit: Visitor | None = None) -> CheckReport:
    """Load every case once, and call `visit` on each that is sound."""
    patients = {name: n for n, name in enumerate(dict.fromkeys(case.patient for case in dataset.cases), start=1)}
    facts: list[CaseFacts] = []
    problems: list[str] = []
    units: dict[str, Units] = {}
    unread: set[str] = set()
    for case, loading in read_ahead(dataset.cases, Case.load_image):
        try:
            image = loading.result()
            labels = case.load_labels(image, dataset.structures)
            if image.array.min() == image.array.max():
                raise DataError(f"{case.scan.files[0]}: every voxel has the same value. Export the scan again.")
        except DataError as error:
            problems.append(str(error))
            unread |= case.annotated
            continue
        facts.append(_facts(case, patients[case.patient], image, labels))
        units[case.name] = Units.of(image)
        if visit:
            visit(case, image, labels)
    structures = tuple(_summarise(name, facts) for name in dataset.structures)
    problems += list(_mixtures(facts)) or _mixed_units(facts, units)
    problems += [
        f"'{structure.name}' has no labelled voxel in any case. Check its value, or leave it out of --structures."
        for structure in structures
        if structure.name not in unread and structure.empty == structure.annotated
    ]
    return CheckReport(structures, len(patients), tuple(facts), tuple(dict.fromkeys(problems)))


def _facts(case: Case, patient: int, image: Volume, labels: Labels) -> CaseFacts:
    volumes = {name: mask.voxels * image.voxel_ml for name, mask in labels.masks.items()}
    spacing = tuple(image.spacing.round(4).tolist())
    sparse = tuple(labels.skipped)
    return CaseFacts(case.name, patient, image.modality, len(image.array), image.shape, spacing, volumes, sparse)


def _summarise(name: str, facts: Sequence[CaseFacts]) -> StructureFacts:
    volumes = [case.volumes_ml[name] for case in facts if name in case.volumes_ml]
    present = [ml for ml in volumes if ml] or [0.0]
    return StructureFacts(name, len(volumes), volumes.count(0), min(present), median(present), max(present))


def _mixtures(facts: Sequence[CaseFacts]) -> Iterator[str]:
    """One step learns from one kind of scan."""
    kinds = {case.name: f"{case.channels}-channel {case.modality or 'scans'}" for case in facts}
    counts = Counter(kinds.values()).most_common()
    for kind, _ in counts[1:]:
        odd = listed(name for name in kinds if kinds[name] == kind)
        yield f"{odd}: {kind}, among {counts[0][1]} of {counts[0][0]}. Give each kind a data set of its own."


def _mixed_units(facts: Sequence[CaseFacts], units: Mapping[str, Units]) -> Iterator[str]:
    """Scans of one kind must also agree on which channels are in Hounsfield units."""
    if not facts:
        return
    [(usual, _)] = Counter(own.hounsfield for own in units.values()).most_common(1)
    modality, remedy = facts[0].modality, "Export these again, or give each kind a data set of its own."
    lacking = [name for name, own in units.items() if own.lacks(usual)]
    unexpected = [name for name, own in units.items() if own.is_unexpected_ct(usual, modality)]
    if lacking:
        yield f"{listed(lacking)}: not in Hounsfield units, among scans that are. {remedy}"
    if unexpected:
        yield f"{listed(unexpected)}: in Hounsfield units, among scans that are not. {remedy}"
    if modality == "CT" and not usual:
        others = listed(name for name, own in units.items() if not own.hounsfield)
        notice(f"{others}: said to be CT, but not in Hounsfield units; each scan is scaled by its own values, like MR")
