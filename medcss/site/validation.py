"""`validate`: cross-validation by patient, which stores nothing."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medcss.config import Config, load_config
from medcss.errors import ConfigError, DataError
from medcss.io.check import check_dataset
from medcss.io.dataset import Case, Dataset, files_behind, read_dataset
from medcss.io.names import listed
from medcss.progress import Progress, silent
from medcss.site.batches import each_image
from medcss.site.evaluation import score_prediction
from medcss.site.scoring import Evaluation, Scorer, ScoringOptions
from medcss.site.site import AnyPath, Names, optional_path
from medcss.training.budget import TrainingBudget, require_seed

FOLDS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation(Evaluation):
    """Each case is scored by the model that was trained without its patient."""

    folds: tuple[tuple[str, ...], ...]
    """The cases that each fold held out."""


def validate(
    data: AnyPath,
    structures: Names = None,
    *,
    folds: int | None = None,
    method: str | None = None,
    config: AnyPath | None = None,
    minutes: float | None = None,
    iterations: int | None = None,
    seed: int = 0,
    tolerance_mm: float = 2.0,
    csv: AnyPath | None = None,
    report: AnyPath | None = None,
    reviewed: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Validation:
    """Estimate how well a new site would learn a data set, by cross-validation. No model is stored.

    Args:
        data: A data set's folder, or one datalist.
        structures: Names, as a list or with commas between them. By default, all.
        folds: Into how many groups the patients are dealt. By default 5, or one each if they are fewer.
        method: As for `Site.create`.
        config: A TOML file, as for `Site.create`. A site's own `config.toml` will do.
        minutes: What each fold may spend on learning, as one `Site.add` would.
        iterations: Each fold's batches, in place of `minutes`. With them, a seed repeats exactly.
        seed: Decides the folds and the training.
        tolerance_mm, csv, report, reviewed, overwrite, progress: As for `Site.evaluate`.

    Returns:
        The scores of all cases, their means with intervals, and the folds.

    Raises:
        DataError: A case is bad, or there are too few patients. It is raised before any training.
        TrainingError: A fold ran out of time or memory.

    Example:
        >>> from medcss.phantom import write_cohort
        >>> cohort = write_cohort("scans/cohort.json", range(2))
        >>> result = validate(cohort, "liver", iterations=2)
        >>> sorted(result.folds), result.structures["liver"].cases
        ([('phantom_000',), ('phantom_001',)], 2)
    """
    path, budget = Path(data), TrainingBudget(minutes, iterations)
    options = ScoringOptions(tolerance_mm, optional_path(csv), optional_path(report), overwrite)
    require_seed(seed)
    settings = load_config(method, optional_path(config))
    channels = [settings.dicom.channels] if settings.dicom.channels else None
    dataset = read_dataset(path, structures, styles=settings.structures, reviewed=reviewed, channels=channels)
    groups = _deal_folds(path, dataset.cases, folds, seed)
    scorer = Scorer(dataset.structures, options, path, files_behind(path, dataset.cases))
    progress("Checking", 0)
    check_dataset(dataset).raise_problems()
    for number, held_out in enumerate(groups, start=1):
        _score_fold(scorer, settings, dataset, held_out, budget, seed, _of_fold(progress, number, len(groups)))
    evaluation = scorer.finish(f"{len(groups)}-fold cross-validation on {path.resolve().name}")
    return Validation(**vars(evaluation), folds=tuple(tuple(case.name for case in group) for group in groups))


def _deal_folds(where: Path, cases: Sequence[Case], folds: int | None, seed: int) -> list[list[Case]]:
    """Each fold's cases. Patients with the same labelled structures are spread evenly over the folds."""
    labelled: dict[str, set[str]] = {}
    for case in cases:
        labelled.setdefault(case.patient, set()).update(case.annotated)
    if len(labelled) < 2:
        raise DataError(f"{where}: has one patient, and cross-validation needs two or more. Add patients.")
    count = min(FOLDS, len(labelled)) if folds is None else folds
    if not 2 <= count <= len(labelled):
        raise ConfigError(f"--folds: {count} does not suit {len(labelled)} patients. Give 2 to {len(labelled)}.")
    shuffled = np.random.default_rng(seed).permutation(sorted(labelled)).tolist()
    dealt = sorted(shuffled, key=lambda patient: sorted(labelled[patient]))
    fold_of = {patient: number % count for number, patient in enumerate(dealt)}
    return [[case for case in cases if fold_of[case.patient] == fold] for fold in range(count)]


def _score_fold(
    scorer: Scorer,
    config: Config,
    dataset: Dataset,
    held_out: Sequence[Case],
    budget: TrainingBudget,
    seed: int,
    progress: Progress,
) -> None:
    from medcss.steps.cohort import Request
    from medcss.steps.fitting import fit_step
    from medcss.steps.loading import load_ensemble

    training = tuple(case for case in dataset.cases if case not in held_out)
    names = tuple(name for name in dataset.structures if any(name in case.annotated for case in training))
    if untaught := [name for name in dataset.structures if name not in names]:
        log.warning("not scored, since all their patients are in one fold: %s", listed(untaught))
    afresh = TrainingBudget(budget.minutes, budget.iterations)
    request = Request(
        config, replace(dataset, cases=training, structures=names), (), afresh, seed=seed, progress=progress
    )
    step = fit_step(request)
    if step is None:
        raise ConfigError("validate runs in one process. Start it without torchrun.")
    ensemble = load_ensemble(config, [step])
    for case, loading in each_image(held_out, Case.load_image, "Evaluating", progress):
        with scorer.failing(case):
            image = loading.result()
            score_prediction(scorer, case, image, case.load_labels(image, names), ensemble.predict(image))


def _of_fold(progress: Progress, number: int, count: int) -> Progress:
    return lambda activity, done: progress(f"Fold {number} of {count}: {activity}", done)
