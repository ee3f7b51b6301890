"""A site's own steps into a bundle, as far as its policy allows."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from medcss.errors import BundleError, ConfigError, PolicyError, SiteError
from medcss.io.atomic import atomic_path
from medcss.io.outputs.folder import OutputFile, origin_from
from medcss.memory.statistics import Statistics
from medcss.privacy.bundle import pack
from medcss.privacy.inventory import inspect_sent
from medcss.privacy.keys import Identity, key_file, own_identity, parse_key, short
from medcss.privacy.manifest import ExactStep, NoisyStep
from medcss.privacy.noise import add_noise
from medcss.privacy.policy import Policy
from medcss.store.folder import Store, StoredStep
from medcss.store.index import POLICY, Index, IndexedStep, Part
from medcss.store.ledger import Mention, Transfer, spent
from medcss.store.privacy_budget import MIN_EPSILON, PrivacyBudget
from medcss.store.tensors import encode_statistics, sha256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SentStep:
    number: int
    structures: tuple[str, ...]
    budget: PrivacyBudget | None


@dataclass(frozen=True)
class Export:
    file: Path
    size: int
    sha256: str
    sender: str
    recipient: str | None
    """None if the bundle is not encrypted."""
    steps: tuple[SentStep, ...]
    withheld: dict[int, str]
    """Why each other step stayed behind."""


def export_bundle(
    store: Store,
    file: Path,
    *,
    recipient: str | None = None,
    public: bool = False,
    epsilon: float | None = None,
    overwrite: bool = False,
) -> Export:
    """Write the site's own steps to a signed bundle: exact and encrypted, or with `public`, noisy."""
    output = OutputFile(file, origin_from("bundle", store.path), overwrite=overwrite)
    policy = Policy.read(store.path / POLICY)
    budget = _budget(store, policy, public, epsilon)
    recipient = None if recipient is None else parse_key(recipient, "--for")
    identity = _signer(store)
    recipient = recipient or (None if public else identity.public)
    _enforce(store, policy.recipient_breaches(identity.public, recipient))
    with store.writing():
        steps, withheld = _choose(store, policy)
        index, noise = _draw_noise(store.index, steps, budget) if budget else (store.index, {})
        sent = [stored for stored in index.steps if stored.number not in withheld]
        contents = [
            _noisy(StoredStep(store.path, s), noise) if public else _exact(StoredStep(store.path, s)) for s in sent
        ]
        for stored, (_, statistics) in zip(sent, contents, strict=True):
            _require_clean(store, stored, "noisy" if public else "statistics", statistics)
        data = pack(contents, identity, recipient)
        transfer = Transfer(bundle=sha256(data), sender=identity.public, recipient=recipient)
        mentions = [index.mention(stored, noisy=public) for stored in sent]
        index = index.logged("export", mentions, transfer)
        if public:
            _enforce(store, policy.total_breaches(spent(index.ledger).values()))
        output.origin = origin_from("bundle", store.path, (step.record.id for step in steps))
        _release(store, index, noise, output, data)
    for number, reason in withheld.items():
        log.warning("step %d is not in the bundle: %s.", number, reason)
    summary = tuple(SentStep(m.number, step.record.drawn, m.budget) for m, step in zip(mentions, steps, strict=True))
    return Export(file, len(data), transfer.bundle, identity.public, recipient, summary, withheld)


def _signer(store: Store) -> Identity:
    """The user's key. The ledger shows that there was one before, even where its whole folder is lost."""
    exports = [entry.transfer for entry in store.index.ledger if entry.action == "export" and entry.transfer]
    if exports and not key_file().exists():
        raise BundleError(
            f"{key_file()}: no such file, and this site's last bundle was signed by {short(exports[-1].sender)}."
            " Restore that key from a backup. Or make a new one with `medcss key`, and give it to your partners."
        )
    identity = own_identity()
    if exports and exports[-1].sender != identity.public:
        log.warning("this site's last bundle was signed by another key, %s", short(exports[-1].sender))
    return identity


def _budget(store: Store, policy: Policy, public: bool, epsilon: float | None) -> PrivacyBudget | None:
    if not public:
        if epsilon is not None:
            raise ConfigError("--epsilon: only a public bundle has noise. Add --public, or leave --epsilon out.")
        return None
    if epsilon is not None and not epsilon >= MIN_EPSILON:
        raise ConfigError(f"--epsilon: {epsilon:g} is not a number of at least {MIN_EPSILON}. Give a larger one.")
    if policy.max_epsilon < (epsilon or MIN_EPSILON):
        _enforce(store, [f"this public bundle needs an epsilon above max_epsilon, which is {policy.max_epsilon:g}"])
    return PrivacyBudget(epsilon=epsilon or policy.max_epsilon)


def _enforce(store: Store, breaches: Iterable[str]) -> None:
    if reasons := "; ".join(breaches):
        raise PolicyError(f"{store.path / POLICY}: {reasons}. Nothing was exported. Only that file can allow it.")


def _choose(store: Store, policy: Policy) -> tuple[list[StoredStep], dict[int, str]]:
    """The steps that may leave, and why the others may not."""
    own = [step for step in store.steps if step.has_statistics and not step.imported]
    if not own:
        raise SiteError(
            f"{store.path}: no step was learned here from labels that show a structure, and imported ones are not"
            " passed on. Add one first."
        )
    small = {s.number: why for s in own for why in policy.step_breaches(_counted(store.index, s))}
    if len(small) == len(own):
        _enforce(store, small.values())
    foreign = {
        step.number: "it was imported, and only its own site may send it" for step in store.steps if step.imported
    }
    bare = {
        s.number: f"it learned {'only what is absent' if s.record.absent else 'from unlabelled scans'}, and has no"
        " statistics"
        for s in store.steps
        if not s.has_statistics
    }
    return [step for step in own if step.number not in small], dict(sorted((small | bare | foreign).items()))


def _counted(index: Index, step: StoredStep) -> Mention:
    """Format 1 counted patients whose label lay off the body. A frozen encoder's prototypes count only real ones."""
    mention = index.mention(step.stored)
    if step.record.kind.trains_encoder:
        return mention
    counts = [round(prototype.count) for prototype in step.statistics().prototypes.values()]
    return mention.model_copy(update={"cohort": min([mention.cohort, *counts])})


def _draw_noise(index: Index, steps: Sequence[StoredStep], budget: PrivacyBudget) -> tuple[Index, dict[str, bytes]]:
    """Noisy prototypes for the steps that have none yet. A second draw would let the two be averaged."""
    files = {}
    for step in steps:
        drawn = step.stored.budget
        if step.record.kind.trains_encoder:
            raise PolicyError(
                f"{step.site}: {step.record.method} trained the encoder on these patients, so noise on the prototypes "
                "would not make them private. Export an encrypted bundle, or use a branch or moments site."
            )
        if drawn and drawn.epsilon > budget.epsilon:
            raise PolicyError(
                f"{step.site}: step {step.number} was already made public with epsilon {drawn.epsilon:g}, and new "
                f"noise would only reveal more. Export with epsilon {drawn.epsilon:g}, or remove the step."
            )
        if not drawn:
            noisy = encode_statistics(Statistics(add_noise(step.statistics().prototypes, budget.epsilon)))
            files[step.stored.file("noisy")] = noisy
            index = index.with_noise(step.stored, noisy, budget)
    return index, files


def _require_clean(store: Store, step: IndexedStep, part: Part, data: bytes) -> None:
    sources = [source.record for source in store.index.sources(step)]
    _, faults = inspect_sent(f"step {step.number}", data, part, sources)
    if faults:
        raise PolicyError(
            f"{store.path}: nothing was exported, since the bundle would fail the audit ({faults[-1][1]})."
            f" Erase that step with `medcss remove --step {step.number}`, and add it again."
        )


def _exact(step: StoredStep) -> tuple[ExactStep, bytes]:
    data = step.read("statistics")
    weights = step.stored.hashes.get("weights") if step.record.kind.trains_encoder else None
    return ExactStep(record=step.record.for_bundle(), size=len(data), weights=weights), data


def _noisy(step: StoredStep, fresh: Mapping[str, bytes]) -> tuple[NoisyStep, bytes]:
    data = fresh.get(step.stored.file("noisy")) or step.read("noisy")
    released = step.record.model_dump(include={"id", "method", "model", "encoder_hash"})
    return NoisyStep.model_validate(released | {"budget": step.stored.budget, "size": len(data)}), data


def _release(store: Store, index: Index, files: Mapping[str, bytes], output: OutputFile, data: bytes) -> None:
    """No byte leaves before the ledger and the noise are stored. Zeros go first, to find a full disk before that."""
    file = output.path
    try:
        with output.writing(), atomic_path(file) as draft, draft.open("wb") as stream:
            stream.write(bytes(len(data)))
            stream.seek(0)
            store.commit(index, files)
            stream.write(data)
    except OSError as error:
        raise BundleError(f"{file}: cannot be written ({error.strerror}). Check its folder and free space.") from None
