"""A member of the ensemble: one model, how it is run on a case, and what it knows of each structure."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from medcss.memory.prototype import Prototype
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.plan import Preprocessing

LEAST_VOLUME_SPREAD = 0.2
"""Of the logarithm. A few patients understate how much volumes vary."""


class Probabilities(Protocol):
    @property
    def passed_over(self) -> int:
        """Voxels that seemed to be the structure, but were left out as strays without a closer look."""

    def probability(self) -> CroppedArray:
        """One structure's probabilities on the preprocessed grid, made on demand so that few are held at once."""


Screen = Callable[[Any, str, Probabilities], bool | None]
"""Whether a model's rough probabilities for a structure look like that structure. None if they show nothing."""


class Inferer(Protocol):
    def __call__(
        self, case: PreprocessedCase, models: Sequence[Any], screen: Screen | None = None
    ) -> Sequence[Mapping[str, Probabilities]]:
        """Each model's probabilities for each of its structures.

        It may share work between the models, and ask `screen` whether a closer look is worth its time.
        """


@dataclass(frozen=True)
class KnownStructure:
    """What a member knows of one structure."""

    weight: float
    """Among the members that find the same structure."""
    single: bool
    fixed_place: bool | None
    prototypes: Sequence[Prototype]
    """One for each cohort. A shared network has none on the public encoder."""
    log_volume: tuple[float, float] | None = None
    """The mean and the standard deviation of ln(ml) in training."""
    calibration: float = 1.0
    """How much larger than usual its errors were on held-out patients, for a given doubt."""

    def volume_deviations(self, ml: float) -> float:
        """How far a volume lies above those in training. 0 if too few patients showed those."""
        if self.log_volume is None:
            return 0.0
        mean, deviation = self.log_volume
        return (math.log(ml) - mean) / max(deviation, LEAST_VOLUME_SPREAD)


@dataclass(frozen=True, eq=False)
class EnsembleMember:
    preprocessing: Preprocessing
    inferer: Inferer
    """Members with equal inferers and equal preprocessing are run in one call."""
    model: Hashable
    """Members may share one, and know other structures of it."""
    structures: Mapping[str, KnownStructure]
    left_out: Mapping[str, KnownStructure] = field(default_factory=dict)
    """Those that it is not asked for. They are screened too, so that no mask depends on what is asked for."""

    def only(self, names: Collection[str]) -> "EnsembleMember":
        kept = {name: known for name, known in self.structures.items() if name in names}
        others = {name: known for name, known in self.structures.items() if name not in names}
        return replace(self, structures=kept, left_out={**self.left_out, **others})
