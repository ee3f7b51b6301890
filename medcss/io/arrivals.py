"""Following a folder that scans arrive in, one file at a time.

DICOM has no mark for a series' last slice. So a group of files counts as complete once none of them has come, gone or
changed for a while, by this process's own clock: a sender's clock and a copied file's date prove nothing.
"""

import re
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pydicom

from medcss.errors import DataError
from medcss.io.case import Case
from medcss.io.case_names import with_distinct_names
from medcss.io.dicom.export import export_cases, is_dicom
from medcss.io.dicom.frames import raw
from medcss.io.formats.files import readable
from medcss.io.guards import reading, without_notices
from medcss.io.layouts.discovery import discover
from medcss.io.walk import walk

SUFFIX = re.compile(r"\.[a-z]{2,4}(\.gz)?$", re.IGNORECASE)
"""Without it, a detached header and its voxels have one name."""


@dataclass
class Group:
    """The files of one series, one study or one case, as last seen."""

    signature: int
    since: float
    """When it was first seen like this."""
    taken: bool = False


@dataclass(frozen=True)
class Arrival:
    files: tuple[Path, ...]
    group: Group

    def cases(self, root: Path) -> tuple[Case, ...]:
        loose = [case for file in readable(self.files) for case in discover(file, {}, all_scans=True)]
        others = set(self.files).difference(*(case.files for case in loose))
        return with_distinct_names(loose + export_cases(root, sorted(others), with_labels=False))


class Inbox:
    """It remembers about 100 bytes of each file, and only while that lies in the folder.

    Args:
        by_study: Whether a study's series wait for each other, as they must if they are used together.
        without: A folder within `root` to pass over.
    """

    def __init__(self, root: Path, settle_seconds: float, *, by_study: bool, without: Path) -> None:
        self.root, self.settle_seconds, self.without = root, settle_seconds, without
        self.tag = "StudyInstanceUID" if by_study else "SeriesInstanceUID"
        self._keys: dict[int, str] = {}
        """Each file's group, by its signature, so that its header is read only once."""
        self._groups: dict[str, Group] = {}

    def look(self, now: float) -> list[Arrival]:
        """The complete groups that are not yet `taken`. The newest come first, so that they wait for no backlog."""
        keys, members = {}, defaultdict(list)
        with without_notices():
            files = [file for file in walk(self.root) if self.without not in file.parents]
        for file in files:
            with suppress(OSError):  # It has just been moved away.
                status = file.stat()
                signature = hash((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
                keys[signature] = self._keys.get(signature) or sys.intern(self._key_of(file))
                members[keys[signature]].append((status.st_mtime_ns, signature, file))
        self._keys, earlier, self._groups = keys, self._groups, {}
        complete = []
        for key, own in sorted(members.items(), key=lambda pair: max(pair[1]), reverse=True):
            signature = sum(signature for _, signature, _ in own)
            unchanged = key in earlier and earlier[key].signature == signature
            group = self._groups[key] = earlier[key] if unchanged else Group(signature, now)
            if not group.taken and now - group.since >= self.settle_seconds:
                complete.append(Arrival(tuple(file for *_, file in own), group))
        return complete

    def _key_of(self, file: Path) -> str:
        with suppress(DataError), reading(file, "DICOM"):
            if file.is_file() and is_dicom(file):
                header = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=[self.tag])
                return raw(header, self.tag) or str(file.parent)
        return SUFFIX.sub("", str(file))
