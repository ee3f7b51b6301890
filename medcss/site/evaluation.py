"""`evaluate`: score the site on labelled scans, as it stands and as it stood after each step."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from medcss.errors import DataError, SiteError
from medcss.evaluation.metrics import dice, mean
from medcss.io.dataset import Case, Dataset, files_behind, read_dataset
from medcss.io.names import listed
from medcss.io.volume import Labels, Volume
from medcss.progress import Progress
from medcss.site.batches import each_image, remark
from medcss.site.predictor import Predictor
from medcss.site.scoring import Evaluation, Scorer, ScoringOptions
from medcss.store.folder import Store

if TYPE_CHECKING:
    from medcss.inference.ensemble import CasePrediction

log = logging.getLogger(__name__)


def evaluate(
    store: Store,
    predictor: Predictor,
    data: Path,
    structures: str | Sequence[str] | None,
    options: ScoringOptions,
    *,
    history: bool,
    reviewed: bool,
    progress: Progress,
) -> Evaluation:
    dataset, steps = _learned_part(store, data, structures, reviewed), predictor.steps
    scorer = Scorer(dataset.structures, options, data, files_behind(data, dataset.cases), predictor.step_ids)
    counts = range(1 if history else len(steps), len(steps) + 1)
    numbers = [steps[count - 1].number for count in counts]
    after_step: dict[int, dict[str, list[float | None]]] = {number: defaultdict(list) for number in numbers}
    ensemble = predictor.ensemble
    for case, loading in each_image(dataset.cases, Case.load_image, "Evaluating", progress):
        with scorer.failing(case):
            image = loading.result()
            labels = case.load_labels(image, dataset.structures)
            predictions = ensemble.predict_after(image, counts, labels.masks.keys())
            overlaps = list(_overlaps(predictions, labels))
            score_prediction(scorer, case, image, labels, predictions[-1])
            for position, name, overlap in overlaps:
                after_step[numbers[position]][name].append(overlap)
    table = {n: {name: m for name, v in row.items() if (m := mean(v)) is not None} for n, row in after_step.items()}
    evaluation = scorer.finish(f"{store.path.resolve().name} on {data.resolve().name}", table)
    if history and evaluation.patients and not evaluation.failures:
        _keep(store, table, evaluation.patients)
    return evaluation


def score_prediction(scorer: Scorer, case: Case, image: Volume, labels: Labels, prediction: "CasePrediction") -> None:
    remark(case.name, prediction, image)
    masks = {name: found.mask for name, found in prediction.structures.items()}
    scorer.add(case, image, labels, masks, {name: found.confidence for name, found in prediction.structures.items()})


def _overlaps(predictions: Sequence["CasePrediction"], labels: Labels) -> Iterator[tuple[int, str, float | None]]:
    """The Dice of each prediction's structures. A mask that later steps left as it was is compared only once."""
    for name, truth in labels.masks.items():
        overlap = cache(partial(dice, truth=truth, ignored=labels.unknown(name)))
        for position, prediction in enumerate(predictions):
            if name in prediction.structures:
                yield position, name, overlap(prediction.structures[name].mask)


def _learned_part(store: Store, data: Path, structures: str | Sequence[str] | None, reviewed: bool) -> Dataset:
    values = store.values
    dataset = read_dataset(
        data,
        structures,
        styles=store.config.structures,
        known=list(values),
        reviewed=reviewed,
        channels=store.channel_sets,
    )
    shared = tuple(name for name in values if name in dataset.structures)
    if not shared or (structures and len(shared) < len(dataset.structures)):
        raise DataError(
            f"{data}: the site has not learned {listed(n for n in dataset.structures if n not in shared)}. It has:"
            f" {listed(values)}. If they are spelt differently, give aliases in its config.toml."
        )
    cases = tuple(case for case in dataset.cases if case.unreadable or case.annotated.intersection(shared))
    return replace(dataset, cases=cases, structures=shared)


def _keep(store: Store, table: Mapping[int, Mapping[str, float]], patients: int) -> None:
    try:
        store.record_evaluation({n: {k: round(v, 4) for k, v in row.items()} for n, row in table.items()}, patients)
    except SiteError as error:
        log.warning("the scores were not kept for `status`: %s", error)
