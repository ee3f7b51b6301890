"""Hiding what parsers warn of while medcss runs them, and at no other time.

pydicom and highdicom warn of every harmless departure from the standard, and quote the value: a patient's name, say.
`warnings.catch_warnings` would change what every thread sees, so the filters here ask which thread is warning.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_hiding: ContextVar[bool] = ContextVar("hiding", default=False)


class MatchesWhileHiding(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _hiding.get()


class HiddenWarning(Warning, metaclass=MatchesWhileHiding):
    """To a filter, the base of every warning within `hiding_warnings`, and of none outside it."""


def _is_shown(record: logging.LogRecord) -> bool:
    return not _hiding.get()


@contextmanager
def hiding_warnings() -> Iterator[None]:
    """Within the block, show none of this thread's warnings, nor pydicom's log of them."""
    if not warnings.filters or warnings.filters[0][2] is not HiddenWarning:
        warnings.simplefilter("ignore", HiddenWarning)
    logging.getLogger("pydicom").addFilter(_is_shown)
    token = _hiding.set(True)
    try:
        yield
    finally:
        _hiding.reset(token)
