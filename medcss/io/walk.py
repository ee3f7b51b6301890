"""Finding the files under a folder, and naming those that are not read."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from medcss.io.guards import notice
from medcss.io.names import listed

MAX_DEPTH = 100
DOCUMENT_SUFFIXES = {
    *(".bval", ".bvec", ".cfg", ".csv", ".ctbl", ".docx", ".htm", ".html", ".ini", ".json", ".label", ".log", ".md"),
    *(".pdf", ".toml", ".tsv", ".txt", ".xlsx", ".yaml", ".yml"),
}
DOCUMENT_NAMES = {"changes", "dicomdir", "licence", "license", "readme", "thumbs.db"}


def walk(root: Path) -> Iterator[Path]:
    """Everything but folders under `root`, in order, without what is hidden. Links are followed, each folder once."""
    if root.is_file():
        yield root
        return
    seen = set()
    waiting = [(root, 0)] if root.is_dir() else []
    while waiting:
        folder, depth = waiting.pop()
        if depth > MAX_DEPTH:
            top = root / folder.relative_to(root).parts[0]
            notice(f"{top}: what is nested more than {MAX_DEPTH} folders deep is left out")
            continue
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
            folders = dict.fromkeys(filter(Path.is_dir, paths))
        except OSError as error:
            notice(f"{folder}: left out, as it cannot be opened ({error.strerror})")
            continue
        yield from (path for path in paths if path not in folders)
        waiting += [(path, depth + 1) for path in reversed(folders)]


def is_document(path: Path) -> bool:
    return path.suffix.lower() in DOCUMENT_SUFFIXES or path.name.lower() in DOCUMENT_NAMES


def mention_unread(root: Path, paths: Iterable[Path]) -> None:
    """Name, in one line, the files that belong to no case, with an example of each kind. Documents do not count."""
    kinds: dict[str, list[Path]] = {}
    for path in paths:
        suffix = path.suffix.lower()
        if not is_document(path):
            kinds.setdefault("" if suffix[1:].isdecimal() else suffix, []).append(path)
    if kinds:
        examples = listed(
            f"{first.relative_to(root) if first != root else first.name}{f' and {len(more)} like it' if more else ''}"
            for first, *more in kinds.values()
        )
        notice(f"{root}: left out, as medcss does not read their kind, or not in that place: {examples}")
