"""Every field that a step may store. Nothing here describes a single patient."""

from collections.abc import Callable, Collection
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from medcss.config import Architecture
from medcss.io.style import Appearance
from medcss.kinds import Learned, StepKind, kind_of
from medcss.preprocessing.plan import Plan
from medcss.records import Record

MAX_NAME_LENGTH = 128

Fraction = Annotated[float, Field(ge=0, le=1)]


StepId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Rename = Callable[[str], str | None]
"""From a structure's name to its new one, or to None if it is removed."""


def with_renamed_keys(numbers: dict[str, float], rename: Rename) -> dict[str, float]:
    return {new: number for name, number in numbers.items() if (new := rename(name))}


class Structure(Record):
    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    patients: NonNegativeInt
    """Patients in whom it was labelled, on the body."""
    single: bool
    """Whether it was one connected piece in nearly every scan."""
    fixed_place: bool | None = None
    """Whether it lay in the same place in every patient, unlike a lesion. None if that is not known."""
    log_volume: tuple[float, NonNegativeFloat] | None = None
    """The mean and the standard deviation of ln(ml), to one decimal. None with too few patients."""
    appearance: Appearance | None = None
    absent: NonNegativeInt = 0
    """If no patient of the step had it: those from whom a decoder learned so. It then has no statistics here."""


class DecoderRecord(Record):
    """One trained decoder. Neither it nor this record ever leaves the site."""

    number: int = Field(ge=0, lt=1000)
    """Within its step. It names the file of weights."""
    plan: Plan
    model: Architecture
    outputs: tuple[str | None, ...]
    """The structure of each output channel. None once that structure is removed."""
    taught: tuple[str, ...]
    """The outputs that this step had labels for, and that this decoder predicts."""
    sources: tuple[StepId, ...] = ()
    """The other steps that the weights derive from. It takes their place in predicting what it was `taught`."""
    patients: PositiveInt
    """All that it has learned from, in this step and in its sources."""
    calibration: dict[str, PositiveFloat] = Field(default_factory=dict)
    """By structure: how much larger than usual the errors were, for a given doubt of the network."""

    def renamed(self, rename: Rename) -> Self:
        outputs = tuple(name and rename(name) for name in self.outputs)
        taught, calibration = tuple(filter(None, map(rename, self.taught))), with_renamed_keys(self.calibration, rename)
        return self.model_copy(update={"outputs": outputs, "taught": taught, "calibration": calibration})


class Leakage(Record):
    """How well someone who holds a scan tells the step's patients from those held out. An AUC of 0.5 is chance."""

    target: Learned
    auc: Fraction
    low: Fraction
    high: Fraction
    members: PositiveInt
    others: PositiveInt


class StepRecord(Record):
    id: StepId
    """Random, and the same at every site that imports the step."""
    method: str = Field(pattern=r"^[a-z][a-z_-]{0,23}$")
    structures: tuple[Structure, ...]
    plan: Plan
    """That of its statistics, or of the one network of a `star` or `pmcd` site, or else of its first decoder."""
    model: Architecture
    decoders: tuple[DecoderRecord, ...] = ()
    encoder_hash: str = Field(pattern=r"^[0-9a-f]{64}$")
    """SHA-256 of the public encoder's weights, before any training."""
    patients: NonNegativeInt
    """The labelled patients behind its statistics."""
    held_out: NonNegativeInt
    """Those of them on whom the step was scored, before it had learned from them."""
    held_out_joined: bool = False
    """Whether they then joined the training. They always join the statistics of `branch` and `moments`."""
    unlabelled: NonNegativeInt = 0
    """Further patients, whose scans trained the weights without labels."""
    negative: NonNegativeInt = 0
    """Further patients, whose labels only say what is absent. They trained weights, and are in no statistics."""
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
    losses: tuple[tuple[float, ...], ...] = ()
    """For each network that it trained, the mean loss at even stages of the run."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(structure.name for structure in self.structures)

    @property
    def drawn(self) -> tuple[str, ...]:
        """The structures that were labelled in some patient. Only these have statistics."""
        return tuple(structure.name for structure in self.structures if structure.patients)

    @property
    def absent(self) -> tuple[str, ...]:
        """The structures of which it learned only where they are not."""
        return tuple(structure.name for structure in self.structures if structure.absent)

    @property
    def labelled(self) -> int:
        """All labelled patients of the cohort."""
        return self.patients + self.negative

    def structure(self, name: str) -> Structure:
        return self.structures[self.names.index(name)]

    @property
    def free_text(self) -> tuple[str, ...]:
        """Every string in the record that a user chose."""
        outputs = [
            name
            for decoder in self.decoders
            for name in (*decoder.outputs, *decoder.taught, *decoder.calibration)
            if name
        ]
        return *self.names, *outputs, *self.dice, *self.dice_before, *self.agreement

    @property
    def kind(self) -> StepKind:
        return kind_of(self.method)

    def renamed(self, rename: Rename) -> Self:
        """With other names for its structures, and without those that `rename` removes."""
        changes: dict[str, object] = {
            field: with_renamed_keys(getattr(self, field), rename) for field in ("dice", "dice_before", "agreement")
        }
        named = ((structure, rename(structure.name)) for structure in self.structures)
        changes["structures"] = tuple(structure.model_copy(update={"name": new}) for structure, new in named if new)
        decoders = (decoder.renamed(rename) for decoder in self.decoders)
        changes["decoders"] = tuple(decoder for decoder in decoders if decoder.taught)
        return self.model_copy(update=changes)._recounted()

    def with_decoders(self, decoders: tuple[DecoderRecord, ...]) -> Self:
        """Without what was measured of the others. With no labelled patient, it knows only what they predict."""
        if decoders == self.decoders:
            return self
        taught = {name for decoder in decoders for name in decoder.taught}
        changes = {
            "decoders": decoders,
            "losses": (),
            "structures": tuple(s for s in self.structures if s.patients or s.name in taught),
            "leakage": tuple(found for found in self.leakage if found.target != "weights"),
        }
        return self.model_copy(update=changes)._recounted()

    def _recounted(self) -> Self:
        """Without the patients, and the plan, of the statistics or the decoders that it has lost."""
        changes: dict[str, object] = {}
        if self.absent and self.decoders and not self.drawn:
            changes = {"patients": 0, "held_out": 0, "leakage": (), "plan": self.decoders[0].plan}
        outside_statistics = self.negative if self.drawn else self.labelled
        changes["negative"] = min(outside_statistics, sum(structure.absent for structure in self.structures))
        if all(name in self.absent for decoder in self.decoders for name in decoder.taught):
            changes["unlabelled"] = 0
        return self.model_copy(update=changes)

    def without_scores(self, names: Collection[str]) -> Self:
        def kept(scores: dict[str, float]) -> dict[str, float]:
            return {name: score for name, score in scores.items() if name not in names}

        return self.model_copy(update={"dice": kept(self.dice), "dice_before": kept(self.dice_before)})

    def for_bundle(self) -> Self:
        """Without what describes the weights, which stay behind, or depends on the site's other steps."""
        if self.kind.trains_encoder:  # Its bundle serves only the site that has the weights.
            return self
        return self.without_scores(self.names).with_decoders(())

    @property
    def untrained(self) -> int:
        """The labelled patients on whom no weight was trained."""
        return 0 if self.held_out_joined else self.held_out

    @property
    def smallest_cohort(self) -> int:
        """The fewest patients behind any of the step's own statistics."""
        unused = self.untrained if self.kind.trains_encoder else 0
        return max(1, min([self.patients, *(self.structure(name).patients for name in self.drawn)]) - unused)
