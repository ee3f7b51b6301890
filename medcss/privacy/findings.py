"""What an audit reports. The terminal, the JSON and the HTML page all show these same fields."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Literal, Self

from medcss.kinds import Learned
from medcss.privacy.policy import Policy
from medcss.store.ledger import LedgerEntry
from medcss.store.privacy_budget import PrivacyBudget
from medcss.store.schema import Leakage, StepRecord

CHECKS = {
    "files": "Every file is one that medcss writes",
    "hashes": "Every file is present and matches its hash",
    "signature": "The bundle is whole, and signed by a trusted key",
    "tensors": "Every tensor has a known name and shape",
    "images": "No image content was found",
    "identifiers": "No patient identifier was found",
    "ledger": "The ledger is unbroken, and agrees with the steps",
    "policy": "The settings are valid, and every export kept to the policy",
}

NOTICE = (
    "Statistics and trained weights are derived from patients: treat them as "
    "personal data. medcss is not a certified medical device."
)

NEVER_TESTED = (
    "Reconstruction of images, or inference of patients' attributes, from statistics or weights.",
    "Leakage of the final weights: it is measured before the held-out patients join the training.",
    "Stronger membership attacks, such as those that train shadow models.",
    "Identifiers that look like ordinary words, such as a surname used as a structure's name.",
    "Copies elsewhere: backups, the scans themselves, and predictions.",
)

HIGH_AUC = 0.8

Origin = Literal["learned here", "imported", "in the bundle"]
Fault = tuple[str, str]
"""The check that failed, as a key of CHECKS, and why."""


@dataclass(frozen=True)
class Check:
    name: str
    claim: str
    passed: bool | None
    """None if an earlier failure kept it from being run."""
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class TensorFinding:
    name: str
    meaning: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    sha256: str
    patients: int | None
    derived_from_patients: bool


@dataclass(frozen=True)
class FileFinding:
    path: str
    meaning: str
    size: int
    sha256: str | None
    patients: int | None = None
    tensors: tuple[TensorFinding, ...] = ()


@dataclass(frozen=True)
class StepFinding:
    number: int
    id: str
    method: str
    origin: Origin
    structures: dict[str, int]
    """The patients behind each. With `noisy`, these counts are noisy too."""
    absent: tuple[str, ...]
    """Those that none of these patients had. Only weights are kept of them."""
    patients: int
    noisy: bool
    budget: PrivacyBudget | None
    leakage: tuple[Leakage, ...]
    scan_bytes: int
    unlabelled: int
    """Further patients, whose scans trained its weights without labels."""
    stores: tuple[Learned, ...]
    """What is kept of its patients here."""

    @classmethod
    def of(cls, number: int, record: StepRecord, origin: Origin, budget: PrivacyBudget | None, noisy: bool) -> Self:
        at_hand = {
            "prototypes": record.patients > 0,
            "moments": record.patients > 0 and not noisy,
            "weights": origin == "learned here" and (record.kind.trains_encoder or bool(record.decoders)),
        }
        stores = tuple(target for target in record.kind.stores if at_hand[target])
        return cls(
            number=number,
            id=record.id,
            method=record.method,
            origin=origin,
            structures={structure.name: structure.patients or structure.absent for structure in record.structures},
            absent=record.absent,
            patients=record.labelled,
            noisy=noisy,
            budget=budget,
            leakage=tuple(found for found in record.leakage if found.target in stores),
            scan_bytes=record.scan_bytes,
            unlabelled=record.unlabelled,
            stores=stores,
        )

    def untested(self) -> Iterator[str]:
        measured = {leakage.target for leakage in self.leakage}
        if missing := [target for target in self.stores if target not in measured]:
            yield f"Membership leakage of step {self.number} from its {', '.join(missing)}."

    def warnings(self) -> Iterator[str]:
        if high := [found for found in self.leakage if found.auc >= HIGH_AUC and found.low > 0.5]:
            sources = ", ".join(f"{found.target} (AUC {found.auc:.2f})" for found in high)
            yield f"Leakage is high in step {self.number}: with a scan, one can tell that it is in the {sources}."


@dataclass(frozen=True)
class Spending:
    """By basic composition, the most that a patient who is in every public step has borne."""

    steps: dict[int, PrivacyBudget]
    epsilon: float
    delta: float

    @classmethod
    def of(cls, steps: dict[int, PrivacyBudget]) -> Self:
        return cls(steps, sum(b.epsilon for b in steps.values()), sum(b.delta for b in steps.values()))


@dataclass(frozen=True, kw_only=True)
class Audit:
    subject: Literal["site", "bundle"]
    path: Path
    time: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    medcss: str = field(default_factory=lambda: version("medcss"))
    passed: bool = field(init=False)
    checks: tuple[Check, ...]
    steps: tuple[StepFinding, ...]
    files: tuple[FileFinding, ...]
    not_tested: tuple[str, ...] = field(init=False)
    high_leakage: tuple[str, ...] = field(init=False)
    budget: Spending
    stored_bytes: int
    scan_bytes: int = field(init=False)
    """What keeping the scans of the same steps would take."""
    sender: str | None = None
    recipient: str | None = None
    ledger: tuple[LedgerEntry, ...] = ()
    ledger_head: str | None = None
    policy: Policy | None = None
    notice: str = NOTICE

    def __post_init__(self) -> None:
        # Fields rather than properties, so that the JSON has them.
        untested = (line for step in self.steps for line in step.untested())
        object.__setattr__(self, "passed", all(check.passed for check in self.checks))
        object.__setattr__(self, "not_tested", (*untested, *NEVER_TESTED))
        object.__setattr__(self, "high_leakage", tuple(line for step in self.steps for line in step.warnings()))
        object.__setattr__(self, "scan_bytes", sum(step.scan_bytes for step in self.steps))


def checks_of(names: Sequence[str], faults: Sequence[Fault], skipped: Collection[str]) -> tuple[Check, ...]:
    def outcome(name: str) -> Check:
        problems = tuple(problem for check, problem in faults if check == name)
        return Check(name, CHECKS[name], None if name in skipped and not problems else not problems, problems)

    return tuple(map(outcome, names))


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
