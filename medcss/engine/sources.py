"""Who has a say at prediction: each decoder, the merged moments of each view, or the one shared network."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import torch

from medcss.config import Config
from medcss.data.plan import View
from medcss.engine.backbone import Backbone
from medcss.engine.closed_form import moments_reader
from medcss.engine.inference import Reader, Stages
from medcss.engine.steps import Step, branch_network, shared_network
from medcss.errors import SiteError
from medcss.memory.prototype import Prototype
from medcss.memory.statistics import Statistics
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.network import Network
from medcss.models.random_features import SIZE
from medcss.privacy.schema import Structure

MOMENTS_SAY = 0.5
"""What a patient known only through moments counts for, beside one on whom a decoder trained."""


@dataclass(frozen=True)
class Claim:
    """What a source knows of one structure."""

    say: float
    """Its weight among the sources that find the same structure."""
    single: bool
    fixed_place: bool | None
    prototype: Prototype | None


@dataclass(frozen=True, eq=False)
class Source:
    view: View
    reader: Reader
    claims: Mapping[str, Claim]
    own_encoder: Callable[[torch.Tensor], Stages] | None = None


class Sources:
    """Builds each source once, however many selections of steps ask for it."""

    def __init__(self, config: Config, backbone: Backbone | None = None) -> None:
        self.config, self.hardware = config, Hardware.of(config)
        self._backbone = backbone
        self._built: dict[tuple[object, ...], list[Source]] = {}

    @cached_property
    def backbone(self) -> Backbone:
        return self._backbone or Backbone(self.config)

    def of(self, steps: Sequence[Step]) -> list[Source]:
        if steps and steps[0].record.cumulative:
            return self._once(self._shared, steps)
        steps = sorted(steps, key=lambda step: step.record.id)  # so that not even rounding depends on their order
        for step in steps:
            require_encoder(step, self.backbone)
        groups: dict[tuple[int, ...], list[str]] = {}
        for view, name in dict.fromkeys(
            (s.record.plan.view, n) for s in steps if not s.has_weights for n in s.record.names
        ):
            knowing = (n for n, s in enumerate(steps) if s.record.plan.view == view and name in s.record.names)
            groups.setdefault(tuple(knowing), []).append(name)
        sources = [source for step in steps if step.has_weights for source in self._once(self._decoder, [step])]
        for indices, names in groups.items():
            sources += self._once(self._moments, [steps[n] for n in indices], tuple(names))
        return sources

    def _once(self, build: Callable[..., Iterator[Source]], steps: Sequence[Step], *more: object) -> list[Source]:
        key = (build.__name__, *(step.record.id for step in steps), *more)
        if key not in self._built:
            self._built[key] = list(build(steps, *more))
        return self._built[key]

    def _shared(self, steps: Sequence[Step]) -> Iterator[Source]:
        network = shared_network(steps, self.hardware)
        claims = {s.name: Claim(1, s.single, s.fixed_place, None) for step in steps for s in step.record.structures}
        first = steps[0].record
        reader = Reader(list(claims), partial(probabilities, network, first.method), _stride(steps), first.plan.planes)
        yield Source(first.plan.view, reader, claims, network.encode)

    def _decoder(self, steps: Sequence[Step]) -> Iterator[Source]:
        record = steps[0].record
        read = partial(probabilities, branch_network(steps[0], self.backbone), record.method)
        reader = Reader(record.names, read, record.plan.stride, record.plan.planes)
        yield Source(record.plan.view, reader, _claims(steps, [steps[0].statistics()], record.names))

    def _moments(self, steps: Sequence[Step], names: tuple[str, ...]) -> Iterator[Source]:
        view, statistics = steps[0].record.plan.view, [step.statistics() for step in steps]
        for together in _solved_together(statistics, names):
            parts = [m.only(together) for part in statistics for m in part.moments if together[0] in m.structures]
            sizes = {len(part.targets) for part in parts}
            widths = {part.prototypes[name].width for part in statistics for name in together}
            fit = len(sizes) == 1 and max(sizes) <= SIZE and widths == {self.backbone.encoder.widths[-1]}
            if len(parts) < len(steps) or not fit:
                raise SiteError(
                    f"the statistics of '{together[0]}' do not fit together. Remove the imported step that has them."
                )
            reader = moments_reader(reduce(operator.add, parts), view, self.backbone, _stride(steps))
            yield Source(view, reader, _claims(steps, statistics, together, closed_form=True))


def probabilities(network: Network, method: str, images: torch.Tensor, stages: Stages | None = None) -> torch.Tensor:
    return METHODS[method].probabilities(network, network(images, stages).logits)


def require_encoder(step: Step, backbone: Backbone) -> None:
    if step.record.encoder_hash != backbone.encoder.digest:
        raise SiteError(
            f"config.toml now names another encoder than the one with which {', '.join(step.record.names)} was learned"
            f" ({step.record.model.encoder}). Put `weights` and the [model] table back as they were."
        )


def _stride(steps: Sequence[Step]) -> int:
    return min(step.record.plan.stride for step in steps)


def _solved_together(statistics: Sequence[Statistics], names: Sequence[str]) -> list[tuple[str, ...]]:
    """Structures that share G in every step also share one solve."""
    cohorts = [moments.structures for part in statistics for moments in part.moments]
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name in names:
        groups.setdefault(tuple(name in cohort for cohort in cohorts), []).append(name)
    return [tuple(group) for group in groups.values()]


def _claims(
    steps: Sequence[Step], statistics: Sequence[Statistics], names: Sequence[str], *, closed_form: bool = False
) -> dict[str, Claim]:
    claims = {}
    for name in names:
        known: list[tuple[Step, Structure]] = [(t, s) for t in steps for s in t.record.structures if s.name == name]
        # A step that has a decoder speaks through that, although its moments are pooled too.
        say = sum(s.patients * (MOMENTS_SAY * (not step.has_weights) if closed_form else 1) for step, s in known)
        pooled = reduce(operator.add, (part.prototypes[name] for part in statistics))
        places = {structure.fixed_place for _, structure in known} - {None}
        fixed_place = all(places) if places else None
        claims[name] = Claim(say, all(structure.single for _, structure in known), fixed_place, pooled)
    return claims
