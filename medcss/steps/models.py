"""What all kinds of step share when they are loaded."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from medcss.config import Config
from medcss.errors import SiteError
from medcss.inference.member import EnsembleMember, KnownStructure
from medcss.memory.prototype import Prototype
from medcss.models.device import Hardware
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.steps.step import Step

MOSTLY = 0.8
"""A structure comes in one piece if it did in the cohorts of this share of its patients."""


class ModelCache:
    """Builds the public encoder and each member once, however many selections of steps ask for them."""

    def __init__(self, config: Config) -> None:
        self.config, self.hardware = config, Hardware.of(config)
        self._members: dict[tuple[object, ...], list[EnsembleMember]] = {}
        self._prototypes: dict[str, Mapping[str, Prototype]] = {}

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

    def prototypes(self, step: Step) -> Mapping[str, Prototype]:
        if step.record.id not in self._prototypes:
            self._prototypes[step.record.id] = step.statistics().prototypes
        return self._prototypes[step.record.id]

    def branch(self) -> Self:
        """A cache that starts with what this one has, for a step that is still changing."""
        other = copy.copy(self)
        other._members, other._prototypes = dict(self._members), dict(self._prototypes)
        return other

    def require_encoder(self, steps: Sequence[Step]) -> None:
        """Raises SiteError unless the steps were all fitted on the encoder that the config names."""
        for record in (step.record for step in steps):
            if record.encoder_hash != self.frozen.encoder.digest:
                raise SiteError(
                    f"config.toml now names another encoder than the one with which {', '.join(record.names)} was"
                    f" learned ({record.model.encoder}). Put `weights` and the [model] table back as they were."
                )


def pooled_structure(
    name: str, weight: float, steps: Sequence[Step], prototypes: Sequence[Prototype]
) -> KnownStructure:
    """What the labelled patients of several steps show of one structure."""
    cohorts = [step.record.structure(name) for step in steps if name in step.record.drawn]
    places = {structure.fixed_place for structure in cohorts} - {None}
    single = np.average([s.single for s in cohorts], weights=[s.patients for s in cohorts]) >= MOSTLY
    log_volume = None
    if rows := [(*structure.log_volume, structure.patients) for structure in cohorts if structure.log_volume]:
        means, deviations, patients = np.array(rows).T
        mean = float(np.average(means, weights=patients))
        log_volume = mean, float(np.sqrt(np.average(deviations**2 + (means - mean) ** 2, weights=patients)))
    return KnownStructure(weight, bool(single), all(places) if places else None, prototypes, log_volume)


def finest_stride(steps: Sequence[Step]) -> int:
    return min(step.record.plan.stride for step in steps)
