"""A fitted step, wherever it is kept."""

from dataclasses import dataclass
from typing import Protocol

from medcss.memory.statistics import Statistics
from medcss.models.network import Weights
from medcss.store.schema import StepRecord
from medcss.store.tensors import by_decoder


class Step(Protocol):
    @property
    def record(self) -> StepRecord: ...

    def statistics(self) -> Statistics: ...

    def weights(self, decoder: int = 0) -> Weights: ...


@dataclass(frozen=True, eq=False)
class FittedStep:
    """A step in memory."""

    record: StepRecord
    remembered: Statistics
    trained: Weights
    """Of all its decoders, named as `store.tensors.numbered` names them."""

    def statistics(self) -> Statistics:
        return self.remembered

    def weights(self, decoder: int = 0) -> Weights:
        return by_decoder(self.trained).get(decoder, {})
