"""Every field that a step may store. Nothing here describes a single patient."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from medcss.config import Architecture
from medcss.kinds import Learned, StepKind, kind_of
from medcss.preprocessing.plan import Plan
from medcss.records import Record

MAX_NAME_LENGTH = 128

Fraction = Annotated[float, Field(ge=0, le=1)]


class Structure(Record):
    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    patients: PositiveInt
    """Patients in whom it was labelled, on the body."""
    single: bool
    """Whether it was one connected piece in nearly every scan."""
    fixed_place: bool | None = None
    """Whether it lay in the same place in every patient, unlike a lesion. None if that is not known."""


class Leakage(Record):
    """How well someone who holds a scan tells the step's patients from those held out. An AUC of 0.5 is chance."""

    target: Learned
    auc: Fraction
    low: Fraction
    high: Fraction
    members: PositiveInt
    others: PositiveInt


class StepRecord(Record):
    id: str = Field(pattern=r"^[0-9a-f]{32}$")
    """Random, and the same at every site that imports the step."""
    method: str = Field(pattern=r"^[a-z][a-z_-]{0,23}$")
    structures: tuple[Structure, ...]
    plan: Plan
    model: Architecture
    encoder_hash: str = Field(pattern=r"^[0-9a-f]{64}$")
    """SHA-256 of the public encoder's weights, before any training."""
    patients: PositiveInt
    """All patients of the cohort. With `branch` and `moments`, the held-out ones join the statistics last."""
    held_out: NonNegativeInt
    """Patients on whom no weight was trained."""
    scan_bytes: NonNegativeInt
    """What keeping the cohort's files would take, rounded to two digits."""
    seed: NonNegativeInt
    iterations: NonNegativeInt
    seconds: NonNegativeFloat
    device: str | None = Field(default=None, max_length=100)
    dice: dict[str, Fraction] = Field(default_factory=dict)
    """Of the site with this step, as a mean over the held-out patients."""
    dice_before: dict[str, Fraction] = Field(default_factory=dict)
    """The same without it, for the structures that the site knew."""
    agreement: dict[str, Fraction] = Field(default_factory=dict)
    """Dice between the old and the new model's masks of each older structure. It is not accuracy."""
    leakage: tuple[Leakage, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(structure.name for structure in self.structures)

    def structure(self, name: str) -> Structure:
        return self.structures[self.names.index(name)]

    @property
    def free_text(self) -> tuple[str, ...]:
        """Every string in the record that a user chose."""
        return *self.names, *self.dice, *self.dice_before, *self.agreement

    @property
    def kind(self) -> StepKind:
        return kind_of(self.method)

    @property
    def smallest_cohort(self) -> int:
        """The fewest patients behind any of the step's own statistics."""
        unused = self.held_out if self.kind.trains_encoder else 0
        return max(1, min([self.patients, *(structure.patients for structure in self.structures)]) - unused)
