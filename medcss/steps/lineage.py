"""Which of a site's decoders predict which structures, given that some were trained on from others."""

from collections.abc import Sequence
from dataclasses import dataclass

from medcss.steps.step import Step
from medcss.store.schema import DecoderRecord


@dataclass(frozen=True, eq=False)
class CurrentDecoder:
    step: Step
    record: DecoderRecord
    names: tuple[str, ...]
    """The structures for which no later decoder has taken its place."""

    @property
    def lineage(self) -> tuple[str, ...]:
        """The sources of a decoder that trains on from this one."""
        return *self.record.sources, self.step.record.id


def superseded(steps: Sequence[Step]) -> set[tuple[str, str]]:
    """Each step's id and structure that a decoder of another step has learned from, and predicts in its place."""
    decoders = (decoder for step in steps for decoder in step.record.decoders)
    return {(source, name) for decoder in decoders for source in decoder.sources for name in decoder.taught}


def current_decoders(steps: Sequence[Step]) -> list[CurrentDecoder]:
    """In the order of their ids, so that not even rounding depends on the order of the steps."""
    replaced, found = superseded(steps), []
    for step in sorted(steps, key=lambda step: step.record.id):
        for decoder in step.record.decoders:
            if names := tuple(name for name in decoder.taught if (step.record.id, name) not in replaced):
                found.append(CurrentDecoder(step, decoder, names))
    return found


def most_taught(decoders: Sequence[CurrentDecoder], name: str) -> CurrentDecoder | None:
    """Of those that predict a structure, the one that has learned from the most patients."""
    return max((c for c in decoders if name in c.names), key=lambda current: current.record.patients, default=None)


def without_decoder(steps: Sequence[Step]) -> set[tuple[str, str]]:
    """Each step's id and structure that no decoder has learned from. Only its moments can predict it."""
    known = {(step.record.id, name) for step in steps for name in step.record.names}
    taught = {(step.record.id, name) for step in steps for decoder in step.record.decoders for name in decoder.taught}
    return known - taught - superseded(steps)
