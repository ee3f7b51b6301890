"""Data sets that a JSON file describes: Decathlon and MONAI datalists, and nnU-Net v2."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from medcss.errors import DataError
from medcss.io.case import Annotation, Case, Unreadable
from medcss.io.files import FileScan, stem_of, volume_files
from medcss.io.guards import reading
from medcss.io.label_files import MAX_VALUE, LabelMap, slicer_segments, with_values
from medcss.io.names import ValueTable, fold, listed
from medcss.records import explain

MAX_JSON_BYTES = 32 << 20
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


class Entry(Lenient):
    image: OneOrMore[str] = Field(min_length=1)
    label: str | None = None
    patient: str | None = None
    annotated: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, given: Any) -> Any:
        return {"image": given} if isinstance(given, str) else given


class Datalist(Lenient):
    labels: dict[str, OneOrMore[str]] = {}
    modality: dict[str, str] | OneOrMore[str] = Field(
        default={}, validation_alias=AliasChoices("modality", "channel_names")
    )
    training: list[Entry] = []
    validation: list[Entry] = []
    test: list[Entry] = Field(default=[], validation_alias=AliasChoices("test", "testing"))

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


class Legend:
    """What the values in a data set's label maps mean: its own table, overlaid with the user's."""

    def __init__(self, path: Path, labels: dict[str, list[str]], given: ValueTable) -> None:
        self.path, self.given = path, given
        table: dict[str, tuple[int, ...]] = {}
        for key, entry in labels.items():
            # Decathlon maps a value to a name, and nnU-Net a name to one value or several.
            name, values = (entry[0], [key]) if key.isdecimal() and len(entry) == 1 else (key, entry)
            if not (name and values and all(re.fullmatch(r"\d{1,5}", v) and int(v) <= MAX_VALUE for v in values)):
                raise DataError(
                    f"{path}: the label '{key}' needs a name, and values from 0 to {MAX_VALUE}. Correct it."
                )
            table[name] = (*table.get(name, ()), *map(int, values))
        self.declared = frozenset(v for values in (*table.values(), *given.values()) for v in values) if table else None
        self.ignore = table.pop("ignore", ())
        self.table = {name: values for name, values in sorted(table.items(), key=itemgetter(1)) if 0 not in values}

    def annotation(self, path: Path, annotated: list[str] | None = None) -> Annotation:
        try:
            if annotated is None and not self.given and (segments := slicer_segments(path)):
                return segments
            return LabelMap(path, self._values(annotated), self.ignore, self.declared)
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
    if not cases:
        raise DataError(f"{path}: lists no case, and there is no imagesTr beside it. Put the cases under 'training'.")
    return cases


def _listed_case(root: Path, entry: Entry, datalist: Datalist, legend: Legend) -> Case:
    def resolve(written: str) -> Path:
        return root / written.replace("\\", "/")

    files = tuple(map(resolve, entry.image))
    scan = FileScan(files, modality_of(datalist.channels), len(datalist.channels) or None)
    annotations = (legend.annotation(resolve(entry.label), entry.annotated),) if entry.label else ()
    return Case(stem_of(files[0]), entry.patient or str(files[0]), scan, annotations)


def _nnunet_cases(root: Path, datalist: Datalist, legend: Legend, *, with_test: bool) -> list[Case]:
    count = len(datalist.channels)
    cases = []
    for part in ("Tr", "Ts") if with_test else ("Tr",):
        labels = {stem_of(path): path for path in volume_files(root / f"labels{part}")}
        images = by_case(volume_files(root / f"images{part}"))
        for name in sorted({*images, *labels} if not with_test else images):
            some = images[name][0] if name in images else labels[name]
            suffix = some.name.removeprefix(stem_of(some))
            # The paths that should exist, so that a missing one is reported by its name.
            files = tuple(root / f"images{part}" / f"{name}_{n:04}{suffix}" for n in range(count))
            label = labels.get(name, root / f"labels{part}" / f"{name}{suffix}")
            scan = FileScan(files or tuple(images.get(name, ())), modality_of(datalist.channels), count or None)
            cases.append(Case(name, name, scan, (legend.annotation(label),)))
    return [case for case in cases if case.scan.files]


def by_case(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Group nnU-Net's `CASE_0000`, `CASE_0001`, ... by case."""
    groups: dict[str, list[Path]] = {}
    for path in files:
        match = CHANNEL_FILE.fullmatch(stem_of(path))
        groups.setdefault(match[1] if match else stem_of(path), []).append(path)
    return groups
