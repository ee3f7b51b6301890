"""The hash-chained record of everything that entered or left a site."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field, NonNegativeInt, PositiveInt

from medcss.records import Record
from medcss.store.privacy_budget import PrivacyBudget
from medcss.store.public_keys import PublicKey
from medcss.store.schema import StepId
from medcss.store.tensors import sha256

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Action = Literal["add", "import", "restore", "export", "remove", "erase weights", "remove structure", "rename"]

START = "0" * 64


class Mention(Record):
    """A step, as far as the ledger remembers it once it is erased."""

    number: NonNegativeInt
    id: StepId
    cohort: PositiveInt
    """The fewest patients behind any of its statistics."""
    budget: PrivacyBudget | None = None
    """Set where noisy prototypes, not exact statistics, were sent or received."""


class Transfer(Record):
    bundle: Digest
    sender: PublicKey
    recipient: PublicKey | None
    """None for a public bundle."""


class LedgerEntry(Record):
    time: AwareDatetime
    action: Action
    steps: tuple[Mention, ...]
    transfer: Transfer | None = None
    previous: Digest


def digest_of(content: Any) -> str:
    """The SHA-256 of JSON content, whatever its layout."""
    return sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def head(ledger: Sequence[LedgerEntry]) -> str:
    """The hash that vouches for the whole ledger."""
    return digest_of(ledger[-1].model_dump(mode="json", exclude_none=True)) if ledger else START


def extended(
    ledger: Sequence[LedgerEntry], action: Action, steps: Sequence[Mention], transfer: Transfer | None = None
) -> tuple[LedgerEntry, ...]:
    now = datetime.now(UTC).replace(microsecond=0)
    return *ledger, LedgerEntry(time=now, action=action, steps=tuple(steps), transfer=transfer, previous=head(ledger))


def broken_links(ledger: Sequence[LedgerEntry]) -> list[int]:
    """The entries, counted from 1, that do not follow from the one before."""
    return [n + 1 for n, entry in enumerate(ledger) if entry.previous != head(ledger[max(n - 1, 0) : n])]


def present_steps(ledger: Sequence[LedgerEntry]) -> dict[int, str]:
    """The id of each step that the site holds, if the ledger is true."""
    present: dict[int, str] = {}
    for entry in ledger:
        for step in entry.steps:
            if entry.action in ("add", "import"):
                present[step.number] = step.id
            elif entry.action == "remove":
                present.pop(step.number, None)
    return present


def spent(ledger: Sequence[LedgerEntry]) -> dict[int, PrivacyBudget]:
    """The budget of each step that was ever made public. Erasing a step does not give it back."""
    return {step.number: step.budget for e in ledger if e.action == "export" for step in e.steps if step.budget}
