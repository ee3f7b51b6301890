"""What all kinds of step share when they are loaded."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, reduce

from medcss.config import Config
from medcss.errors import SiteError
from medcss.inference.member import EnsembleMember, KnownStructure
from medcss.memory.prototype import Prototype
from medcss.models.device import Hardware
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.steps.step import Step
from medcss.store.schema import Structure


class ModelCache:
    """Builds the public encoder and each member once, however many selections of steps ask for them."""

    def __init__(self, config: Config) -> None:
        self.config, self.hardware = config, Hardware.of(config)
        self._members: dict[tuple[object, ...], list[EnsembleMember]] = {}

    @cached_property
    def frozen(self) -> FrozenEncoder:
        return FrozenEncoder(self.config)

    def once(
        self, build: Callable[..., list[EnsembleMember]], steps: Sequence[Step], *more: object
    ) -> list[EnsembleMember]:
        """What `build(self, steps, *more)` returns."""
        key = (build, *(step.record.id for step in steps), *more)
        if key not in self._members:
            self._members[key] = build(self, steps, *more)
        return self._members[key]

    def require_encoder(self, steps: Sequence[Step]) -> None:
        """Raises SiteError unless the steps were all fitted on the encoder that the config names."""
        for record in (step.record for step in steps):
            if record.encoder_hash != self.frozen.encoder.digest:
                raise SiteError(
                    f"config.toml now names another encoder than the one with which {', '.join(record.names)} was"
                    f" learned ({record.model.encoder}). Put `weights` and the [model] table back as they were."
                )


def pooled_structure(weight: float, cohorts: Sequence[Structure], prototypes: Sequence[Prototype]) -> KnownStructure:
    """What several cohorts show of one structure."""
    places = {structure.fixed_place for structure in cohorts} - {None}
    single = all(structure.single for structure in cohorts)
    return KnownStructure(weight, single, all(places) if places else None, reduce(operator.add, prototypes))


def finest_stride(steps: Sequence[Step]) -> int:
    return min(step.record.plan.stride for step in steps)
