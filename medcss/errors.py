"""The one family of errors. Every message says where, what, and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATION_FAILURES = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
"""torch raises a RuntimeError, which only its text tells from others: on Linux, on Windows, on a GPU, and from C++."""


class MedcssError(Exception):
    """A problem that the user can put right. The command line prints it without a traceback.

    Every error that medcss raises on purpose is one of its subclasses, which are in `medcss.errors`.

    Example:
        >>> from medcss import Site
        >>> try:
        ...     Site.open("nowhere")
        ... except MedcssError as error:
        ...     print(type(error).__name__)
        SiteError
    """


class DataError(MedcssError):
    """A scan, a label or a data set cannot be used as it is."""


class LabelMixUpError(DataError):
    """A label seems to show another structure than the one that it names. The user may know better."""


class OutputError(DataError):
    """A result cannot go where it was asked to, without harm to what is there."""


class ConfigError(MedcssError):
    """A config file, a policy file or an option is wrong."""


class SiteError(MedcssError):
    """A site is missing, damaged or busy, or cannot do what was asked of it."""


class BundleError(MedcssError):
    """A bundle or a key is refused."""


class PolicyError(MedcssError):
    """The site's privacy policy forbids the action."""


class TrainingError(MedcssError):
    """Training could not finish, so no step was stored."""


@contextmanager
def out_of_memory_as(replacement: MedcssError) -> Iterator[None]:
    """Raise `replacement` if Python, numpy or torch runs out of memory within the block."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or any(text in str(error) for text in ALLOCATION_FAILURES):
            raise replacement from None
        raise
