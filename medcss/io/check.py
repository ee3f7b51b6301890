"""Loading a whole data set once, to find every problem in it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, mode

from medcss.errors import DataError
from medcss.io.ahead import read_ahead
from medcss.io.dataset import Case, Dataset, files_behind, read_dataset
from medcss.io.guards import notice
from medcss.io.hounsfield import Units
from medcss.io.names import listed
from medcss.io.spelling import Spelling
from medcss.io.style import Style
from medcss.io.volume import Labels, SizeUnit, Volume

Visitor = Callable[[Case, Volume, Labels], None]

IF_ABSENT = "To teach the site that a structure is absent from these scans, name it with --structures"


@dataclass(frozen=True)
class CaseFacts:
    name: str
    patient: int
    """Patients are numbered from 1 in the order met."""
    modality: str | None
    channels: int
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...] | None
    """Two numbers for a 2-D image, and None if the pixel size is unknown."""
    volumes_ml: Mapping[str, float]
    """The same as `sizes` if those are in ml, and else empty."""
    sparse: tuple[str, ...]
    """Those that were drawn on only some slices. Their volumes are of those slices."""
    sizes: Mapping[str, float]
    """Of the structures that are annotated in this case."""
    size_unit: SizeUnit
    channel_names: tuple[str, ...]
    """Empty unless there are several channels, and each is of a known kind."""


@dataclass(frozen=True)
class StructureFacts:
    name: str
    annotated: int
    empty: int
    """Cases in which it is annotated as absent. The sizes are of the others."""
    smallest_ml: float | None
    median_ml: float | None
    largest_ml: float | None
    smallest: float
    median: float
    largest: float
    size_unit: SizeUnit
    """That of most cases. The three sizes are of those, and are repeated as `_ml` if it is ml."""


@dataclass(frozen=True)
class CheckReport:
    structures: tuple[StructureFacts, ...]
    patients: int
    cases: tuple[CaseFacts, ...]
    """Those that could be read."""
    problems: tuple[str, ...]
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The ROIs that were left out as no anatomy, and why."""
    spellings: tuple[Spelling, ...] = ()
    """Names that look like spellings of one structure."""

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
    channels: Sequence[str] = (),
) -> CheckReport:
    """Load every case of a data set, and report on its cases, its structures and its problems.

    Args:
        path: A data set's folder, a datalist, or a DICOM export.
        structures: Only these, as in "liver,spleen", or "liver=1,spleen=2" for label maps without names.
        styles: The config's aliases and colours.
        sheet: A PNG to draw, with one tile for each case.
        reviewed: Also take medcss's own labels, as in `read_dataset`.
        overwrite: Allow replacing a file at `sheet` that medcss did not write, or that was changed since.
        channels: The DICOM series to join, such as ("CT", "PT"). By default, those that every labelled case has.

    Raises:
        DataError: If `path` holds no data set. The faults of single cases are listed under `problems`.

    Example:
        >>> from medcss.phantom import write_cohort
        >>> report = check(write_cohort("scans/cohort.json", range(2)), "liver")
        >>> report.patients, report.structures[0].name, report.problems
        (2, 'liver', ())
    """
    dataset = read_dataset(
        path, structures, styles=styles, reviewed=reviewed, channels=[channels] if channels else None
    )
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


def check_dataset(dataset: Dataset, *, visit: Visitor | None = None, erasable: Collection[str] = ()) -> CheckReport:
    """Load every case once, and call `visit` on each that is sound.

    The `erasable` structures may be empty in every case, if the data set states their absence.
    """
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
    empty = [own.name for own in structures if own.name not in unread and own.empty == own.annotated]
    problems += _empty_everywhere(dataset, empty, erasable)
    distinct = tuple(dict.fromkeys(problems))
    return CheckReport(structures, len(patients), tuple(facts), distinct, dataset.left_out, dataset.spellings)


def _empty_everywhere(dataset: Dataset, names: Sequence[str], erasable: Collection[str]) -> Iterator[str]:
    """A structure that nobody asked for by name is passed over, as long as another is left."""
    empty = [name for name in names if not (name in erasable and dataset.states_absence(name))]
    if dataset.named or len(empty) == len(dataset.structures):
        for name in empty:
            remedy = IF_ABSENT if name in erasable else "Check its value, or leave it out of --structures"
            yield f"'{name}' has no labelled voxel in any case. {remedy}."
    elif empty:
        hint = f". {IF_ABSENT}" if any(name in erasable for name in empty) else ""
        notice(f"empty in every case, so there is nothing to learn of {listed(map(repr, empty))}{hint}")


def _facts(case: Case, patient: int, image: Volume, labels: Labels) -> CaseFacts:
    sizes = {name: mask.voxels * image.voxel_size for name, mask in labels.masks.items()}
    return CaseFacts(
        name=case.name,
        patient=patient,
        modality=image.modality,
        channels=len(image.array),
        shape=image.shape,
        spacing_mm=image.spacing_mm,
        volumes_ml=sizes if image.size_unit == "ml" else {},
        sparse=tuple(labels.skipped),
        sizes=sizes,
        size_unit=image.size_unit,
        channel_names=image.channel_names,
    )


def _summarise(name: str, facts: Sequence[CaseFacts]) -> StructureFacts:
    annotated = [case for case in facts if name in case.sizes]
    unit: SizeUnit = mode(case.size_unit for case in annotated) if annotated else "ml"
    present = [case.sizes[name] for case in annotated if case.sizes[name] and case.size_unit == unit] or [0.0]
    sizes = (min(present), median(present), max(present))
    empty = sum(not case.sizes[name] for case in annotated)
    smallest_ml, median_ml, largest_ml = (size if unit == "ml" else None for size in sizes)
    return StructureFacts(name, len(annotated), empty, smallest_ml, median_ml, largest_ml, *sizes, unit)


def _mixtures(facts: Sequence[CaseFacts]) -> Iterator[str]:
    """One step learns from one kind of scan."""
    kinds = {case.name: _kind(case) for case in facts}
    counts = Counter(kinds.values()).most_common()
    for kind, _ in counts[1:]:
        odd = listed(name for name in kinds if kinds[name] == kind)
        yield f"{odd}: {kind}, among {counts[0][1]} of {counts[0][0]}. Give each kind a data set of its own."


def _kind(case: CaseFacts) -> str:
    what = "+".join(case.channel_names) or case.modality or "scans"
    return f"{case.channels}-channel {what}" + (" in 2-D" if case.shape[2] == 1 else "")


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
