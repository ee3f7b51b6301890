"""Erasure of a step and of all that derives from it."""

from dataclasses import dataclass

from medcss.errors import SiteError
from medcss.store.folder import Store
from medcss.store.index import CHECKPOINT


@dataclass(frozen=True)
class Removal:
    steps: tuple[int, ...]
    structures: tuple[str, ...]
    """Those that the site no longer segments."""
    exported_to: tuple[str, ...]
    """Recipients' keys, or "public", whose bundles still hold the steps. Erasure here does not reach them."""


def steps_to_remove(store: Store, number: int) -> tuple[int, ...]:
    """Step `number`, and the later ones whose weights were trained on from it."""
    index = store.index
    numbers = tuple(step.number for step in index.steps if any(s.number == number for s in index.sources(step)))
    if not numbers:
        present = ", ".join(str(step.number) for step in index.steps)
        remedy = f"Its steps are: {present}." if present else "It has no steps."
        raise SiteError(f"{store.path}: there is no step {number}. {remedy}")
    return numbers


def remove_step(store: Store, number: int, *, cascade: bool = False) -> Removal:
    with store.writing():
        numbers = steps_to_remove(store, number)
        if len(numbers) > 1 and not cascade:
            raise SiteError(
                f"{store.path}: later steps ({', '.join(map(str, numbers[1:]))}) were trained on from step {number}, "
                "and must go with it. Pass cascade=True to erase them too."
            )
        before = store.values
        (store.path / CHECKPOINT).unlink(missing_ok=True)  # An unfinished step may derive from these.
        store.commit(store.index.without(numbers))
    kept = set(store.values.values())
    recipients = [
        entry.transfer.recipient or "public"
        for entry in store.index.ledger
        if entry.action == "export" and entry.transfer and any(step.number in numbers for step in entry.steps)
    ]
    lost = tuple(name for name, value in before.items() if value not in kept)
    return Removal(numbers, lost, tuple(dict.fromkeys(recipients)))
