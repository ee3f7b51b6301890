"""Everything that a step remembers, apart from trained weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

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

    def renamed(self, rename: Callable[[str], str | None]) -> "Statistics":
        """Under other names, and without the structures for which `rename` gives None."""
        kept = (moments.only(list(filter(rename, moments.structures))) for moments in self.moments)
        return Statistics(
            {new: prototype for name, prototype in self.prototypes.items() if (new := rename(name))},
            tuple(replace(m, structures=tuple(filter(None, map(rename, m.structures)))) for m in kept if m.structures),
            self.background,
        )
