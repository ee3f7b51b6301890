"""The one scorer behind `evaluate`, `compare` and `validate`, and what it reports."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medcss.errors import ConfigError, DataError
from medcss.evaluation.bootstrap import Interval, interval
from medcss.evaluation.metrics import mean, score
from medcss.io.case import Case
from medcss.io.outputs.folder import OutputFile, origin_from
from medcss.io.outputs.write import write_csv
from medcss.io.volume import Labels, Mask, Volume
from medcss.site.batches import within_memory
from medcss.site.pages import require_page_name, write_page

if TYPE_CHECKING:
    from medcss.pictures.overlay import Picture

PICTURES = 12
COLUMNS = ("case", "structure", "dice", "hd95_mm", "surface_dice")
"""Of the CSV file. The other fields of `CaseScore` follow, if a case has them."""


@dataclass(frozen=True)
class CaseScore:
    """If mask and label are both empty, all scores are None. If one is, both kinds of Dice are 0, with no HD95."""

    case: str
    structure: str
    dice: float | None
    hd95_mm: float | None
    surface_dice: float | None
    hd95_pixels: float | None = None
    """In place of `hd95_mm`, for an image whose pixel size is unknown."""
    confidence: float | None = None
    """The estimate of `dice` that `predict` would give."""


@dataclass(frozen=True)
class StructureScore:
    """Means over the cases in which each is defined, with 95% intervals if there are 3 patients or more."""

    cases: int
    one_empty: int
    """Cases in which the structure was missed altogether, or invented. They have no HD95."""
    dice: float | None
    hd95_mm: float | None
    surface_dice: float | None
    hd95_pixels: float | None
    dice_interval: Interval | None
    hd95_mm_interval: Interval | None
    surface_dice_interval: Interval | None
    hd95_pixels_interval: Interval | None


@dataclass(frozen=True)
class Evaluation:
    mean_dice: float | None
    """Over structures."""
    mean_dice_interval: Interval | None
    structures: Mapping[str, StructureScore]
    cases: tuple[CaseScore, ...]
    patients: int
    dice_after_step: Mapping[int, Mapping[str, float]]
    """Empty unless a site was scored."""
    tolerance_mm: float
    """It counts pixels where their size is unknown."""
    distance_units: tuple[str, ...]
    """Either "mm", or "pixels" for images whose pixel size is unknown, or both."""
    failures: Mapping[str, str]


@dataclass(frozen=True)
class ScoringOptions:
    tolerance_mm: float = 2.0
    csv: Path | None = None
    report: Path | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance_mm < math.inf:
            raise ConfigError(f"--tolerance: {self.tolerance_mm} is no distance. Give millimetres, 0 or more.")
        if self.report:
            require_page_name(self.report)
        if self.report and self.csv and self.report.resolve() == self.csv.resolve():
            raise ConfigError(f"{self.report}: is named for both the table and the report. Give each its own file.")


class Scorer:
    """Takes cases one at a time. Make it before the work, since it raises OutputError if a file's place is taken."""

    def __init__(
        self,
        structures: Sequence[str],
        options: ScoringOptions,
        data: Path,
        inputs: Sequence[Path],
        step_ids: Sequence[str] = (),
    ) -> None:
        def output(path: Path | None, kind: str) -> OutputFile | None:
            origin = origin_from(kind, data, step_ids)
            return OutputFile(path, origin, inputs=inputs, overwrite=options.overwrite) if path else None

        self.structures, self.tolerance_mm = structures, options.tolerance_mm
        self._table, self._page = output(options.csv, "table of scores"), output(options.report, "report of scores")
        self._scores: dict[Case, list[CaseScore]] = {}
        self._units: set[str] = set()
        self._failures: dict[str, str] = {}
        self._worst: list[tuple[CaseScore, Picture]] = []

    @contextmanager
    def failing(self, case: Case) -> Iterator[None]:
        """Make bad data, or a lack of memory, this case's fault alone."""
        try:
            with within_memory(case.name):
                yield
        except DataError as error:
            self._failures[case.name] = str(error)

    def add(
        self,
        case: Case,
        image: Volume,
        labels: Labels,
        masks: Mapping[str, Mask],
        confidence: Mapping[str, float | None] = {},
    ) -> None:
        """Score the mask of each labelled structure."""
        scores = []
        for name in labels.masks:
            found = score(masks[name], labels, name, image.spacing.tolist(), self.tolerance_mm)
            mm, pixels = (found.hd95, None) if image.has_spacing else (None, found.hd95)
            scores.append(CaseScore(case.name, name, found.dice, mm, found.surface_dice, pixels, confidence.get(name)))
        if self._page:
            self._keep_worst(scores, image, labels, masks)
        self._scores[case] = scores
        self._units.add("mm" if image.has_spacing else "pixels")

    def finish(self, title: str, dice_after_step: Mapping[int, Mapping[str, float]] = {}) -> Evaluation:
        """Take the means, and write the files. `title` is the report's."""
        scored = [(case.patient, s) for case, scores in self._scores.items() for s in scores]
        by_structure = defaultdict(list)
        for patient, case_score in scored:
            by_structure[case_score.structure].append((patient, case_score))
        summaries = {name: _summary(by_structure[name]) for name in self.structures}
        evaluation = Evaluation(
            mean_dice=mean([structure.dice for structure in summaries.values()]),
            mean_dice_interval=interval((patient, s.structure, s.dice) for patient, s in scored),
            structures=summaries,
            cases=tuple(case_score for _, case_score in scored),
            patients=len({case.patient for case in self._scores}),
            dice_after_step=dict(dice_after_step),
            tolerance_mm=self.tolerance_mm,
            distance_units=tuple(sorted(self._units or {"mm"})),
            failures=self._failures,
        )
        if self._table:
            with self._table.writing():
                _write_table(self._table.path, evaluation.cases)
        if self._page:
            worst = [(case_score, picture.png()) for case_score, picture in self._worst]
            with self._page.writing():
                write_page(self._page.path, "scores.html", title=title, evaluation=evaluation, worst=worst)
        return evaluation

    def _keep_worst(
        self, scores: Sequence[CaseScore], image: Volume, labels: Labels, masks: Mapping[str, Mask]
    ) -> None:
        """Cut the sections now, while the scan is at hand, of those masks that are among the worst so far."""
        from medcss.pictures.overlay import comparison

        def picture(name: str) -> "Picture":
            return comparison(image, masks[name], labels.masks[name], labels.unknown(name))

        kept = dict(self._worst)
        ranked = sorted((s for s in (*kept, *scores) if s.dice is not None), key=lambda s: s.dice or 0)
        self._worst = [(s, kept.get(s) or picture(s.structure)) for s in ranked[:PICTURES]]


def _summary(scored: Sequence[tuple[str, CaseScore]]) -> StructureScore:
    defined = [s for _, s in scored if s.dice is not None]
    metrics = ("dice", "hd95_mm", "surface_dice", "hd95_pixels")
    summary: dict[str, Any] = {}
    for metric in metrics:
        summary[metric] = mean([getattr(s, metric) for s in defined])
        summary[f"{metric}_interval"] = interval((patient, "", getattr(s, metric)) for patient, s in scored)
    one_empty = sum(s.hd95_mm is None and s.hd95_pixels is None for s in defined)
    return StructureScore(cases=len(defined), one_empty=one_empty, **summary)


def _write_table(path: Path, scores: Sequence[CaseScore]) -> None:
    names = (field.name for field in fields(CaseScore))
    columns = [name for name in names if name in COLUMNS or any(getattr(s, name) is not None for s in scores)]
    write_csv(path, columns, ([getattr(s, name) for name in columns] for s in scores))
