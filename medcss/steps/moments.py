"""Steps that train nothing: sums over the frozen encoder's features, from which a classifier is solved."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from medcss.errors import DataError, SiteError
from medcss.evaluation.validator import Validator
from medcss.inference.closed_form import closed_form_predictor
from medcss.inference.member import EnsembleMember, KnownStructure
from medcss.inference.slices import SliceInferer
from medcss.memory.statistics import Statistics
from medcss.models.random_features import SIZE
from medcss.steps.cohort import Cohort, LoadedCase
from medcss.steps.models import ModelCache, finest_stride, pooled_structure
from medcss.steps.step import FittedStep, Step
from medcss.training.distributed import Ranks
from medcss.training.statistics import StatisticsAccumulator, same_cohort

PATIENT_WEIGHT = 0.5
"""In the ensemble, what a patient known only through moments counts for, beside one on whom a decoder trained."""


def fit(cohort: Cohort) -> FittedStep | None:
    validator = Validator(cohort.plan(), cohort.names, cohort.request.budget)
    sums = sum_statistics(cohort, validator)
    if not Ranks.current().first:
        return None
    record = cohort.record(validator.plan, cohort.models.frozen.encoder.digest, leakage=tuple(sums.leakage()))
    unseen = FittedStep(record, sums.statistics(with_held_out=False), {})
    return FittedStep(cohort.scored(unseen, cohort.knowing, validator), sums.statistics(with_held_out=True), {})


def sum_statistics(
    cohort: Cohort, validator: Validator, visit: Callable[[LoadedCase], None] = lambda loaded: None
) -> StatisticsAccumulator:
    """Read the cohort into prototypes and moments. Raises DataError if the site has these very patients' already."""
    earlier = cohort.request.earlier
    cohort.models.require_encoder(earlier)
    sums = StatisticsAccumulator(cohort.request.dataset, validator.plan.view, cohort.models.frozen)
    for loaded in cohort.read(validator):
        sums.add(loaded.case, loaded.image, loaded.labels, loaded.preprocessed, held_out=loaded.held_out)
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


def load(models: ModelCache, steps: Sequence[Step], site: Sequence[Step]) -> list[EnsembleMember]:
    """For each structure and preprocessing, the moments of all steps are pooled, also of those that have weights."""
    models.require_encoder(steps)
    site = sorted(site, key=lambda step: step.record.id)  # so that not even rounding depends on their order
    own = {step.record.id for step in steps}
    wanted = dict.fromkeys((s.record.plan.view, name) for s in site if s.record.id in own for name in s.record.names)
    groups: dict[tuple[int, ...], list[str]] = {}
    for view, name in wanted:
        knowing = (n for n, step in enumerate(site) if step.record.plan.view == view and name in step.record.names)
        groups.setdefault(tuple(knowing), []).append(name)
    return [
        member
        for numbers, names in groups.items()
        for member in models.once(_solve, [site[n] for n in numbers], tuple(names), frozenset(own))
    ]


def _solve(
    models: ModelCache, steps: Sequence[Step], names: tuple[str, ...], own: frozenset[str]
) -> list[EnsembleMember]:
    view, statistics, frozen = steps[0].record.plan.view, [step.statistics() for step in steps], models.frozen

    def known(name: str) -> KnownStructure:
        # A step with a decoder has its weight there.
        patients = sum(step.record.structure(name).patients for step in steps if step.record.id in own)
        cohorts = [step.record.structure(name) for step in steps]
        return pooled_structure(PATIENT_WEIGHT * patients, cohorts, [part.prototypes[name] for part in statistics])

    members = []
    for together in _solved_together(statistics, names):
        parts = [m.only(together) for part in statistics for m in part.moments if together[0] in m.structures]
        sizes = {len(part.targets) for part in parts}
        widths = {part.prototypes[name].width for part in statistics for name in together}
        if len(parts) < len(steps) or len(sizes) > 1 or max(sizes) > SIZE or widths != {frozen.encoder.widths[-1]}:
            raise SiteError(
                f"the statistics of '{together[0]}' do not fit together. Remove the imported step that has them."
            )
        predictor = closed_form_predictor(reduce(operator.add, parts), view, frozen, finest_stride(steps))
        inferer = SliceInferer(view, frozen.encode, models.hardware)
        members.append(EnsembleMember(view, inferer, predictor, {name: known(name) for name in together}))
    return members


def _solved_together(statistics: Sequence[Statistics], names: Sequence[str]) -> list[tuple[str, ...]]:
    """Structures that share G in every step also share one solve."""
    cohorts = [moments.structures for part in statistics for moments in part.moments]
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name in names:
        groups.setdefault(tuple(name in cohort for cohort in cohorts), []).append(name)
    return [tuple(group) for group in groups.values()]
