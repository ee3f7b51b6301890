"""A fitted step, wherever it is kept."""

from dataclasses import dataclass
from typing import Protocol

from medcss.memory.statistics import Statistics
from medcss.models.network import Weights
from medcss.store.schema import StepRecord


class Step(Protocol):
    @property
    def record(self) -> StepRecord: ...

    @property
    def has_weights(self) -> bool: ...

    def statistics(self) -> Statistics: ...

    def weights(self) -> Weights: ...


@dataclass(frozen=True, eq=False)
class FittedStep:
    """A step in memory."""

    record: StepRecord
    remembered: Statistics
    trained: Weights

    @property
    def has_weights(self) -> bool:
        return bool(self.trained)

    def statistics(self) -> Statistics:
        return self.remembered

    def weights(self) -> Weights:
        return self.trained
