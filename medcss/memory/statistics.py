"""Everything that a step remembers, apart from trained weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from medcss.memory.moments import Moments
from medcss.memory.prototype import Prototype


@dataclass(frozen=True, eq=False)
class Statistics:
    prototypes: Mapping[str, Prototype] = field(default_factory=dict)
    """By structure. `star` and `pmcd` carry the earlier steps' prototypes along, as they update them."""
    moments: tuple[Moments, ...] = ()
    """One for each group of structures that were annotated in the same cases. `star` and `pmcd` have none."""
    background: float = 0.0
    """STAR's count of background feature cells."""
