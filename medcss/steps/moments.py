"""Steps that train nothing: sums over the frozen encoder's features, from which a classifier is solved."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

from medcss.errors import DataError, SiteError
from medcss.evaluation.validator import Validator
from medcss.inference.closed_form import closed_form_predictor
from medcss.inference.member import EnsembleMember
from medcss.inference.slices import SliceInferer
from medcss.memory.statistics import Statistics
from medcss.models.random_features import SIZE
from medcss.preprocessing.plan import Plan, Preprocessing
from medcss.steps.cohort import Cohort, LoadedCase
from medcss.steps.lineage import without_decoder
from medcss.steps.loading import load_ensemble
from medcss.steps.models import ModelCache, finest_stride, pooled_structure
from medcss.steps.step import FittedStep, Step
from medcss.training.distributed import Ranks
from medcss.training.statistics import StatisticsAccumulator, same_cohort

PATIENT_WEIGHT = 0.5
"""In the ensemble, what a patient known only through moments counts for, beside one on whom a decoder trained."""
CALIBRATION = 0.7
"""For the same Dice, the closed form's probabilities are less sure than a network's."""
TIME_SHARE = 0.5
"""Of --minutes, for the moments. The rest is for reading, prototypes and scoring."""


def fit(cohort: Cohort) -> FittedStep | None:
    plan = cohort.moments_plan()
    validator = Validator(plan, cohort.names)
    sums = sum_statistics(cohort, plan, lambda loaded: loaded.show_to(validator), TIME_SHARE)
    if not Ranks.current().first:
        return None
    record = cohort.record(plan, cohort.models.frozen.encoder.digest, leakage=tuple(sums.leakage()))
    unseen = [*cohort.knowing, FittedStep(record, sums.statistics(with_held_out=False), {})]
    cohort.request.progress("Scoring", 0)
    scores = validator.score(lambda: load_ensemble(cohort.config, unseen, cohort.models), cohort.request.budget.left)
    return FittedStep(cohort.finished(record, scores), sums.statistics(with_held_out=True), {})


def sum_statistics(
    cohort: Cohort, plan: Plan, visit: Callable[[LoadedCase], None], share: float
) -> StatisticsAccumulator:
    """Read the cohort into prototypes and moments, of which the moments get a `share` of the time that is left.

    Raises DataError if the site has these very patients' already.
    """
    earlier = cohort.request.earlier
    cohort.models.require_encoder(earlier)
    sums = StatisticsAccumulator(cohort.request.dataset, plan, cohort.models.frozen, share * cohort.request.budget.left)
    for loaded in cohort.read(plan.view):
        sums.add(loaded.case, loaded.image, loaded.labels, loaded.on(plan.view), held_out=loaded.held_out)
        visit(loaded)
    statistics = sums.statistics(with_held_out=True)
    for step in cohort.knowing:
        if twice := same_cohort(statistics, step.statistics()):
            known = ", ".join(dict.fromkeys(name for step in earlier for name in step.record.names))
            raise DataError(
                f"'{twice[0]}' is already learned from these very patients. The site has: {known}. Give new"
                " patients to improve it, or remove its step to learn it afresh."
            )
    return sums


def load(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    """For each structure and preprocessing, the moments of all steps are pooled, also of those that have a decoder."""
    wanted = without_decoder(steps)
    # Sorted, so that not even rounding depends on the order of the steps.
    steps = sorted((step for step in steps if step.record.patients), key=lambda step: step.record.id)
    pools: dict[tuple[Preprocessing, str], list[int]] = {}
    views: dict[str, set[Preprocessing]] = {}
    for step in steps:
        for name in step.record.drawn:
            views.setdefault(name, set()).add(step.record.plan.view)
    for number, step in enumerate(steps):
        for name in step.record.drawn:
            pools.setdefault((_with_channel_names(step.record.plan.view, views[name]), name), []).append(number)
    groups: dict[tuple[int, ...], dict[str, float]] = {}
    for (_, name), numbers in pools.items():
        records = [steps[number].record for number in numbers]
        if patients := sum(record.structure(name).patients for record in records if (record.id, name) in wanted):
            groups.setdefault(tuple(numbers), {})[name] = PATIENT_WEIGHT * patients
    return [
        member
        for numbers, weights in groups.items()
        for member in models.once(_solve, [steps[number] for number in numbers], tuple(weights.items()))
    ]


def _with_channel_names(view: Preprocessing, others: Iterable[Preprocessing]) -> Preprocessing:
    """Unnamed channels go by number, so they take the names of the views that are alike, if those all agree."""
    named = {own for own in others if own.channel_names and own.model_copy(update={"channel_names": ()}) == view}
    return named.pop() if len(named) == 1 else view


def _solve(models: ModelCache, steps: Sequence[Step], weights: Sequence[tuple[str, float]]) -> list[EnsembleMember]:
    models.require_encoder(steps)
    views = [step.record.plan.view for step in steps]
    view, statistics, frozen = (
        _with_channel_names(views[0], views),
        [step.statistics() for step in steps],
        models.frozen,
    )
    groups = []
    for together in _solved_together(statistics, [name for name, _ in weights]):
        parts = [m.only(together) for part in statistics for m in part.moments if together[0] in m.structures]
        sizes = {len(part.targets) for part in parts}
        widths = {part.prototypes[name].width for part in statistics for name in together}
        if len(parts) < len(steps) or sizes != {SIZE} or widths != {frozen.encoder.widths[-1]}:
            raise SiteError(
                f"the statistics of '{together[0]}' do not fit together. Remove the imported step that has them."
            )
        groups.append(reduce(operator.add, parts))
    known = {
        name: replace(
            pooled_structure(name, weight, steps, [part.prototypes[name] for part in statistics]),
            calibration=CALIBRATION,
        )
        for name, weight in weights
    }
    organs = all(step.record.plan.organs for step in steps)
    lesions = [name for name, structure in known.items() if structure.fixed_place is False]
    predictor = replace(closed_form_predictor(groups, view, frozen, finest_stride(steps), lesions), organs=organs)
    return [EnsembleMember(view, SliceInferer(view, frozen.encode, models.hardware), predictor, known)]


def _solved_together(statistics: Sequence[Statistics], names: Sequence[str]) -> list[tuple[str, ...]]:
    """Structures that share G in every step also share one solve."""
    cohorts = [moments.structures for part in statistics for moments in part.moments]
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name in names:
        groups.setdefault(tuple(name in cohort for cohort in cohorts), []).append(name)
    return [tuple(group) for group in groups.values()]
