"""The files in a site that its index does not list: what a killed command left, or a sign of an outdated index."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from medcss.errors import SiteError
from medcss.io.names import listed
from medcss.store.index import INDEX, STEPS, Index, IndexedStep, is_weights, parse_index

STEP_FILE = re.compile(rf"{STEPS}/(\d+)(?:\.(\d+))?-(statistics|noisy|weights\d*)\.safetensors")

DRAFT = re.compile(rf"({STEPS}/)?\.[0-9a-f]{{16}}\.(part|next)")


class Unlisted(NamedTuple):
    """The files of a site that medcss wrote, and that its index does not list."""

    leftovers: list[str]
    """Of erased steps and unfinished writes, in the order in which to delete them. No other file is ever deleted."""
    newer: list[str]
    """Step files that a later index listed. They show that this one was put back from a backup."""

    @classmethod
    def of(cls, site: Path, index: Index) -> Self:
        files = (*site.glob("*"), *site.glob(f"{STEPS}/*"))
        names = sorted({file.relative_to(site).as_posix() for file in files} - index.files.keys())
        unfinished: Collection[str] = ()
        with suppress(FileNotFoundError, SiteError):
            unfinished = parse_index(site / index.draft)[0].files
        present = {step.number: step for step in index.steps}
        leftovers, newer = [], []
        for match in filter(None, map(STEP_FILE.fullmatch, names)):
            name, number = match[0], int(match[1])
            if name in unfinished or (number < index.next_step and _is_erased(present.get(number), match)):
                leftovers.append(name)
            else:
                newer.append(name)
        return cls([*leftovers, *filter(DRAFT.fullmatch, names)], newer)


def _is_erased(step: IndexedStep | None, unlisted: re.Match[str]) -> bool:
    """A step never gains weights, and never goes back to an earlier revision."""
    return step is None or is_weights(unlisted[3]) or int(unlisted[2] or 0) < step.revision


def outdated(site: Path, newer: Sequence[str]) -> str:
    """What to tell the user about `Unlisted.newer`."""
    return (
        f"{site / INDEX}: older than the files beside it, since it does not list {listed(newer)}. Put back the"
        f" {INDEX} that does. If there is none, those files cannot be used: move them out of the site"
    )
