"""What one step may spend, and how it tells of its progress."""

import time
from dataclasses import dataclass, field

from medcss.errors import ConfigError, TrainingError

CLOSING_SECONDS = 2.5
"""Kept back for writing the step, and for starting and ending the program."""


@dataclass(frozen=True)
class TrainingBudget:
    """Minutes for everything, counted from now, or iterations of training. With neither, medcss picks iterations."""

    minutes: float | None = None
    iterations: int | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.minutes is not None and self.iterations is not None:
            raise ConfigError("--minutes and --iterations are two budgets for one thing. Give one of them.")
        for option, value in (("--minutes", self.minutes), ("--iterations", self.iterations)):
            if value is not None and not 0 < value < 1e9:
                raise ConfigError(f"{option}: {value} is no budget. Give a number above 0.")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        """Seconds."""
        return float("inf") if self.minutes is None else 60 * self.minutes - CLOSING_SECONDS - self.elapsed

    def require(self, seconds: float = 0) -> None:
        if self.left < seconds:
            raise TrainingError(
                f"--minutes {self.minutes:g} is too short to read these scans and learn from them, so nothing was"
                " stored. Allow more time, or leave the option out."
            )


def require_seed(seed: int) -> None:
    if not 0 <= seed < 1 << 32:
        raise ConfigError(f"--seed: {seed} is out of range. Give a number from 0 to 4294967295.")
