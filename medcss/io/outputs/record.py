"""The record in an output folder: what medcss wrote there, from which input, and by which steps.

It is a hidden file of JSON lines. A change appends one line, and the last line about a file or a case counts. So a
change costs the same in a folder of any size, and a run follows another by reading only what was appended.
"""

import json
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from medcss.errors import OutputError
from medcss.io.atomic import atomic_path, make_folder

NAME = ".medcss-outputs"
FORMAT = 1
SPARE_LINES = 100


class Line(BaseModel):
    """Unknown keys pass, so that a later release can add some."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Origin(Line):
    """Where a file came from."""

    kind: str
    """Such as "prediction" or "bundle". A file is only ever replaced by one of its own kind."""
    source: str = ""
    """The path of the input."""
    part: str = ""
    """Which of several scans at that path."""
    scan_sha256: str = ""
    steps: tuple[str, ...] = ()
    """Their ids."""
    settings: str = ""
    """A hash of all else that decides the content."""
    is_mask: bool = False
    labels: dict[str, int] = {}
    """What a `labels.json` said."""

    def gives_same_result(self, other: "Origin") -> bool:
        return (self.scan_sha256, self.steps, self.settings) == (other.scan_sha256, other.steps, other.settings)


class FileLine(Line):
    """It is on the disk before the file is, so after a kill the file has one of these two hashes."""

    file: str
    """Relative to the folder."""
    sha256: str
    replaces: str | None = None
    origin: Origin


class CaseLine(Line):
    case: str
    origin: Origin
    files: tuple[str, ...] = ()
    rows: tuple[dict[str, Any], ...] = ()
    """Its part of `volumes.csv`."""
    report: dict[str, Any] | None = None
    """What was reported of it. None while it has no whole result."""
    confidence: float = 0
    """It orders the cases in `volumes.csv`."""


class OutputRecord:
    """Its attributes are true of the disk only within `reading` or `writing`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        mode = folder.stat().st_mode if folder.is_dir() else 0
        # In a sticky folder, users cannot replace each other's files. In other shared ones, they share the record.
        user = f"-{os.getuid()}" if mode & stat.S_ISVTX else ""
        writers = 0 if user else mode & (stat.S_IWGRP | stat.S_IWOTH)
        self._sharing = writers | writers << 1
        self.path = folder / f"{NAME}{user}.jsonl"
        self._restart(b"")

    @cached_property
    def _lock(self) -> FileLock:
        return FileLock(self.path.with_suffix(".lock"), mode=0o600 | self._sharing)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wait to be the only run that changes the folder. It nests."""
        make_folder(self.folder)
        with self._lock:
            self._catch_up()
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Like `writing`, but it leaves no trace in a folder that has no record."""
        if self.path.exists():
            with self.writing():
                yield
        else:
            self._restart(b"")
            yield

    def append(self, line: FileLine | CaseLine) -> None:
        if not self._header or self._count > 2 * (len(self.files) + len(self.cases)) + SPARE_LINES:
            self.rewrite([*self.files.values(), *self.cases.values()])
        with self.path.open("ab") as file:
            torn = file.tell() > self._offset  # A kill or a full disk left half a line.
            file.write(b"\n" * torn + _encode(line))
            file.flush()
            os.fsync(file.fileno())
        self._catch_up()

    def rewrite(self, lines: Iterable[FileLine | CaseLine]) -> None:
        """Start the file anew, with only these lines. A new id tells other runs to read it from the start."""
        header = json.dumps({"format": FORMAT, "id": secrets.token_hex(8)}).encode() + b"\n"
        with atomic_path(self.path) as draft:
            draft.write_bytes(b"".join([header, *map(_encode, lines)]))
            with suppress(OSError):  # Some file systems have no permissions.
                draft.chmod(draft.stat().st_mode | self._sharing)
        self._catch_up()

    def _restart(self, header: bytes) -> None:
        self._header, self._offset, self._count = header, len(header), 0
        self.files: dict[str, FileLine] = {}
        self.cases: dict[str, CaseLine] = {}
        """By name, in lower case."""
        self.names: dict[tuple[str, str], str] = {}
        """Each case's name, by its origin's `source` and `part`."""

    def _catch_up(self) -> None:
        if not self.path.exists():
            self._restart(b"")
            return
        with self.path.open("rb") as file:
            header = file.readline()
            if header != self._header:
                self._check_format(header)
                self._restart(header)
            file.seek(self._offset)
            for text in file:
                if text.endswith(b"\n"):
                    self._offset += len(text)
                    self._count += 1
                    self._apply(text)

    def _check_format(self, header: bytes) -> None:
        with suppress(ValueError, TypeError, KeyError):
            if json.loads(header)["format"] == FORMAT and header.endswith(b"\n"):
                return
        raise OutputError(
            f"{self.path}: damaged, or written by a newer medcss. Upgrade medcss, or delete it: the files beside it"
            " then count as yours."
        )

    def _apply(self, text: bytes) -> None:
        """A damaged line is passed over. The file that it spoke of then counts as the user's, which loses nothing."""
        with suppress(ValueError, TypeError, ValidationError):
            content = json.loads(text)
            if "case" in content:
                self._apply_case(CaseLine.model_validate(content))
            else:
                line = FileLine.model_validate(content)
                self.files[line.file] = line

    def _apply_case(self, line: CaseLine) -> None:
        if not all(map(_stays_inside, (line.case, *line.files))):
            raise ValueError("it names a file outside the folder")
        if earlier := self.cases.get(line.case.casefold()):
            self.names.pop((earlier.origin.source, earlier.origin.part), None)
        self.cases[line.case.casefold()] = line
        self.names[line.origin.source, line.origin.part] = line.case


def _stays_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _encode(line: Line) -> bytes:
    return json.dumps(line.model_dump(exclude_defaults=True)).encode() + b"\n"
