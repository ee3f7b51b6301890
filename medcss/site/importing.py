"""Bundles into a site: all of them, or none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from medcss.errors import BundleError, PolicyError
from medcss.io.names import Spellings
from medcss.privacy.bundle import Parcel, unpack, verify
from medcss.privacy.keys import find_identity, parse_key, short
from medcss.privacy.manifest import ExactStep
from medcss.privacy.policy import Policy
from medcss.privacy.screening import screen_names
from medcss.store.folder import Store, StoredStep
from medcss.store.index import POLICY, IndexedStep
from medcss.store.ledger import Transfer
from medcss.store.schema import Rename, StepRecord
from medcss.store.tensors import encode_statistics, sha256

Outcome = Literal["added", "restored", "already here"]


@dataclass(frozen=True)
class ReceivedStep:
    file: Path
    number: int
    structures: tuple[str, ...]
    public: bool
    """Noisy prototypes only, which cannot segment."""
    outcome: Outcome


@dataclass(frozen=True)
class Import:
    steps: tuple[ReceivedStep, ...]


def import_bundles(
    store: Store, files: Sequence[Path], *, sender: str | None = None, encoder_hash: Callable[[], str]
) -> Import:
    """Store the steps that the site lacks, and restore damaged statistics of those that it has."""
    identity = find_identity()
    trusted = _trusted(store, sender, identity.public if identity else None)
    with store.writing():
        intake = Intake(store, cache(encoder_hash))
        received = []
        for file in files:
            envelope = verify(file, trusted)
            transfer = Transfer(bundle=envelope.sha256, sender=envelope.sender, recipient=envelope.recipient)
            received += [intake.receive(file, parcel, transfer) for parcel in unpack(envelope, identity)]
        if intake.files:
            store.commit(intake.index, intake.files)
    return Import(tuple(received))


def _trusted(store: Store, sender: str | None, own: str | None) -> list[str]:
    listed = Policy.read(store.path / POLICY).senders
    known = [*(listed or ()), *([own] if own else ())]
    if sender is None:
        return known
    key = parse_key(sender, "--from")
    if listed is not None and key not in known:
        raise PolicyError(f"{store.path / POLICY}: {short(key)} is not among the senders. Only that file can allow it.")
    return [key]


class Intake:
    """The site as it will be once every bundle is accepted."""

    def __init__(self, store: Store, encoder_hash: Callable[[], str]) -> None:
        self.store = store
        self.encoder_hash = encoder_hash
        self.index = store.index
        self.files: dict[str, bytes] = {}

    def receive(self, file: Path, parcel: Parcel, transfer: Transfer) -> ReceivedStep:
        step = next((step for step in self.index.steps if step.record.id == parcel.record.id), None)
        _check_weights(file, parcel, step)
        outcome: Outcome
        if step is None or (step.public and not parcel.budget):
            self._check_fit(file, parcel.record)
            if step:  # the exact statistics take the place of their noisy copy
                self.index = self.index.without([step.number])
            step, outcome = self._add(file, parcel, transfer), "added"
        else:
            outcome = "restored" if self._restore(step, parcel, transfer) else "already here"
        return ReceivedStep(file, step.number, step.record.names, step.public, outcome)

    def _check_fit(self, file: Path, record: StepRecord) -> None:
        if self.store.config.kind.trains_encoder:
            raise BundleError(
                f"{file}: a {self.store.config.method} site trains its encoder, so it cannot use others' statistics. "
                "Import into a branch or moments site."
            )
        if record.encoder_hash != self.encoder_hash():
            raise BundleError(
                f"{file}: made with another encoder ({record.model.encoder}, hash {record.encoder_hash[:12]}) than "
                f"this site's (hash {self.encoder_hash()[:12]}). Import it into a site with the sender's encoder."
            )

    def _add(self, file: Path, parcel: Parcel, transfer: Transfer) -> IndexedStep:
        record, data = _respelt(parcel, self._spellings(self.index.steps))
        if len(set(record.names)) < len(record.names):
            raise BundleError(f"{file}: this site's aliases make two of its structures one. Remove that alias.")
        screen_names(record.free_text, file)
        part = parcel.part
        index = self.index.with_step(record, {part: data}, imported=True, budget=parcel.budget)
        step = index.steps[-1]
        self.index = index.logged("import", [index.mention(step, noisy=step.public)], transfer)
        self.files[step.file(part)] = data
        return step

    def _restore(self, step: IndexedStep, parcel: Parcel, transfer: Transfer) -> bool:
        part = parcel.part
        name = step.file(part)
        if name in self.files or part not in step.hashes or StoredStep(self.store.path, step).is_whole(part):
            return False
        data = _respelt(parcel, self._as_now(parcel.record, step))[1]
        if sha256(data) != step.hashes[part]:
            raise BundleError(
                f"{self.store.path / name}: damaged or missing, and the bundle's copy is not the same. Restore it from"
                f" a backup, or remove step {step.number}."
            )
        self.index = self.index.logged("restore", [self.index.mention(step)], transfer)
        self.files[name] = data
        return True

    def _as_now(self, sent: StepRecord, step: IndexedStep) -> Rename:
        """From a bundle's names to those of the same step here, where some may have been renamed or removed."""
        if len(sent.names) == len(step.record.drawn):
            renamed = dict(zip(sent.names, step.record.drawn, strict=True))
            return lambda name: renamed.get(name, name)
        spell = self._spellings([step])
        return lambda name: spell(name) if spell(name) in step.record.names else None

    def _spellings(self, steps: Sequence[IndexedStep]) -> Spellings:
        return Spellings(self.store.config.structures, [name for step in steps for name in step.record.names])


def _check_weights(file: Path, parcel: Parcel, step: IndexedStep | None) -> None:
    if not isinstance(parcel.entry, ExactStep) or not parcel.record.kind.trains_encoder:
        return
    if step is None or step.public or step.hashes.get("weights") != parcel.entry.weights:
        raise BundleError(
            f"{file}: its {parcel.record.method} statistics describe trained weights that this site does not have. "
            "Import it into the site that exported it, or ask for a bundle from a branch or moments site."
        )


def _respelt(parcel: Parcel, ours: Rename) -> tuple[StepRecord, bytes]:
    """The step's record and statistics file, with structures spelt as the site already spells them."""
    if all(ours(name) == name for name in parcel.record.names):
        return parcel.record, parcel.data
    return parcel.record.renamed(ours), encode_statistics(parcel.statistics.renamed(ours))
