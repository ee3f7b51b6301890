"""A site's folder. A change happens wholly or not at all.

The next `site.json` is written as a draft, then the new step files, and then the draft is renamed. After a kill, the
draft tells which step files belong to no step.
"""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import tomli_w
from filelock import FileLock, Timeout

from medcss.config import Config, load_config
from medcss.errors import SiteError
from medcss.io.atomic import atomic_path, make_folder, sync_folder
from medcss.io.names import fold
from medcss.io.style import Style, with_appearances
from medcss.kinds import DECODER
from medcss.memory.statistics import Statistics
from medcss.store.index import (
    CONFIG,
    INDEX,
    LOCK,
    POLICY,
    Index,
    IndexedStep,
    Part,
    StoredScores,
    is_weights,
    read_index,
    weights_part,
)
from medcss.store.schema import StepRecord
from medcss.store.tensors import (
    by_decoder,
    decode_statistics,
    decode_tensors,
    encode_statistics,
    encode_tensors,
    reason,
    sha256,
)
from medcss.store.unlisted import Unlisted, outdated

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredStep:
    """A stored step. Its files are read on demand, and checked against their hashes."""

    site: Path
    stored: IndexedStep

    @property
    def number(self) -> int:
        return self.stored.number

    @property
    def record(self) -> StepRecord:
        return self.stored.record

    @property
    def imported(self) -> bool:
        return self.stored.imported

    @property
    def public(self) -> bool:
        return self.stored.public

    @property
    def has_statistics(self) -> bool:
        """A step that learned only from unlabelled scans, or only what is absent, has none."""
        return "statistics" in self.stored.hashes

    def statistics(self) -> Statistics:
        part = "noisy" if self.public else "statistics"
        return decode_statistics(self.read(part)) if part in self.stored.hashes else Statistics()

    def weights(self, decoder: int = 0) -> dict[str, np.ndarray]:
        part = weights_part(decoder)
        return decode_tensors(self.read(part))[0] if part in self.stored.hashes else {}

    def is_whole(self, part: Part) -> bool:
        try:
            return bool(self.read(part))
        except SiteError:
            return False

    def read(self, part: Part) -> bytes:
        file = self.site / self.stored.file(part)
        if file.is_file() and sha256(data := file.read_bytes()) == self.stored.hashes[part]:
            return data
        fault = "damaged, since it does not match its hash" if file.exists() else "missing"
        source = "a backup" if is_weights(part) else "a backup or by importing a bundle that holds it"
        raise SiteError(f"{file}: {fault}. Restore it from {source}, or remove step {self.number}.")


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / LOCK, timeout=0)
        self.refresh()

    def refresh(self) -> None:
        """See the site as it is now: another process, or the user's editor, may have changed it."""
        self.index = read_index(self.path)
        self.config = load_config(None, self.path / CONFIG)

    @classmethod
    def create(cls, path: Path, config: Config, policy: bytes) -> Self:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise SiteError(f"{path}: exists and is not an empty folder. Name a new or empty one.")
        make_folder(path)
        try:
            path.chmod(0o700)
        except OSError as error:
            raise SiteError(
                f"{path}: cannot be made private ({error.strerror}). Name a new folder inside it."
            ) from None
        settings = tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))
        files = {CONFIG: settings.encode(), POLICY: policy, INDEX: Index().as_text().encode()}
        with ExitStack() as undo:  # half a site would be in the way of a second try
            for name, data in files.items():
                undo.callback((path / name).unlink, missing_ok=True)
                _write(path / name, data)
            undo.pop_all()
        return cls(path)

    @classmethod
    def open(cls, path: Path) -> Self:
        store = cls(path)
        newer = Unlisted.of(path, store.index).newer
        if newer and read_index(path) == store.index:  # If it differs, another process has just added them.
            log.warning("%s", outdated(path, newer))
        return store

    @property
    def steps(self) -> tuple[StoredStep, ...]:
        return tuple(StoredStep(self.path, stored) for stored in self.index.steps)

    @property
    def usable_steps(self) -> tuple[StoredStep, ...]:
        """Those that can segment, which a noisy public step cannot."""
        return tuple(step for step in self.steps if not step.public)

    @property
    def values(self) -> dict[str, int]:
        """The output value of each structure that the site can segment, under its earliest spelling."""
        value_of = {name: value for value, name in enumerate(self.index.names, 1)}
        names = [name for step in reversed(self.usable_steps) for name in step.record.names]
        spelling = {value_of[fold(name)]: name for name in names}
        return {spelling[value]: value for value in sorted(spelling)}

    @property
    def erasable(self) -> set[str]:
        """The structures that the site can learn to be absent from a scan. It takes a decoder that trains on."""
        decoders = [decoder for step in self.steps for decoder in step.record.decoders]
        return {name for decoder in decoders for name in decoder.taught} if self.config.kind == DECODER else set()

    @property
    def styles(self) -> dict[str, Style]:
        """The config's, with the colours and ROI types that the structures were drawn with."""
        structures = [structure for step in self.usable_steps for structure in step.record.structures]
        return with_appearances(self.config.structures, {s.name: s.appearance for s in structures if s.appearance})

    @property
    def channel_sets(self) -> list[tuple[str, ...]]:
        """For each step, the names of the channels that it reads or, if they have none, its modality alone."""
        views = (step.record.plan.view for step in self.usable_steps)
        return list(dict.fromkeys(view.channel_names or (view.modality,) for view in views))

    @property
    def evaluation(self) -> StoredScores | None:
        return self.index.evaluation

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer, and see the site as it is now. It nests."""
        try:
            tempfile.TemporaryFile(dir=self.path).close()
            self._lock.acquire()
        except Timeout:
            raise SiteError(f"{self.path}: another medcss is changing this site. Wait until it ends.") from None
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            if newer := self._settle():
                raise SiteError(f"{outdated(self.path, newer)}. Until then, the site is not changed.")
            yield
        finally:
            self._lock.release()

    def add_step(
        self, record: StepRecord, statistics: Statistics, weights: Mapping[str, np.ndarray] | None
    ) -> StoredStep:
        """`weights` are all of the step's, named as `tensors.numbered` names them."""
        parts = {weights_part(number): encode_tensors(own) for number, own in by_decoder(weights or {}).items()}
        if record.patients:
            parts = {"statistics": encode_statistics(statistics)} | parts
            try:
                decode_statistics(parts["statistics"])
            except ValueError as error:
                raise SiteError(f"{self.path}: the step was not stored, since {error}. Add it again.") from None
        with self.writing():
            index = self.index.with_step(record, parts)
            step = index.steps[-1]
            files = {step.file(part): data for part, data in parts.items()}
            self.commit(index.logged("add", [index.mention(step)]), files)
        return self.steps[-1]

    def record_evaluation(self, dice: dict[int, dict[str, float]], patients: int) -> None:
        with self.writing():
            erased = dice.keys() - {step.number for step in self.steps}  # by another process, while this one scored
            rows = {number: row for number, row in dice.items() if all(number < gone for gone in erased)}
            self.commit(self.index.with_scores(rows, patients))

    def commit(self, index: Index, files: Mapping[str, bytes] | None = None) -> None:
        """Make `index` the site's state, with the step files that are new in it. Call it while `writing`."""
        draft = self.path / self.index.draft
        try:
            text = index.without_unused_names(self.config.structures).as_text()
        except ValueError as error:
            raise SiteError(f"{self.path}: left as it was, since it cannot hold this ({reason(error)}).") from None
        try:
            _write(draft, text.encode())
            for name, data in (files or {}).items():
                _write(self.path / name, data)
            draft.replace(self.path / INDEX)
            sync_folder(self.path)
        except OSError as error:
            raise self._unwritable(error) from None
        finally:
            self._settle()

    def _settle(self) -> list[str]:
        """Take the state from the disk, and delete the leftovers. Returns the step files that are newer than it."""
        self.index = read_index(self.path)
        leftovers, newer = Unlisted.of(self.path, self.index)
        for file in (self.path / name for name in leftovers):
            file.unlink()
            sync_folder(file.parent)
        return newer

    def _unwritable(self, error: OSError) -> SiteError:
        return SiteError(f"{self.path}: cannot be written ({error.strerror}). Check its permissions and free space.")


def _write(file: Path, data: bytes) -> None:
    with atomic_path(file) as draft:
        draft.write_bytes(data)
