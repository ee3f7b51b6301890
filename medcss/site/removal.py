"""Erasure of a step and of all that derives from it, and removal of a structure."""

from collections.abc import Callable
from dataclasses import dataclass

from medcss.errors import ConfigError, SiteError
from medcss.io.names import fold
from medcss.site.renaming import known_structure, rewritten
from medcss.store.folder import Store
from medcss.store.index import CHECKPOINT, Index


@dataclass(frozen=True)
class Removal:
    steps: tuple[int, ...]
    structures: tuple[str, ...]
    """Those that the site no longer segments."""
    exported_to: tuple[str, ...]
    """Recipients' keys, or "public", whose bundles still hold what was removed. Erasure here does not reach them."""
    decoders: tuple[int, ...] = ()
    """Later steps whose decoders were trained on from a removed step, and went with it. Their statistics stay."""
    shared_with: tuple[int, ...] = ()
    """Steps that lost a structure and keep others. Their weights and feature sums still derive from its patients."""


@dataclass(frozen=True)
class PlannedRemoval:
    removal: Removal
    also: str
    """What goes besides what was named, in words. Empty if nothing does."""
    index: Index
    files: dict[str, bytes]


def remove(
    store: Store, step: int | None, structure: str | None, *, cascade: bool, confirm: Callable[[str], None] | None
) -> Removal:
    with store.writing():  # also while `confirm` asks, so that what is erased is what the question named
        planned = _plan(store, step, structure)
        if confirm:
            confirm(planned.also)
        elif planned.also and not cascade:
            raise SiteError(f"{store.path}: that also erases {planned.also}. Pass cascade=True to agree.")
        (store.path / CHECKPOINT).unlink(missing_ok=True)  # An unfinished step may derive from these.
        store.commit(planned.index, planned.files)
    return planned.removal


def _plan(store: Store, step: int | None, structure: str | None) -> PlannedRemoval:
    """What removing a step or a structure would do. It changes nothing."""
    if (step is None) == (structure is None):
        raise ConfigError("remove takes either --step N or --structure NAME. Give one of them.")
    before, files = store.index, dict[str, bytes]()
    if structure is None:
        named = [s.number for s in before.steps if s.number == step]
        if not named:
            remedy = (
                f"Its steps are: {_numbers([s.number for s in before.steps])}." if before.steps else "It has no steps."
            )
            raise SiteError(f"{store.path}: there is no step {step}. {remedy}")
        after = erased = _without(before, named)
    else:
        name = fold(known_structure(store, structure))
        holders = [s for s in before.steps if name in map(fold, s.record.names)]
        named = [s.number for s in holders if len(s.record.names) == 1]
        if shared := [s.number for s in holders if s.record.kind.trains_encoder and s.number not in named]:
            raise SiteError(
                f"{store.path}: '{structure}' shares its head in a {store.config.method} network with other structures."
                f" Remove step {shared[0]} as a whole."
            )
        erased = _without(before, named)
        after, files = rewritten(store, erased, lambda own: None if fold(own) == name else own, "remove structure")
    left = {s.number: s for s in after.steps}
    steps = [s.number for s in before.steps if s.number not in left]
    stripped = {s.number: s for s in erased.steps}
    decoders = [s.number for s in before.steps if s.number in left and stripped[s.number].hashes != s.hashes]
    shared_with = [number for number, s in left.items() if s.record.names != stripped[number].record.names]
    kept = {fold(name) for s in after.steps if not s.public for name in s.record.names}
    lost = tuple(name for name in store.values if fold(name) not in kept)
    removal = Removal(
        tuple(steps), lost, _recipients(before, {*steps, *shared_with}), tuple(decoders), tuple(shared_with)
    )
    further = {"steps": [number for number in steps if number not in named], "decoders of the steps": decoders}
    also = " and ".join(f"the {what} that were trained on from it ({_numbers(n)})" for what, n in further.items() if n)
    return PlannedRemoval(removal, also, after, files)


def _without(index: Index, numbers: list[int]) -> Index:
    """In one shared network, the later steps' statistics derive from these steps too."""
    derived = [step.number for step in index.steps if any(s.number in numbers for s in index.sources(step))]
    return index.without(derived) if derived else index


def _recipients(index: Index, numbers: set[int]) -> tuple[str, ...]:
    recipients = (
        entry.transfer.recipient or "public"
        for entry in index.ledger
        if entry.action == "export" and entry.transfer and any(step.number in numbers for step in entry.steps)
    )
    return tuple(dict.fromkeys(recipients))


def _numbers(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
