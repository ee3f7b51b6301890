"""What a bundle says about itself and its steps."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from medcss.config import Architecture
from medcss.io.names import fold
from medcss.memory.statistics import Statistics
from medcss.preprocessing.plan import Plan, Preprocessing
from medcss.records import Record
from medcss.store.ledger import Digest
from medcss.store.privacy_budget import PrivacyBudget
from medcss.store.public_keys import PublicKey
from medcss.store.schema import StepId, StepRecord, Structure

MAX_STEPS = 1000

NO_PLAN = Plan(
    view=Preprocessing(modality="NONE", channels=1, slice_axis=2, slice_mm=1, pixel_mm=1), patch=(8, 8), batch=2
)
"""Stands in the record of a step from a public bundle. A real plan is derived from patients, so it is not released."""


class ExactStep(Record):
    kind: Literal["exact"] = "exact"
    record: StepRecord
    size: PositiveInt
    weights: Digest | None = None
    """With `star` and `pmcd`, the hash of the weights whose features the statistics describe."""

    def describe(self, statistics: Statistics) -> StepRecord:
        """The step's record. Raises ValueError if `statistics` cannot be its own."""
        check_agreement(self.record, statistics)
        return self.record


class NoisyStep(Record):
    """No field here is derived from patients."""

    kind: Literal["noisy"] = "noisy"
    id: StepId
    method: Literal["branch", "moments"]
    model: Architecture
    encoder_hash: Digest
    budget: PrivacyBudget
    size: PositiveInt

    def describe(self, statistics: Statistics) -> StepRecord:
        """A record for the receiver's site. Its counts are the noisy ones, and what is not released is zero."""
        if statistics.moments or statistics.background or not statistics.prototypes:
            raise ValueError("a noisy step must hold prototypes and nothing else")
        structures = tuple(
            Structure(name=name, patients=max(round(prototype.count), 1), single=False)
            for name, prototype in statistics.prototypes.items()
        )
        record = StepRecord(
            id=self.id,
            method=self.method,
            structures=structures,
            plan=NO_PLAN,
            model=self.model,
            encoder_hash=self.encoder_hash,
            patients=max(structure.patients for structure in structures),
            held_out=0,
            scan_bytes=0,
            seed=0,
            iterations=0,
            seconds=0,
        )
        check_agreement(record, statistics)
        return record


class Manifest(Record):
    sender: PublicKey
    """Repeats the header inside the encryption, so that nobody can sign another's ciphertext as their own."""
    steps: tuple[Annotated[ExactStep | NoisyStep, Field(discriminator="kind")], ...] = Field(
        min_length=1, max_length=MAX_STEPS
    )

    @model_validator(mode="after")
    def _refuse_mixed_kinds(self) -> Self:
        if len({step.kind for step in self.steps}) > 1:
            raise ValueError("exact and noisy steps are mixed")
        return self


def check_agreement(record: StepRecord, statistics: Statistics) -> None:
    """Raises ValueError unless `statistics` are of the structures that `record` lists."""
    names = set(record.names)
    if not names or len({fold(name) for name in names}) < len(record.structures):
        raise ValueError("it lists no structure, or one twice")
    if record.decoders or not min([record.patients, *(structure.patients for structure in record.structures)]):
        raise ValueError("it lists a decoder, or a structure without patients")
    if record.kind.trains_encoder:  # it carries earlier steps' prototypes too
        return
    if set(statistics.prototypes) != names or not all(names.issuperset(m.structures) for m in statistics.moments):
        raise ValueError("its statistics are not those of the structures that it lists")
