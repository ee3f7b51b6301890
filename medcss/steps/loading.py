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

    def load(self, models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
        """The members of this kind in the ensemble of a site that has these steps."""


def module_of(kind: StepKind) -> KindModule:
    return cast(KindModule, import_module(f"medcss.steps.{kind.module}"))


def load_ensemble(config: Config, steps: Sequence[Step], models: ModelCache | None = None) -> Ensemble:
    """`models` holds what is loaded already."""
    cache = models or ModelCache(config)
    return Ensemble(len(steps), lambda count: _members(cache, steps[:count]), lambda: cache.frozen)


def _members(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    # Weights never travel, and may be erased. A step's moments then predict in their place.
    kinds = {step.record.kind for step in steps} | {MOMENTS for step in steps if "moments" in step.record.kind.stores}
    ordered = sorted(kinds, key=lambda kind: kind.module)
    return [member for kind in ordered for member in module_of(kind).load(models, steps)]
