"""A site's files, and `site.json`: the one file that says which steps exist. Replacing it commits a change."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from medcss.errors import SiteError
from medcss.io.names import fold
from medcss.records import Record, explain
from medcss.store.ledger import Action, Digest, LedgerEntry, Mention, Transfer, digest_of, extended, head
from medcss.store.privacy_budget import PrivacyBudget
from medcss.store.schema import DecoderRecord, Fraction, StepRecord
from medcss.store.tensors import sha256
from medcss.store.vocabulary import is_anatomy

FORMAT = 2
INDEX, CONFIG, POLICY, LOCK, STEPS = "site.json", "config.toml", "policy.toml", ".lock", "steps"
CHECKPOINT = "checkpoint.safetensors"
MAX_INDEX_BYTES = 64 << 20
RESTORE = (
    f"Move the site's folder aside, and restore all of it from one backup. A {INDEX} alone will do only if it was"
    " saved after the site's last add, import, export, rename or remove."
)
ERASED = "erased_"
"""Starts what stands in the place of an erased name. No folded name has an underscore."""

Part = Annotated[str, Field(pattern=r"^(statistics|noisy|weights([1-9]\d{0,2})?)$")]
"""What a step's file holds. Further decoders are `weights1`, `weights2` and so on."""


def weights_part(decoder: int) -> Part:
    return f"weights{decoder or ''}"


def is_weights(part: Part) -> bool:
    return part.startswith("weights")


class IndexedStep(Record):
    number: NonNegativeInt
    record: StepRecord
    imported: bool = False
    hashes: dict[Part, Digest]
    budget: PrivacyBudget | None = None
    """Of the noisy prototypes: those drawn here for public bundles, or those imported from one."""
    revision: NonNegativeInt = 0
    """How often its statistics were rewritten, to rename or remove a structure. Each time they get a new file."""

    @property
    def public(self) -> bool:
        """Whether it came in a public bundle: noisy prototypes only, which cannot segment."""
        return set(self.hashes) == {"noisy"}

    def file(self, part: Part) -> str:
        revision = f".{self.revision}" if self.revision and not is_weights(part) else ""
        return f"{STEPS}/{self.number}{revision}-{part}.safetensors"

    def with_record(self, record: StepRecord) -> Self:
        """Without the weights of the decoders that `record` no longer has, and without statistics of nothing."""
        decoders = {d.number for d in self.record.decoders} - {d.number for d in record.decoders}
        lost = {*map(weights_part, decoders), *(() if record.drawn else ("statistics", "noisy"))}
        hashes = {part: digest for part, digest in self.hashes.items() if part not in lost}
        return self.model_copy(update={"record": record, "hashes": hashes})


class StoredScores(Record):
    dice: dict[int, dict[str, Fraction]]
    """By step number: each structure's mean Dice, as the site stood after that step."""
    patients: PositiveInt


class Index(Record):
    steps: tuple[IndexedStep, ...] = ()
    next_step: NonNegativeInt = 0
    names: tuple[str, ...] = Field(default=(), max_length=0xFFFF)
    """Each structure, folded, or a placeholder once it is erased. Its output value is its place here, from 1."""
    evaluation: StoredScores | None = None
    ledger: tuple[LedgerEntry, ...] = ()

    @property
    def files(self) -> dict[str, str]:
        """The hash of each step file."""
        return {step.file(part): digest for step in self.steps for part, digest in step.hashes.items()}

    @property
    def unused_names(self) -> set[str]:
        """Those that no step has, and that are not erased."""
        used = {fold(name) for step in self.steps for name in step.record.names}
        return {name for name in self.names if name not in used and not name.startswith(ERASED)}

    @property
    def draft(self) -> str:
        """The file in which the index that follows this one waits, while its step files are written."""
        return f".{digest_of([self.next_step, head(self.ledger)])[:16]}.next"

    def sources(self, step: IndexedStep, part: Part = "statistics") -> list[IndexedStep]:
        """The steps whose patients are behind one of a step's files, the step itself last."""
        if not step.record.kind.trains_encoder:
            decoders = [decoder for decoder in step.record.decoders if weights_part(decoder.number) == part]
            ids = {source for decoder in decoders for source in decoder.sources}
            return [*(earlier for earlier in self.steps if earlier.record.id in ids), step]
        return [earlier for earlier in self.steps if earlier.number <= step.number]

    def mention(self, step: IndexedStep, *, noisy: bool = False) -> Mention:
        cohort = min(source.record.smallest_cohort for source in self.sources(step))
        return Mention(number=step.number, id=step.record.id, cohort=cohort, budget=step.budget if noisy else None)

    def with_step(
        self,
        record: StepRecord,
        parts: Mapping[Part, bytes],
        *,
        imported: bool = False,
        budget: PrivacyBudget | None = None,
    ) -> Self:
        hashes = {part: sha256(data) for part, data in parts.items()}
        step = IndexedStep(number=self.next_step, record=record, imported=imported, hashes=hashes, budget=budget)
        learned = [fold(name) for name in record.names if not step.public]
        returning = {_fingerprint(name): name for name in learned}
        names = tuple(dict.fromkeys([*(returning.get(name, name) for name in self.names), *learned]))
        return self.model_copy(update={"steps": (*self.steps, step), "next_step": step.number + 1, "names": names})

    def with_changed(self, *changed: IndexedStep) -> Self:
        by_number = {step.number: step for step in changed}
        return self.model_copy(update={"steps": tuple(by_number.get(step.number, step) for step in self.steps)})

    def with_noise(self, step: IndexedStep, noisy: bytes, budget: PrivacyBudget) -> Self:
        hashes = step.hashes | {"noisy": sha256(noisy)}
        return self.with_changed(step.model_copy(update={"hashes": hashes, "budget": budget}))

    def with_scores(self, dice: Mapping[int, dict[str, float]], patients: int) -> Self:
        return self.model_copy(
            update={"evaluation": StoredScores(dice=dict(dice), patients=patients) if dice else None}
        )

    def without(self, numbers: Collection[int]) -> Self:
        """Without these steps, and without the weights and scores that derive from them. It logs what it erases."""
        gone = [step for step in self.steps if step.number in numbers]
        ids, names = {step.record.id for step in gone}, {name for step in gone for name in step.record.names}
        kept, stripped = [], []
        for step in (step for step in self.steps if step.number not in numbers):
            record = step.record
            decoders = tuple(decoder for decoder in record.decoders if ids.isdisjoint(decoder.sources))
            if step.number > min(numbers) and not step.imported:
                record = record.without_scores(names.union(*(d.taught for d in record.decoders if d not in decoders)))
            later = step.with_record(record.with_decoders(decoders))
            if later.hashes:
                kept.append(later)
                stripped += [step] if later.hashes != step.hashes else []
            else:
                gone.append(step)
        index = self.logged("remove", list(map(self.mention, gone)))
        if stripped:
            index = index.logged("erase weights", list(map(self.mention, stripped)))
        if scores := self.evaluation:
            index = index.with_scores({n: row for n, row in scores.dice.items() if n < min(numbers)}, scores.patients)
        return index.model_copy(update={"steps": tuple(kept)})

    def with_name(self, old: str, new: str) -> Self:
        """The folded name `new` takes the output value of `old`. A value that it had before stays taken."""
        names = [f"{ERASED}{n}" if name in (new, _fingerprint(new)) else name for n, name in enumerate(self.names, 1)]
        if old in self.names:
            names[self.names.index(old)] = new
        return self.model_copy(update={"names": tuple(names)})

    def without_unused_names(self, configured: Collection[str]) -> Self:
        """Each name that neither a step nor the config has gives way to a placeholder, which keeps its value taken.

        Only plain anatomy, which identifies nobody, leaves a fingerprint by which it can get its value back.
        """
        erased = self.unused_names - {fold(name) for name in configured}
        names = list(self.names)
        for place, name in enumerate(names):
            if name in erased:
                names[place] = _fingerprint(name) if is_anatomy(name) else f"{ERASED}{place + 1}"
        return self.model_copy(update={"names": tuple(names)})

    def logged(self, action: Action, steps: Sequence[Mention], transfer: Transfer | None = None) -> Self:
        return self.model_copy(update={"ledger": extended(self.ledger, action, steps, transfer)})

    def as_text(self) -> str:
        """Raises ValueError rather than give a text that could not be read back."""
        content = self.model_dump(mode="json")
        self.model_validate(content)
        if len(text := _sealed(content)) > MAX_INDEX_BYTES:
            raise ValueError(f"{INDEX} would be larger than 64 MiB")
        return text


def _fingerprint(name: str) -> str:
    return ERASED + sha256(name.encode())[:16]


def _sealed(content: Any, format: int = FORMAT) -> str:
    digest = digest_of(content if format == 1 else [format, content])
    return json.dumps({"format": format, "sha256": digest, "site": content}, indent=1) + "\n"


def inspect_index(site: Path) -> tuple[Index, bool]:
    """The index, and whether its file is to the letter what medcss wrote."""
    file = site / INDEX
    if not file.is_file() and any(site.glob(f"{STEPS}/*.safetensors")):
        raise SiteError(f"{file}: missing. {RESTORE}")
    if not file.is_file():
        raise SiteError(f"{site}: not a medcss site, since it has no {INDEX}. Check the path, or run `medcss init`.")
    return parse_index(file)


def parse_index(file: Path) -> tuple[Index, bool]:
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
        index = Index.model_validate(document["site"])
        return _from_format_1(index) if document["format"] == 1 else index, text == _sealed(
            document["site"], document["format"]
        )
    except ValidationError as error:
        raise SiteError(f"{file}: damaged ({explain(error)}). {RESTORE}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SiteError(f"{file}: damaged (not the JSON that medcss writes). {RESTORE}") from None


def _from_format_1(index: Index) -> Index:
    """There, a step's one decoder had no record: it had the step's plan and structures, and trained from nothing."""
    steps = []
    for step in index.steps:
        record = step.record
        if "weights" in step.hashes and not record.kind.trains_encoder:
            names = record.names
            decoder = DecoderRecord(
                number=0, plan=record.plan, model=record.model, outputs=names, taught=names, patients=record.patients
            )
            record = record.model_copy(update={"decoders": (decoder,)})
        steps.append(step.with_record(record))
    return index.model_copy(update={"steps": tuple(steps)})


def read_index(site: Path) -> Index:
    index, intact = inspect_index(site)
    if not intact:
        raise SiteError(f"{site / INDEX}: damaged or edited, since it does not match its hash. {RESTORE}")
    return index
