"""How a long call reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with what is going on, and the share of that which is done."""


def silent(activity: str, done: float) -> None:
    """Report no progress."""
