"""Data sets that a JSON file describes: Decathlon and MONAI datalists, and nnU-Net v2."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from medcss.errors import DataError
from medcss.io.case import Annotation, Case, Lost, Scan, Unreadable, mention_unused
from medcss.io.formats.files import by_stem, stem_of, volume_files
from medcss.io.formats.label_files import MAX_VALUE, LabelMap, slicer_segments, with_values
from medcss.io.formats.scan import FileScan
from medcss.io.formats.segments import drawn_values, has_default_names, with_table_names
from medcss.io.guards import reading
from medcss.io.names import ValueTable, fold, listed
from medcss.records import explain

MAX_JSON_BYTES = 32 << 20
IGNORE = "ignore"
MODALITIES = {
    "CT": r"(cb|ce|nc)?cta?",
    "MR": r"mr.*|t[12].*|flair|adc|dwi",
    "PT": r"pe?t|suv",
    "US": r"us|ultrasound",
}
CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]


class Lenient(BaseModel):
    """Other tools keep keys of their own in these files, so unknown keys pass."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True, defer_build=True)


class DatalistEntry(Lenient):
    image: OneOrMore[str] = Field(min_length=1)
    label: str | None = None
    patient: str | None = None
    annotated: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, given: Any) -> Any:
        return {"image": given} if isinstance(given, str) else given


class Datalist(Lenient):
    labels: dict[str, OneOrMore[StrictInt | str]] = {}
    modality: dict[str, str] | OneOrMore[str] = Field(
        default={}, validation_alias=AliasChoices("modality", "channel_names")
    )
    training: list[DatalistEntry] = []
    validation: list[DatalistEntry] = []
    test: list[DatalistEntry] = Field(default=[], validation_alias=AliasChoices("test", "testing"))

    @property
    def channels(self) -> list[str]:
        return list(self.modality.values() if isinstance(self.modality, dict) else self.modality)


def read_datalist(path: Path, *, wrap: str | None = None) -> Datalist:
    """Parse a datalist or, with `wrap`, a file that holds only that key's value."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key.strip(), value) != value:
                raise DataError(f"{path}: the key '{key}' is there twice, with different values. Keep one.")
        return found

    with reading(path, "a datalist"):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise DataError(f"{path}: larger than {MAX_JSON_BYTES >> 20} MiB, so it is no datalist. Check the path.")
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=without_repeats)
            return Datalist.model_validate({wrap: content} if wrap else content)
        except ValidationError as error:
            raise DataError(f"{path}: not a datalist ({explain(error)[:400]}). Correct these entries.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}: not valid JSON ({error}). Correct it, and save it as UTF-8.") from None


def modality_of(channels: Iterable[str]) -> str | None:
    """The DICOM code that all of these channel names stand for, if there is one."""
    codes = {next((c for c, names in MODALITIES.items() if re.fullmatch(names, fold(n))), None) for n in channels}
    return codes.pop() if len(codes) == 1 else None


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


def datalist_cases(path: Path, given: ValueTable, *, with_test: bool) -> list[Case]:
    """Its cases. A test section is held back unless it is asked for or there is nothing else."""
    datalist = read_datalist(path)
    legend = Legend(path, datalist.labels, given)
    learning = [*datalist.training, *datalist.validation]
    chosen = [*learning, *datalist.test] if with_test or not learning else learning
    cases = [_listed_case(path.parent, entry, datalist, legend) for entry in chosen]
    if len({case.scan.files for case in cases}) < len(cases):
        files = [case.scan.files[0] for case in cases]
        twice = next(file for file, count in Counter(files).items() if count > 1)
        raise DataError(f"{path}: lists {twice} more than once. Keep one entry for each scan.")
    cases = cases or _nnunet_cases(path.parent, datalist, legend, with_test=with_test)
    if not cases and (path.parent / "imagesTr").is_dir():
        raise DataError(f"{path.parent / 'imagesTr'}: holds no .nii, .nii.gz, .nrrd or .mha file. Convert the scans.")
    if not cases:
        raise DataError(f"{path}: lists no case, and there is no imagesTr beside it. Put the cases under 'training'.")
    return cases


def _listed_case(root: Path, entry: DatalistEntry, datalist: Datalist, legend: Legend) -> Case:
    def resolve(written: str) -> Path:
        return root / written.replace("\\", "/")

    files = tuple(map(resolve, entry.image))
    scan = FileScan(files, modality_of(datalist.channels), len(datalist.channels) or None)
    annotations = (legend.annotation(resolve(entry.label), entry.annotated),) if entry.label else ()
    return Case(stem_of(files[0]), entry.patient or str(files[0]), scan, annotations)


def _nnunet_cases(root: Path, datalist: Datalist, legend: Legend, *, with_test: bool) -> list[Case]:
    count = len(datalist.channels)
    parts = ("Tr", "Ts") if with_test else ("Tr",)
    cases = []
    for part in parts:
        labels = by_stem(volume_files(root / f"labels{part}"))
        images = by_case(volume_files(root / f"images{part}"))
        for name in sorted({*images, *labels} if not with_test else images):
            some = (images.get(name) or labels[name])[0]
            suffix = some.name.removeprefix(stem_of(some))
            # The paths that should exist, so that a missing one is reported by its name.
            files = tuple(root / f"images{part}" / f"{name}_{n:04}{suffix}" for n in range(count))
            label_files = labels.get(name, [root / f"labels{part}" / f"{name}{suffix}"])
            scan = _nnunet_scan(files, images.get(name, []), datalist)
            cases.append(Case(name, name, scan, tuple(map(legend.annotation, label_files))))
    cases = [case for case in cases if case.scan.files]
    mention_unused(root, (root / f"{kind}{part}" for part in parts for kind in ("images", "labels")), cases)
    return cases


def _nnunet_scan(declared: tuple[Path, ...], found: list[Path], datalist: Datalist) -> Scan:
    others = [path for path in found if path not in declared]
    if declared and others:
        problem = (
            f"{others[0]}: is none of the channels that dataset.json declares ({listed(p.name for p in declared)}). "
            "Declare it in channel_names, rename it, or move it away."
        )
        return Lost(tuple(found), problem)
    return FileScan(declared or tuple(found), modality_of(datalist.channels), len(declared) or None)


def by_case(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Group nnU-Net's `CASE_0000`, `CASE_0001`, ... by case."""
    groups: dict[str, list[Path]] = {}
    for path in files:
        match = CHANNEL_FILE.fullmatch(stem_of(path))
        groups.setdefault(match[1] if match else stem_of(path), []).append(path)
    return groups
