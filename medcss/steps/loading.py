"""From steps to the ensemble that predicts with them."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from medcss.config import Config
from medcss.inference.ensemble import Ensemble
from medcss.inference.member import EnsembleMember
from medcss.kinds import MOMENTS, StepKind
from medcss.steps.models import ModelCache
from medcss.steps.step import FittedStep, Step

if TYPE_CHECKING:
    from medcss.steps.cohort import Cohort


class KindModule(Protocol):
    """What the module of each kind of step has."""

    def fit(self, cohort: "Cohort") -> FittedStep | None:
        """Learn a step. Under `torchrun`, the ranks other than the first return None."""

    def load(self, models: ModelCache, steps: Sequence[Step], site: Sequence[Step]) -> list[EnsembleMember]:
        """The members that `steps` contribute. They are those of `site` that are of this kind."""


def module_of(kind: StepKind) -> KindModule:
    return cast(KindModule, import_module(f"medcss.steps.{kind.module}"))


def load_ensemble(config: Config, steps: Sequence[Step], models: ModelCache | None = None) -> Ensemble:
    """`models` holds what is loaded already."""
    cache = models or ModelCache(config)
    return Ensemble(len(steps), lambda count: _members(cache, steps[:count]), lambda: cache.frozen)


def _members(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    by_kind: dict[StepKind, list[Step]] = {}
    for step in steps:
        # Weights never travel, so all that an imported step can predict with is its moments.
        kind = step.record.kind if step.has_weights or step.record.kind.trains_encoder else MOMENTS
        by_kind.setdefault(kind, []).append(step)
    kinds = sorted(by_kind, key=lambda kind: kind.module)
    return [member for kind in kinds for member in module_of(kind).load(models, by_kind[kind], steps)]
