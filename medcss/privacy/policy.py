"""What a site lets leave and enter. The same rules stop an export and judge it in the audit."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat

from medcss.privacy.keys import short
from medcss.records import Record, read_toml
from medcss.store.ledger import LedgerEntry, Mention, spent
from medcss.store.privacy_budget import MAX_EPSILON, PrivacyBudget
from medcss.store.public_keys import PublicKey

TEMPLATE = Path(__file__).with_name("policy.toml")


class Processing(Record):
    """The record of processing activities that GDPR Art. 30(1) asks of a controller, and its legal basis."""

    controller: str = Field(default="", title="Controller and contact details")
    protection_officer: str = Field(default="", title="Data-protection officer")
    purposes: str = Field(default="", title="Purposes of the processing")
    legal_basis: str = Field(default="", title="Legal basis")
    data_subjects: str = Field(default="", title="Categories of data subjects")
    data_categories: str = Field(default="", title="Categories of personal data")
    recipient_categories: str = Field(default="", title="Categories of recipients")
    third_countries: str = Field(default="", title="Transfers to third countries")
    retention: str = Field(default="", title="Time limits for erasure")
    security_measures: str = Field(default="", title="Technical and organisational measures")


class Policy(Record):
    min_patients: int = Field(default=11, ge=1)
    max_epsilon: float = Field(default=8.0, ge=0, le=MAX_EPSILON)
    max_total_epsilon: NonNegativeFloat | None = None
    recipients: tuple[PublicKey | Literal["public"], ...] | None = None
    senders: tuple[PublicKey, ...] | None = None
    since: date | None = None
    processing: Processing = Processing()

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls.from_settings(read_toml(file), file)

    def step_breaches(self, step: Mention) -> Iterator[str]:
        if step.cohort < self.min_patients:
            yield (
                f"step {step.number} has statistics of only {step.cohort} patients, "
                f"and min_patients is {self.min_patients}"
            )
        if step.budget and step.budget.epsilon > self.max_epsilon:
            yield f"step {step.number} has epsilon {step.budget.epsilon:g}, and max_epsilon is {self.max_epsilon:g}"

    def recipient_breaches(self, sender: str, recipient: str | None) -> Iterator[str]:
        if self.recipients is not None and (recipient or "public") not in (*self.recipients, sender):
            yield f"'{short(recipient) if recipient else 'public'}' is not among the recipients"

    def total_breaches(self, budgets: Iterable[PrivacyBudget]) -> Iterator[str]:
        total = sum(budget.epsilon for budget in budgets)
        if self.max_total_epsilon is not None and total > self.max_total_epsilon:
            yield f"epsilon adds up to {total:g} over the steps, and max_total_epsilon is {self.max_total_epsilon:g}"

    def past_breaches(self, ledger: Sequence[LedgerEntry]) -> Iterator[str]:
        """Exports that these rules would have stopped."""
        judged = [entry for entry in ledger if entry.time.date() >= (self.since or date.min)]
        for entry in judged:
            if entry.action == "export" and entry.transfer:
                reasons = [reason for step in entry.steps for reason in self.step_breaches(step)]
                reasons += self.recipient_breaches(entry.transfer.sender, entry.transfer.recipient)
                yield from (f"the export of {entry.time:%Y-%m-%d %H:%M} UTC: {reason}" for reason in reasons)
        if spent(judged):
            yield from self.total_breaches(spent(ledger).values())
