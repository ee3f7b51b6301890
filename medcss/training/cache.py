"""A cohort's scans, cached in memory up to a limit and never on disk."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from medcss.preprocessing.case import PreprocessedCase

CACHE_BYTES = 2 << 30


@dataclass(frozen=True, eq=False)
class CachedCase:
    scan: PreprocessedCase
    reload: Callable[[], PreprocessedCase]


class CaseCache:
    """Scans that do not fit wait in a queue, and are read again when their turn comes."""

    def __init__(self) -> None:
        self._held: deque[CachedCase] = deque()
        self._waiting: deque[Callable[[], PreprocessedCase]] = deque()
        self._reader = ThreadPoolExecutor(1)
        self._coming: Future[PreprocessedCase] | None = None
        self.sparse = False
        """Whether any scan has skipped slices."""

    def add(self, scan: PreprocessedCase, reload: Callable[[], PreprocessedCase]) -> None:
        self.sparse |= bool(scan.skipped)
        self._held.append(CachedCase(scan, reload))
        while len(self._held) > 1 and sum(entry.scan.nbytes for entry in self._held) > CACHE_BYTES:
            self._waiting.append(self._held.popleft().reload)

    def at_hand(self) -> list[PreprocessedCase]:
        return [entry.scan for entry in self._held]

    def rotate(self) -> None:
        """Let the scan that has waited longest take the place of the oldest, and start to read the next."""
        if self._waiting:
            reload = self._waiting.popleft()
            self.add(self._coming.result() if self._coming else reload(), reload)
            self._coming = self._reader.submit(self._waiting[0]) if self._waiting else None
