"""A cohort's cases, cached in memory up to a limit and never on disk."""

from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from medcss.preprocessing.case import PreprocessedCase

CACHE_BYTES = 2 << 30

Reload = Callable[[], PreprocessedCase]


@dataclass(frozen=True, eq=False)
class CachedCase:
    case: PreprocessedCase
    reload: Reload


class CaseCache:
    """Cases that do not fit in its `share` of the memory wait in a queue, and are read again when their turn comes."""

    def __init__(self, share: float = 1.0) -> None:
        self.share = share
        self._held: deque[CachedCase] = deque()
        self._waiting: deque[Reload] = deque()
        self._reader = ThreadPoolExecutor(1)
        self._coming: Future[PreprocessedCase] | None = None

    def add(self, case: PreprocessedCase, reload: Reload) -> None:
        self._held.append(CachedCase(case, reload))
        while len(self._held) > 1 and sum(entry.case.nbytes for entry in self._held) > self.share * CACHE_BYTES:
            self._waiting.append(self._held.popleft().reload)

    def at_hand(self) -> list[PreprocessedCase]:
        return [entry.case for entry in self._held]

    def rotate(self) -> None:
        """Let the case that has waited longest take the place of the oldest, and start to read the next."""
        if self._waiting:
            reload = self._waiting.popleft()
            self.add(self._coming.result() if self._coming else reload(), reload)
            self._coming = self._reader.submit(self._waiting[0]) if self._waiting else None


class Mixture:
    """Several caches, each of which supplies about its weight's share of the patches. It may change in training."""

    def __init__(self) -> None:
        self.parts: dict[Hashable, tuple[CaseCache, float]] = {}
        self.sparse = False
        """Whether any case has skipped slices."""

    def at_hand(self) -> list[PreprocessedCase]:
        """The cases, each repeated in proportion to its chance."""
        parts = [(cases, weight / len(cases)) for cache, weight in self.parts.values() if (cases := cache.at_hand())]
        least = min(chance for _, chance in parts)
        return [case for cases, chance in parts for case in cases * round(chance / least)]

    def rotate(self) -> None:
        for cache, _ in self.parts.values():
            cache.rotate()
