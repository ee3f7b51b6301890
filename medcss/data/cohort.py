"""A cohort's scans, cached in memory up to a limit and never on disk."""

from collections.abc import Callable

from medcss.data.scan import Scan

CACHE_BYTES = 5 << 29


class Cohort:
    def __init__(self, size: int, load: Callable[[int], Scan], *, limit: int = CACHE_BYTES) -> None:
        self._size, self._load, self._limit = size, load, limit
        self._cache: dict[int, Scan] = {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Scan:
        if index not in self._cache:
            self._cache[index] = self._load(index)
            while len(self._cache) > 1 and sum(scan.nbytes for scan in self._cache.values()) > self._limit:
                del self._cache[next(iter(self._cache))]
        return self._cache[index]

    def resident(self) -> list[int]:
        """The scans that are at hand, oldest first."""
        return list(self._cache)
