"""Telling cases apart: where a case's scan lies, and names that lead back to it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medcss.io.case import Case
from medcss.io.names import file_names


def with_distinct_names(cases: Sequence[Case]) -> tuple[Case, ...]:
    """Namesakes take their folders' names, as `a_image` and `b_image`. Those in one folder are numbered."""
    namesakes = defaultdict(list)
    for number, case in enumerate(cases):
        namesakes[case.name.casefold()].append(number)
    names = [case.name for case in cases]
    for numbers in (numbers for numbers in namesakes.values() if len(numbers) > 1):
        prefixes = folder_prefixes([source_of(cases[number])[0] for number in numbers])
        for number, prefix in zip(numbers, prefixes, strict=True):
            names[number] = prefix + names[number]
    return tuple(replace(case, name=name, stem=case.name) for case, name in zip(cases, file_names(names), strict=True))


def folder_prefixes(paths: Sequence[Path]) -> list[str]:
    """For each path, the nearest folder names that tell it from the others, each followed by `_`."""
    lineages = [path.parent.parts[:0:-1] for path in paths]
    prefixes = [""] * len(paths)
    for depth in range(max(map(len, lineages))):
        level = [lineage[depth] + "_" if depth < len(lineage) else "" for lineage in lineages]
        longer = [name + prefix for name, prefix in zip(level, prefixes, strict=True)]
        if len(set(longer)) > len(set(prefixes)):
            prefixes = longer
    return prefixes


def source_of(case: Case) -> tuple[Path, str]:
    """A scan's file or DICOM folder, and which scan it is there. Both stay the same when late slices come."""
    first, *others = case.scan.files
    folder = Path(os.path.realpath(first.parent))
    if series := getattr(case.scan, "series", None):
        return folder, f"{series.uid} {case.stem}"
    return folder / first.name, " ".join(os.path.relpath(file, first.parent) for file in others)
