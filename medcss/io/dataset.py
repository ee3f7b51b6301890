"""A data set: the cases at a path, and the structures that are chosen from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from medcss.errors import DataError
from medcss.io.case import Case
from medcss.io.channel_names import ChannelSets
from medcss.io.formats.label_files import SlicerSegments
from medcss.io.guards import notice
from medcss.io.layouts.discovery import discover
from medcss.io.names import Selection, Spellings, listed
from medcss.io.review import without_unreviewed
from medcss.io.spelling import Spelling, mention_spellings
from medcss.io.style import Appearance, Style

__all__ = ["Case", "Dataset", "files_behind", "find_scans", "read_dataset"]


@dataclass(frozen=True)
class Dataset:
    cases: tuple[Case, ...]
    structures: tuple[str, ...]
    """Those that were selected, in the user's order, or else all."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The ROIs that were left out as no anatomy, and why."""
    appearances: Mapping[str, Appearance] = field(default_factory=dict)
    """Colours and ROI types, as the files of labels give them."""
    spellings: tuple[Spelling, ...] = ()
    """Names that look like spellings of one structure."""
    named: bool = False
    """Whether the user named the structures."""

    def annotating(self, name: str) -> tuple[Case, ...]:
        return tuple(case for case in self.cases if name in case.annotated)

    def states_absence(self, name: str) -> bool:
        """Whether a structure that is empty in every case is meant to be. It may just not have been drawn."""
        return self.named or all(case.states_absence for case in self.annotating(name))


def read_dataset(
    path: str | Path,
    structures: str | Sequence[str] | None = None,
    *,
    styles: Mapping[str, Style] = {},
    known: Sequence[str] = (),
    reviewed: bool = False,
    channels: ChannelSets | None = None,
) -> Dataset:
    """The cases at `path` in which any of `structures` is annotated. No scan's voxels are read.

    A name that matches one in `known` or in `styles`, after folding or through an alias, takes that spelling.
    Labels that medcss drew, and that nobody has changed or approved since, are left out. `reviewed` takes them too:
    it says that a person has checked them, and found nothing to change.
    `channels` are the sets of DICOM series to join, such as `[("CT", "PT")]`. By default they are those that every
    labelled case has.
    """
    from medcss.io.dicom.curation import curate

    selection = Selection.parse(structures)
    found = discover(Path(path), selection.values, all_scans=False)
    spell = Spellings(styles, known)
    wanted = tuple(map(spell, selection.names))
    cases = found if reviewed else without_unreviewed(Path(path), found, wanted, spell)
    curated = curate(Path(path), cases, wanted, spell, found=found, kept=[*known, *styles], channels=channels)
    names = [[spell(name) for own in case.annotations for name in own.names] for case in cases]
    spellings = mention_spellings(names, wanted, known, styles)
    dataset = select(Path(path), curated.cases, selection, spell)
    return replace(dataset, left_out=curated.left_out, appearances=curated.appearances, spellings=spellings)


def find_scans(path: str | Path, *, channels: ChannelSets = (), append: bool = False) -> tuple[Case, ...]:
    """Every scan at `path`: a file, a folder of files, a DICOM export, a data set or a datalist.

    `channels` are the sets of DICOM series that steps take together. With `append`, an RTSTRUCT that is written for a
    scan extends the one that it has at `path`.
    """
    from medcss.io.dicom.curation import for_prediction

    return for_prediction(Path(path), discover(Path(path), {}, all_scans=True), channels, append=append)


def files_behind(path: str | Path, cases: Sequence[Case]) -> list[Path]:
    """The files of the cases that were found at `path`, and those that may describe them."""
    descriptions = [Path(path), Path(path, "dataset.json"), Path(path, "labels", "labels.json")]
    return [*descriptions, *(file for case in cases for file in case.files)]


def select(where: Path, cases: Sequence[Case], selection: Selection, spell: Spellings) -> Dataset:
    wanted = tuple(map(spell, selection.names))
    if twice := [name for name in wanted if wanted.count(name) > 1]:
        raise DataError(f"--structures: '{twice[0]}' is named twice. Name each structure once.")
    known_sparse: set[str] = set()
    said_of_all: set[str] = set()
    cases = [replace(case, spell=spell, known_sparse=known_sparse, said_of_all=said_of_all) for case in cases]
    present = tuple(dict.fromkeys(name for case in cases for name in case.structures))
    if not present:
        raise DataError(_why_no_structures(where, cases))
    if unknown := [f"'{name}'" for name in wanted if name not in present]:
        raise DataError(
            f"{where}: has no structure {listed(unknown)}. Its structures are: {listed(present)}. "
            "Choose from these, or give an alias in the config."
        )
    wanted = wanted or present
    useful = tuple(case for case in cases if case.unreadable or case.annotated.intersection(wanted))
    if len(useful) < len(cases):
        notice(f"{where}: {len(cases) - len(useful)} of {len(cases)} scans have none of these structures; left out")
    return Dataset(useful, wanted, named=bool(selection.names))


def _why_no_structures(where: Path, cases: Sequence[Case]) -> str:
    unreadable = [annotation.problem for case in cases for annotation in case.unreadable]
    if any(isinstance(annotation, SlicerSegments) for case in cases for annotation in case.annotations):
        return f"{where}: its segments are empty and marked as not started. Draw them, or mark them as completed."
    if sum(len(case.annotations) for case in cases) > len(unreadable):
        return f"{where}: its labels have no names. Give them, as in --structures liver=1,spleen=2."
    return "\n".join(unreadable) or (
        f"{where}: has scans but no labels. Put them in labels/ under their scans' names, or beside their scans "
        "with names that end in _seg, or give a datalist, or a DICOM export with RTSTRUCT or SEG."
    )
