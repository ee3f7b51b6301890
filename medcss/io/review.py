"""Keeping medcss's own unreviewed results out of the ground truth."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from medcss.errors import DataError
from medcss.io.case import Annotation, Case
from medcss.io.guards import notice, without_notices
from medcss.io.names import listed

REMEDY = "If a person has checked them, and found nothing to change, pass --reviewed"


def without_unreviewed(
    where: Path, cases: Sequence[Case], wanted: Sequence[str], spell: Callable[[str], str]
) -> tuple[Case, ...]:
    """The cases without such labels, and without those that had no others. If `wanted` is empty, all structures are."""

    def structures(annotation: Annotation) -> list[str]:
        return [name for name in map(spell, annotation.names) if name in wanted or not wanted]

    kept, dropped = [], []
    for case in cases:
        unreviewed = [own for own in case.annotations if structures(own) and is_unreviewed(own)]
        others = tuple(own for own in case.annotations if own not in unreviewed)
        dropped += unreviewed
        if others or not unreviewed:
            kept.append(replace(case, annotations=others))
    if not dropped:
        return tuple(cases)
    left = {name for case in kept for own in case.annotations for name in structures(own)}
    lost = [f"'{name}'" for name in dict.fromkeys(n for own in dropped for n in structures(own)) if name not in left]
    files = f"{len(dropped)} file(s) such as {dropped[0].path.name}"
    if not left or (wanted and lost):
        raise DataError(
            f"{where}: the only labels of {listed(lost)} are medcss's own, unreviewed and unchanged ({files}), "
            f"so they are no ground truth. Correct or approve them. {REMEDY}."
        )
    notice(f"{where}: left out medcss's own labels, unreviewed and unchanged: {files}. {REMEDY}")
    return tuple(kept)


def is_unreviewed(annotation: Annotation) -> bool:
    """Whether medcss drew it and nobody has changed it. A file that cannot be read is not."""
    try:
        with without_notices():
            return annotation.is_unreviewed()
    except DataError:
        return False  # loading its case reports the fault
