"""`labels.json`, which names the values of an output folder's label maps. It grows, and never changes meaning."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from medcss.errors import OutputError
from medcss.io.atomic import atomic_path
from medcss.io.formats.files import volume_files
from medcss.io.layouts.legend import legend_beside
from medcss.io.names import ValueTable, fold
from medcss.io.outputs.folder import OutputFolder
from medcss.io.outputs.record import Origin

LABELS = "labels.json"
KIND = "table of labels"


class LabelsJson:
    """`unrelated` are files in the folder that will not depend on it: scans, and masks that are about to go.

    `known` are today's names of structures whose steps drew masks here. If it lacks one, that was renamed since.
    """

    def __init__(self, outputs: OutputFolder, unrelated: Collection[Path] = (), known: Collection[str] = ()) -> None:
        self.outputs, self.path, self.known = outputs, outputs.path / LABELS, known
        self.unrelated = {file.absolute() for file in unrelated}

    def in_use(self) -> ValueTable:
        """The values that masks in the folder depend on."""
        with self.outputs.record.reading():
            if self.path.exists():
                table = self._read()
            else:
                line = self.outputs.record.files.get(LABELS)
                table = {name: (value,) for name, value in line.origin.labels.items()} if line else {}
            return table if table and self._describes_a_mask() else {}

    def clash(self, values: Mapping[str, int]) -> str | None:
        """How the file differs from `values`, if they cannot both be true."""
        return _clash(self._renamed(self._read(), values), values)

    def require(self, values: Mapping[str, int]) -> dict[str, tuple[int, ...]] | None:
        """The table to write for masks with these `values`, or None if the file will do. Raises OutputError."""
        with self.outputs.record.reading():
            table = self._renamed(self.in_use(), values)
            if clash := _clash(table, values):
                raise OutputError(f"{self.path}: in the masks of this folder, {clash}. Choose another folder.")
            known = set(map(fold, table))
            table |= {name: (value,) for name, value in values.items() if fold(name) not in known}
            stated = self._read()
            covered = set(map(fold, table)) <= set(map(fold, stated)) and not _clash(stated, values)
            if stated == table or (covered and not self.outputs.is_own(self.path, KIND)):
                return None
            self.outputs.require_free([self.path], KIND)
            return table

    def write(self, values: Mapping[str, int]) -> None:
        """Call it before writing a mask with these `values`, while the record is `writing`."""
        table = self.require(values)
        if table is None:
            return
        single = {name: own[0] for name, own in table.items() if len(own) == 1}
        content = {name: single.get(name, own) for name, own in table.items()}
        with self.outputs.writing([self.path], Origin(kind=KIND, labels=single)), atomic_path(self.path) as draft:
            draft.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    def _renamed(self, table: ValueTable, values: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        listed, current = set(map(fold, table)), set(map(fold, values))
        new: dict[tuple[int, ...], str] = {
            (value,): name for name, value in values.items() if name in self.known and fold(name) not in listed
        }
        return {name if fold(name) in current else new.get(own, name): own for name, own in table.items()}

    def _read(self) -> ValueTable:
        legend = legend_beside(self.outputs.path, {})
        return legend.table | ({"ignore": legend.ignore} if legend.ignore else {})

    def _describes_a_mask(self) -> bool:
        folder, recorded = self.outputs.path, self.outputs.record.files
        own = (folder / name for name, line in recorded.items() if line.origin.is_mask)
        if any(file.absolute() not in self.unrelated and file.exists() for file in own):
            return True
        others = (file for file in volume_files(folder) if file.absolute() not in self.unrelated)
        return any(self.outputs.origin_of(file) is None for file in others)


def _clash(table: ValueTable, values: Mapping[str, int]) -> str | None:
    folded = {fold(name): own for name, own in table.items()}
    owners = {value: name for name, own in table.items() for value in own}
    for name, value in values.items():
        own = folded.get(fold(name))
        if own is None and value in owners:
            return f"{value} is {owners[value]}, not {name}"
        if own not in (None, (value,)):
            return f"{name} is {'+'.join(map(str, own or ()))}, not {value}"
    return None
