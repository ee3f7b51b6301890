"""Which scan each file of labels was drawn on, by their names and folders. A label that may fit two fits neither."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from medcss.io.case import Annotation
from medcss.io.formats.label_files import LabelMap, MaskFile
from medcss.io.layouts.grouping import FoundScan
from medcss.io.layouts.legend import Legend, Legends
from medcss.io.layouts.naming import Key, NamedFile, key_of, own_words
from medcss.io.names import fold


@dataclass(frozen=True)
class Pair:
    label: NamedFile
    scan: FoundScan
    structure: str = ""
    """What the label's name says beyond its scan's, as `liver` in `case7_liver_mask`."""


class ScanIndex:
    def __init__(self, scans: Sequence[FoundScan]) -> None:
        self._by_name: dict[tuple[Key, str], list[FoundScan]] = defaultdict(list)
        self._by_key: dict[tuple[Key, Key], list[FoundScan]] = defaultdict(list)
        self._below: dict[Key, list[FoundScan]] = defaultdict(list)
        self.addresses = {scan.address for scan in scans}
        for scan in scans:
            self._by_name[scan.address, scan.case.name].append(scan)
            known_by = {(scan.address, key) for key in scan.keys}
            for depth in range(len(scan.address) + 1):
                self._below[scan.address[:depth]].append(scan)
                # Seen from above, a scan also goes by the name of its folder, and by its own.
                known_by |= {(scan.address[:depth], key_of(part)) for part in scan.address[depth : depth + 1]}
                known_by.add((scan.address[:depth], key_of(scan.case.name)))
            for place in known_by:
                self._by_key[place].append(scan)

    def below(self, address: Key) -> list[str]:
        """The names of the scans at an address, or deeper."""
        return [scan.case.name for scan in self._below.get(address, [])]

    def pair(self, label: NamedFile) -> Pair | None:
        if len(namesakes := self._by_name.get((label.address, label.stem), [])) == 1:
            return Pair(label, namesakes[0])
        words = own_words(label.stem)
        for length in range(len(words), 0, -1):
            if scans := self._by_key.get((label.address, label.key[:length])):
                more = words[length:]
                names_another_case = bool(more) and more[0].isdecimal()
                return Pair(label, scans[0], "_".join(more)) if len(scans) == 1 and not names_another_case else None
        *above, folder = label.address or ("",)
        if label.in_label_folder and label.address not in self._below:  # as in labels/CASE/liver.nii.gz
            scans = self._by_key.get((tuple(above), key_of(folder)), [])
            return Pair(label, scans[0], label.stem if label.key else "") if len(scans) == 1 else None
        return self._with_only_scan(label)

    def _with_only_scan(self, label: NamedFile) -> Pair | None:
        """In a case's own folder, labels need not repeat its name."""
        scans = self._below.get(label.address, [])
        if len(scans) != 1:
            return None
        [scan] = scans
        if not label.key or (label.address and label.key == key_of(label.address[-1])):
            return Pair(label, scan)
        is_nameless = () in scan.keys and (label.address or not scan.address or not label.in_label_folder)
        if is_nameless or (label.path.parent.name == "segmentations" and not scan.needs_label):
            return Pair(label, scan, label.stem if label.in_label_folder else "_".join(own_words(label.stem)))
        return None


def annotations_of(pairs: Sequence[Pair], legends: Legends, endings: Collection[str]) -> tuple[Annotation, ...]:
    """One scan's labels. `endings` are the `structure` of every pair in its data set."""
    annotations = []
    for pair in pairs:
        path = pair.label.path
        legend = legends.of_file(path)
        annotation = legend.annotation(path)
        is_mask = pair.structure and isinstance(annotation, LabelMap) and not _is_remark(pair, legend, endings)
        annotations.append(MaskFile(path, (pair.structure,)) if is_mask else annotation)
    return tuple(annotations)


def _is_remark(pair: Pair, legend: Legend, endings: Collection[str]) -> bool:
    """Whether the name's ending is no structure, as `final` in `case7_seg_final`, since the values have other names."""
    is_label_map = any(not word.startswith(("mask", "msk")) for word in pair.label.label_words)
    names = set(map(fold, legend.names))
    return is_label_map and len(endings) == 1 and bool(names) and fold(pair.structure) not in names
