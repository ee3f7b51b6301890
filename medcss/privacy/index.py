"""A site's files, and `site.json`: the one file that says which steps exist. Replacing it commits a change."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from medcss.errors import SiteError
from medcss.io.names import fold
from medcss.privacy.ledger import Action, Digest, Entry, Mention, Transfer, digest_of, extended
from medcss.privacy.noise import Budget
from medcss.privacy.schema import Fraction, StepRecord
from medcss.privacy.tensors import sha256
from medcss.records import Record, explain

FORMAT = 1
INDEX, CONFIG, POLICY, LOCK, STEPS = "site.json", "config.toml", "policy.toml", ".lock", "steps"
CHECKPOINT = "checkpoint.safetensors"
MAX_INDEX_BYTES = 64 << 20
RESTORE = "Restore it from a backup."

Part = Literal["statistics", "weights", "noisy"]
SWEEPABLE = re.compile(rf"{STEPS}/\d+-(statistics|weights|noisy)\.safetensors|({STEPS}/)?\.[0-9a-f]{{16}}\.part")
"""Step files, and the drafts of `atomic_path`. No other file is ever deleted."""


def part_file(number: int, part: Part) -> str:
    return f"{STEPS}/{number}-{part}.safetensors"


class StoredStep(Record):
    number: NonNegativeInt
    record: StepRecord
    imported: bool = False
    hashes: dict[Part, Digest]
    budget: Budget | None = None
    """Of the noisy prototypes: those drawn here for public bundles, or those imported from one."""

    @property
    def public(self) -> bool:
        """Whether it came in a public bundle: noisy prototypes only, which cannot segment."""
        return "statistics" not in self.hashes


class Evaluation(Record):
    dice: dict[int, dict[str, Fraction]]
    """By step number: each structure's mean Dice, as the site stood after that step."""
    patients: PositiveInt


class Index(Record):
    steps: tuple[StoredStep, ...] = ()
    next_step: NonNegativeInt = 0
    names: tuple[str, ...] = Field(default=(), max_length=0xFFFF)
    """Every structure that the site has known, folded. Its output value is its place here, from 1."""
    evaluation: Evaluation | None = None
    ledger: tuple[Entry, ...] = ()

    @property
    def files(self) -> dict[str, str]:
        """The hash of each step file."""
        return {part_file(step.number, part): digest for step in self.steps for part, digest in step.hashes.items()}

    def sources(self, step: StoredStep) -> list[StoredStep]:
        """The steps whose patients are behind `step`, itself included."""
        if not step.record.cumulative:
            return [step]
        return [earlier for earlier in self.steps if earlier.number <= step.number]

    def mention(self, step: StoredStep, *, noisy: bool = False) -> Mention:
        cohort = min(source.record.smallest_cohort for source in self.sources(step))
        return Mention(number=step.number, id=step.record.id, cohort=cohort, budget=step.budget if noisy else None)

    def with_step(
        self, record: StepRecord, parts: Mapping[Part, bytes], *, imported: bool = False, budget: Budget | None = None
    ) -> Self:
        hashes = {part: sha256(data) for part, data in parts.items()}
        step = StoredStep(number=self.next_step, record=record, imported=imported, hashes=hashes, budget=budget)
        names = tuple(dict.fromkeys([*self.names, *(fold(name) for name in record.names if not step.public)]))
        return self.model_copy(update={"steps": (*self.steps, step), "next_step": step.number + 1, "names": names})

    def with_noise(self, number: int, noisy: bytes, budget: Budget) -> Self:
        steps = tuple(
            step.model_copy(update={"hashes": step.hashes | {"noisy": sha256(noisy)}, "budget": budget})
            if step.number == number
            else step
            for step in self.steps
        )
        return self.model_copy(update={"steps": steps})

    def with_scores(self, dice: Mapping[int, dict[str, float]], patients: int) -> Self:
        return self.model_copy(update={"evaluation": Evaluation(dice=dict(dice), patients=patients) if dice else None})

    def without(self, numbers: Collection[int]) -> Self:
        """With the steps' removal logged, and without the scores that were measured with them present."""
        index = self.logged("remove", [self.mention(step) for step in self.steps if step.number in numbers])
        if scores := self.evaluation:
            index = index.with_scores({n: row for n, row in scores.dice.items() if n < min(numbers)}, scores.patients)
        return index.model_copy(update={"steps": tuple(step for step in self.steps if step.number not in numbers)})

    def logged(self, action: Action, steps: Sequence[Mention], transfer: Transfer | None = None) -> Self:
        return self.model_copy(update={"ledger": extended(self.ledger, action, steps, transfer)})

    def as_text(self) -> str:
        """Raises ValueError rather than give a text that could not be read back."""
        content = self.model_dump(mode="json")
        self.model_validate(content)
        if len(text := _sealed(content)) > MAX_INDEX_BYTES:
            raise ValueError(f"{INDEX} would be larger than 64 MiB")
        return text


def leftovers(site: Path, index: Index) -> list[str]:
    """Files that medcss wrote and that `index` does not list: of erased steps, or of unfinished writes."""
    names = {file.relative_to(site).as_posix() for file in (*site.glob("*"), *site.glob(f"{STEPS}/*"))}
    return sorted(filter(SWEEPABLE.fullmatch, names - index.files.keys()))


def _sealed(content: Any) -> str:
    return json.dumps({"format": FORMAT, "sha256": digest_of(content), "site": content}, indent=1) + "\n"


def inspect_index(site: Path) -> tuple[Index, bool]:
    """The index, and whether its file is to the letter what medcss wrote."""
    file = site / INDEX
    if not file.is_file():
        raise SiteError(f"{site}: not a medcss site, since it has no {INDEX}. Check the path, or run `medcss init`.")
    if file.stat().st_size > MAX_INDEX_BYTES:
        raise SiteError(f"{file}: damaged (larger than 64 MiB). {RESTORE}")
    try:
        text = file.read_text(encoding="utf-8")
        document = json.loads(text)
        if document["format"] > FORMAT:
            raise SiteError(
                f"{file}: the site has format {document['format']}, and this medcss reads format {FORMAT}. "
                "Upgrade medcss."
            )
        return Index.model_validate(document["site"]), text == _sealed(document["site"])
    except ValidationError as error:
        raise SiteError(f"{file}: damaged ({explain(error)}). {RESTORE}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SiteError(f"{file}: damaged (not the JSON that medcss writes). {RESTORE}") from None


def read_index(site: Path) -> Index:
    index, intact = inspect_index(site)
    if not intact:
        raise SiteError(f"{site / INDEX}: damaged or edited, since it does not match its hash. {RESTORE}")
    return index
