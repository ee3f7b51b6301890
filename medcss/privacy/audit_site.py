"""The audit of a site's folder."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import digits

from medcss.config import load_config
from medcss.errors import ConfigError, SiteError
from medcss.privacy.bundle import MAX_BUNDLE_BYTES
from medcss.privacy.findings import Audit, Fault, FileFinding, Spending, StepFinding, checks_of
from medcss.privacy.inventory import PART_MEANINGS, patients_behind, take_inventory
from medcss.privacy.policy import Policy
from medcss.privacy.screening import SIGNATURE_BYTES, identifiers_in, identifiers_in_name, image_format
from medcss.records import MAX_TOML_BYTES
from medcss.store import ledger
from medcss.store.index import CHECKPOINT, CONFIG, INDEX, LOCK, POLICY, STEPS, Index, Part, inspect_index
from medcss.store.public_keys import PREFIX
from medcss.store.unlisted import Unlisted, outdated

CHECKS = ("files", "hashes", "tensors", "images", "identifiers", "ledger", "policy")
MEANINGS = {
    INDEX: "Step records (counts, settings, mean scores), hashes and the ledger",
    CONFIG: "Settings",
    POLICY: "Privacy policy",
    LOCK: "Empty lock file",
}
HARMLESS = re.compile(rf'^weights = "[^"]*"|\bvalue = "\d+"|{PREFIX}[a-z2-7]+', re.MULTILINE)
"""The encoder's path, a structure's numeric code and public keys, which can resemble identifiers by chance."""


class SiteAuditor:
    """Collects faults while it lists the files."""

    def __init__(self, site: Path) -> None:
        self.site = site
        self.faults: list[Fault] = []
        self.skipped: set[str] = set()
        self.index = self._read_index()
        self.parts = {step.file(part): (step, part) for step in self.index.steps for part in step.hashes}
        self.unlisted = Unlisted([], []) if self.skipped else Unlisted.of(site, self.index)

    def run(self) -> Audit:
        files = tuple(map(self._list, _entries(self.site)))
        missing = {*self.parts, CONFIG, POLICY} - {file.path for file in files}
        self.faults += [("hashes", f"{name}: missing") for name in sorted(missing)]
        self.faults += _ledger_faults(self.index)
        self._check_names()
        self._check_config()
        policy = self._check_policy()
        return Audit(
            subject="site",
            path=self.site,
            checks=checks_of(CHECKS, self.faults, self.skipped),
            steps=tuple(
                StepFinding.of(s.number, s.record, "imported" if s.imported else "learned here", s.budget, s.public)
                for s in self.index.steps
            ),
            files=files,
            budget=Spending.of(ledger.spent(self.index.ledger)),
            stored_bytes=sum(file.size for file in files),
            ledger=self.index.ledger,
            ledger_head=ledger.head(self.index.ledger),
            policy=policy,
        )

    def _read_index(self) -> Index:
        try:
            index, intact = inspect_index(self.site)
        except SiteError as error:
            self.faults.append(("hashes", str(error)))
            self.skipped = {"ledger", "policy", "identifiers"}
            return Index()
        if not intact:
            self.faults.append(("hashes", f"{INDEX}: does not match its hash"))
        return index

    def _list(self, path: Path) -> FileFinding:
        name = path.relative_to(self.site).as_posix()
        if path.is_symlink() or not path.is_file():
            self.faults.append(("files", f"{name}: a folder, link or device that medcss did not make"))
            return FileFinding(name, "Unknown", 0, None)
        try:
            return self._read(path, name)
        except OSError as error:
            self.faults.append(("files", f"{name}: cannot be read ({error.strerror})"))
            return FileFinding(name, "Unreadable", 0, None)

    def _read(self, path: Path, name: str) -> FileFinding:
        size = path.stat().st_size
        with path.open("rb") as stream:
            if kind := image_format(stream.read(SIGNATURE_BYTES) if name not in (*self.parts, CHECKPOINT) else b""):
                self.faults.append(("images", f"{name}: a {kind} file"))
            stream.seek(0)
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        if name in MEANINGS and not (name == LOCK and size):
            return FileFinding(name, MEANINGS[name], size, digest)
        part: Part | None
        meaning, patients, part, sources = "Unknown", None, None, []
        if name in self.parts:
            step, part = self.parts[name]
            sources = [source.record for source in self.index.sources(step, part)]
            meaning, patients = (
                f"Step {step.number}: {PART_MEANINGS[part.rstrip(digits)]}",
                patients_behind(part, sources),
            )
            if digest != step.hashes[part]:
                self.faults.append(("hashes", f"{name}: does not match its hash"))
        elif name == CHECKPOINT:
            meaning, part = "An unfinished add: trained weights, derived from patients", "checkpoint"
        else:
            self._report_unknown(name)
        if path.suffix != ".safetensors" or size > 2 * MAX_BUNDLE_BYTES:
            return FileFinding(name, meaning, size, digest, patients)
        tensors, faults = take_inventory(name, path.read_bytes(), part, sources)
        self.faults += faults
        return FileFinding(name, meaning, size, digest, patients, tensors)

    def _report_unknown(self, name: str) -> None:
        if name in self.unlisted.leftovers:
            remedy = "The next add, import, export or remove deletes it"
            self.faults.append(("files", f"{name}: left by an unfinished command. {remedy}"))
        elif name in self.unlisted.newer:
            self.faults.append(("files", outdated(self.site, [name])))
        else:
            self.faults.append(("files", f"{name}: unknown file"))
            self._screen(f"the name of {name}", name)

    def _screen(self, where: str, text: str, *, allowed: str | None = None) -> None:
        kinds = (kind for kind in identifiers_in(text) if kind != allowed)
        self.faults += [("identifiers", f"{where}: holds what looks like {kind}") for kind in kinds]

    def _screen_names(self, where: str, names: Iterable[str]) -> None:
        kinds = sorted({kind for name in names for kind in identifiers_in_name(name)})
        self.faults += [("identifiers", f"{where}: a structure's name looks like {kind}") for kind in kinds]

    def _text(self, name: str) -> str:
        file = self.site / name
        readable = file.is_file() and file.stat().st_size <= MAX_TOML_BYTES  # otherwise reading the settings fails
        return HARMLESS.sub("", file.read_text(encoding="utf-8", errors="replace")) if readable else ""

    def _check_names(self) -> None:
        scored = [name for row in self.index.evaluation.dice.values() for name in row] if self.index.evaluation else []
        self._screen_names(f"{INDEX}, in its scores", scored)
        self._screen_names(f"{INDEX}, of removed steps", self.index.unused_names)
        for step in self.index.steps:
            self._screen_names(f"{INDEX}, in step {step.number}", step.record.free_text)

    def _check_config(self) -> None:
        self._screen(CONFIG, self._text(CONFIG))
        try:
            styles = load_config(None, self.site / CONFIG).structures
        except ConfigError as error:
            self.faults.append(("policy", str(error)))
            return
        self._screen_names(CONFIG, [text for name, style in styles.items() for text in (name, *style.aliases)])

    def _check_policy(self) -> Policy | None:
        self._screen(POLICY, self._text(POLICY), allowed="a date")
        try:
            policy = Policy.read(self.site / POLICY)
        except ConfigError as error:
            self.faults.append(("policy", str(error)))
            return None
        self.faults += [("policy", breach) for breach in policy.past_breaches(self.index.ledger)]
        return policy


def _entries(site: Path) -> Iterator[Path]:
    """Everything in the site but the folder of steps itself, without following links."""
    pending = sorted(site.iterdir(), reverse=True)
    while pending:
        path = pending.pop()
        if is_folder := path.is_dir() and not path.is_symlink():
            pending += sorted(path.iterdir(), reverse=True)
        if not (is_folder and path == site / STEPS):
            yield path


def _ledger_faults(index: Index) -> Iterator[Fault]:
    for position in ledger.broken_links(index.ledger):
        yield "ledger", f"entry {position} does not follow from the one before it"
    logged, stored = ledger.present_steps(index.ledger), {step.number: step.record.id for step in index.steps}
    for number in sorted({number for number, _ in logged.items() ^ stored.items()}):
        yield "ledger", f"the ledger and the site disagree about step {number}"
