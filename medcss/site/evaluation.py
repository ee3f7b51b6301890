"""`evaluate`: score the site on labelled scans, as it stands and as it stood after each step."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

from medcss.errors import ConfigError, DataError, SiteError
from medcss.io.dataset import Case, Dataset, files_behind, read_dataset
from medcss.io.names import listed
from medcss.io.outputs.folder import OutputFile, origin_from
from medcss.io.outputs.write import write_csv
from medcss.io.volume import Volume
from medcss.progress import Progress
from medcss.site.batches import each_image, remark, require_steps, within_memory
from medcss.store.folder import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseScore:
    """If mask and label are both empty, all three are None. If one is, both kinds of Dice are 0, and HD95 is None."""

    case: str
    structure: str
    dice: float | None
    hd95_mm: float | None
    surface_dice: float | None


@dataclass(frozen=True)
class StructureScore:
    """Means over the cases in which each is defined."""

    cases: int
    one_empty: int
    """Cases in which the structure was missed altogether, or invented. They have no HD95."""
    dice: float | None
    hd95_mm: float | None
    surface_dice: float | None


@dataclass(frozen=True)
class Evaluation:
    mean_dice: float | None
    """Over structures."""
    structures: Mapping[str, StructureScore]
    cases: tuple[CaseScore, ...]
    dice_after_step: Mapping[int, Mapping[str, float]]
    tolerance_mm: float
    failures: Mapping[str, str]


def evaluate(
    store: Store,
    data: Path,
    structures: str | Sequence[str] | None,
    tolerance_mm: float,
    csv: Path | None,
    reviewed: bool,
    overwrite: bool,
    progress: Progress,
) -> Evaluation:
    require_steps(store)
    if not 0 <= tolerance_mm < math.inf:
        raise ConfigError(f"--tolerance: {tolerance_mm} is no distance. Give millimetres, 0 or more.")
    dataset = _learned_part(store, data, structures, reviewed)
    steps = store.usable_steps
    origin = origin_from("table of scores", data, (step.record.id for step in steps))
    output = OutputFile(csv, origin, inputs=files_behind(data, dataset.cases), overwrite=overwrite) if csv else None

    from medcss.evaluation.metrics import dice, mean, score
    from medcss.steps.loading import load_ensemble

    ensemble = load_ensemble(store.config, steps)
    scores, failures, patients = [], {}, set()
    history: dict[int, dict[str, list[float | None]]] = {step.number: defaultdict(list) for step in steps}

    def score_case(case: Case, image: Volume) -> tuple[list[CaseScore], dict[tuple[int, str], float | None]]:
        """Its scores, and its Dice by step and structure."""
        labels = case.load_labels(image, dataset.structures)
        readings = ensemble.predict_after(image, range(1, len(steps) + 1))
        remark(case.name, readings[-1])
        own, after_step = [], {}
        for name, truth in labels.masks.items():
            found = score(readings[-1].structures[name].mask, labels, name, image.spacing.tolist(), tolerance_mm)
            own.append(CaseScore(case.name, name, *astuple(found)))
            for step, reading in zip(steps, readings, strict=True):
                if name in reading.structures:
                    after_step[step.number, name] = dice(reading.structures[name].mask, truth, labels.unknown(name))
        return own, after_step

    for case, loading in each_image(dataset.cases, Case.load_image, "Evaluating", progress):
        try:
            with within_memory(case.name):
                own, after_step = score_case(case, loading.result())
        except DataError as error:
            failures[case.name] = str(error)
            continue
        patients.add(case.patient)
        scores += own
        for (number, name), value in after_step.items():
            history[number][name].append(value)

    def summary(name: str) -> StructureScore:
        own = [s for s in scores if s.structure == name and s.dice is not None]
        means = (mean([getattr(s, metric) for s in own]) for metric in ("dice", "hd95_mm", "surface_dice"))
        return StructureScore(len(own), sum(s.hd95_mm is None for s in own), *means)

    summaries = {name: summary(name) for name in dataset.structures}
    table = {n: {name: m for name, v in row.items() if (m := mean(v)) is not None} for n, row in history.items()}
    if output:
        with output.writing():
            write_csv(output.path, [field.name for field in fields(CaseScore)], map(astuple, scores))
    if patients and not failures:
        _keep(store, table, len(patients))
    overall = mean([structure.dice for structure in summaries.values()])
    return Evaluation(overall, summaries, tuple(scores), table, tolerance_mm, failures)


def _learned_part(store: Store, data: Path, structures: str | Sequence[str] | None, reviewed: bool) -> Dataset:
    dataset = read_dataset(
        data, structures, styles=store.config.structures, known=list(store.values), reviewed=reviewed
    )
    shared = tuple(name for name in store.values if name in dataset.structures)
    if not shared or (structures and len(shared) < len(dataset.structures)):
        raise DataError(
            f"{data}: the site has not learned {listed(n for n in dataset.structures if n not in shared)}. It has:"
            f" {listed(store.values)}. If they are spelt differently, give aliases in its config.toml."
        )
    cases = tuple(case for case in dataset.cases if case.unreadable or case.annotated.intersection(shared))
    return replace(dataset, cases=cases, structures=shared)


def _keep(store: Store, table: Mapping[int, Mapping[str, float]], patients: int) -> None:
    try:
        store.record_evaluation({n: {k: round(v, 4) for k, v in row.items()} for n, row in table.items()}, patients)
    except SiteError as error:
        log.warning("the scores were not kept for `status`: %s", error)
