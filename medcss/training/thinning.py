"""Under --minutes: how densely each scan is sampled for the moments, so that they leave time for the rest."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

FEWEST_SCANS = 12
"""A structure always gets as many samples as so many scans would give in full."""
LEAST_DENSITY = 0.1
"""Below it, reading a scan takes longer than its samples do."""


class Thinning:
    """Shares so many seconds among so many scans. With time to spare, each has a density of 1."""

    def __init__(self, seconds: float, scans: int, rarest: int) -> None:
        """`rarest` is the least number of scans in which any structure is annotated."""
        self.seconds, self.scans_left = seconds, scans
        self.least = max(FEWEST_SCANS / max(rarest, FEWEST_SCANS), LEAST_DENSITY)
        self.spent, self.sampled = 0.0, 0.0

    @contextmanager
    def scan(self) -> Iterator[float]:
        """The next scan's density. What is done meanwhile is timed, and sets that of the others."""
        density = 1.0
        if self.spent:
            rest_in_full = self.scans_left * self.spent / self.sampled
            density = min(max((self.seconds - self.spent) / rest_in_full, self.least), 1.0)
        started = time.monotonic()
        yield density
        self.spent += time.monotonic() - started
        self.sampled += density
        self.scans_left -= 1
