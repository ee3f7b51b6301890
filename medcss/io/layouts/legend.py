"""What the values in label maps mean, from whichever table a data set brings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path

from medcss.errors import DataError
from medcss.io.case import Annotation, Unreadable
from medcss.io.formats.files import entries
from medcss.io.formats.label_files import MAX_VALUE, LabelMap, slicer_segments, with_values
from medcss.io.formats.segments import drawn_values, has_default_names, with_table_names
from medcss.io.guards import reading
from medcss.io.layouts.monai_label import INDEX, names_in_store
from medcss.io.layouts.schema import read_datalist
from medcss.io.names import ValueTable, fold, listed

IGNORE = "ignore"
LABELS_JSON = "labels.json"
MAX_TABLE_BYTES, MAX_LINE_LENGTH = 1 << 20, 500
MAX_TABLES_TRIED = 20
TABLE_SUFFIXES = (".txt", ".label", ".ctbl", ".tsv")
TABLE_LINES = (
    re.compile(r'(?P<value>\d+)(\s+\d+){3}\s+[\d.]+(\s+[01]){2}\s+"(?P<name>.+)"'),  # ITK-SNAP's label descriptions
    re.compile(r"(?P<value>\d+)\s+(?P<name>\S*[^\d\s.]\S*)(\s+\d+){4}"),  # Slicer's and FreeSurfer's colour tables
)
BIDS_HEADER, BIDS_LINE = "index\tname", re.compile(r"(?P<value>\d+)\t(?P<name>[^\t]+)(\t.*)?")


def _is_keyed_by_value(labels: Mapping[str, Sequence[int | str]]) -> bool:
    """Decathlon maps a value to a name, and nnU-Net a name to one value or several. A name may be a number too."""
    items = [item for entry in labels.values() for item in entry]
    if not all(str(item).isdecimal() for item in items):
        return True
    return all(map(str.isdecimal, labels)) and all(isinstance(item, str) for item in items)


class Legend:
    """What the values in a data set's label maps mean: its own table, overlaid with the user's."""

    def __init__(self, path: Path, labels: Mapping[str, Sequence[int | str]], given: ValueTable) -> None:
        self.path, self.given = path, given
        table: dict[str, tuple[int, ...]] = {}
        by_value = _is_keyed_by_value(labels)
        for key, written in labels.items():
            entry = list(map(str, written))
            name, values = (entry[0], [key]) if by_value and key.isdecimal() and len(entry) == 1 else (key, entry)
            if not (name and values and all(re.fullmatch(r"\d{1,5}", v) and int(v) <= MAX_VALUE for v in values)):
                raise DataError(
                    f"{path}: the label '{key}' needs a name, and values from 0 to {MAX_VALUE}. Correct it."
                )
            table[name] = (*table.get(name, ()), *map(int, values))
        self.declared = frozenset(v for values in (*table.values(), *given.values()) for v in values) if table else None
        self.ignore = table.pop(IGNORE, ())
        self.table = {name: values for name, values in sorted(table.items(), key=itemgetter(1)) if 0 not in values}

    @property
    def names(self) -> list[str]:
        return [*self.table, *self.given]

    def annotation(self, path: Path, annotated: list[str] | None = None) -> Annotation:
        try:
            segments = slicer_segments(path)
            if not segments:
                return LabelMap(path, self._values(annotated), self.ignore, self.declared)
            if self.given or annotated is not None or (self.table and has_default_names(segments)):
                return LabelMap(path, drawn_values(segments, self._values(annotated)), self.ignore, self.declared)
            if not self.ignore:
                return with_table_names(segments, self.table)
            return replace(with_table_names(segments, self.table | {IGNORE: self.ignore}), ignore=IGNORE)
        except DataError as error:
            return Unreadable(path, str(error))

    def _values(self, annotated: list[str] | None) -> ValueTable:
        values = with_values(self.table, self.given)
        if annotated is None:
            return values
        folded = set(map(fold, annotated))
        if unknown := [name for name in annotated if fold(name) not in map(fold, values)]:
            raise DataError(f"{self.path}: 'annotated' names {listed(unknown)}. Use only these: {listed(values)}.")
        covered = {value for name, own in self.table.items() if fold(name) in folded for value in own}
        return {
            name: own
            for name, own in values.items()
            if fold(name) in folded or (name in self.given and covered.issuperset(own))
        }


def legend_beside(folder: Path, given: ValueTable) -> Legend:
    """The names in a folder's `labels.json`, as `predict` and `convert` write it, and the user's."""
    path = folder / LABELS_JSON
    return Legend(path, read_datalist(path, wrap="labels").labels if path.is_file() else {}, given)


class Legends:
    """Finds the table for the label maps in a folder: the nearest, from there up to the root of their data set."""

    def __init__(self, root: Path, given: ValueTable) -> None:
        self.root, self.given = root, given
        self._found: dict[Path, Legend] = {}

    @cached_property
    def _in_store(self) -> dict[Path, list[str]]:
        return names_in_store(self.root)

    def of_file(self, path: Path) -> Legend:
        """Raises DataError if MONAI Label's index names the file's values, and the user's contradict those."""
        if not (names := self._in_store.get(path)):
            return self.of(path.parent)
        given = {fold(name): values for name, values in self.given.items()}
        for value, name in enumerate(names, start=1):
            if value not in given.get(fold(name), (value,)):
                raise DataError(f"{path}: {INDEX} says that '{name}' is {value} there. Give --structures no values.")
        return Legend(self.root / INDEX, {str(value): [name] for value, name in enumerate(names, start=1)}, self.given)

    def of(self, folder: Path) -> Legend:
        if folder not in self._found:
            try:
                legend = self._in(folder)
            except DataError:
                if not self.given:
                    raise
                legend = None  # The user's values need no table.
            if legend is None:
                legend = Legend(folder, {}, self.given) if folder == self.root else self.of(folder.parent)
            self._found[folder] = legend
        return self._found[folder]

    def _in(self, folder: Path) -> Legend | None:
        if (folder / LABELS_JSON).is_file():
            return legend_beside(folder, self.given)
        texts = [path for path in entries(folder) if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()]
        texts.sort(key=lambda path: not re.search("label|seg|lut|colo", path.name, re.I))
        tables = {path: table for path in texts[:MAX_TABLES_TRIED] if (table := _read_table(path))}
        if not tables:
            return None
        (path, table), *others = tables.items()
        if any(other != table for _, other in others):
            raise DataError(f"{listed(tables)}: name the label values differently. Keep one, or give --structures a=1.")
        return Legend(path, table, self.given)


def _read_table(path: Path) -> dict[str, list[str]] | None:
    """Each value's name, if every line of the file is one of a table of labels."""
    with reading(path, "text"):
        if path.stat().st_size > MAX_TABLE_BYTES:
            return None
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    patterns, lines = ((BIDS_LINE,), lines[1:]) if text.startswith(BIDS_HEADER) else (TABLE_LINES, lines)
    for pattern in patterns:
        rows = [row for line in lines if len(line) < MAX_LINE_LENGTH and (row := pattern.fullmatch(line))]
        if rows and len(rows) == len(lines):
            if any("\N{REPLACEMENT CHARACTER}" in row["name"] for row in rows):
                raise DataError(f"{path}: its names are not UTF-8 text. Save it as UTF-8.")
            return {row["value"]: [row["name"].strip()] for row in rows}
    return None
