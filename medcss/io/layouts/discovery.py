"""From a path that a user gives to cases, whatever the layout."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medcss.errors import DataError
from medcss.io.case import Case
from medcss.io.case_names import with_distinct_names
from medcss.io.formats import picture
from medcss.io.formats.files import FORMATS, entries, header_of, is_picture, suffix_of
from medcss.io.formats.scan import FileScan
from medcss.io.formats.unsupported import why_unread
from medcss.io.guards import notice
from medcss.io.layouts.datalist import datalist_cases
from medcss.io.layouts.folders import file_case, folder_cases
from medcss.io.layouts.schema import read_datalist
from medcss.io.names import ValueTable, listed
from medcss.io.walk import walk

MAX_DATALISTS_TRIED = 20


def discover(path: Path, given: ValueTable, *, all_scans: bool) -> tuple[Case, ...]:
    """The cases to learn from or, with `all_scans`, to predict. `given` are the user's names for label values."""
    if not path.exists():
        raise DataError(f"{path}: no such file or folder. Check the path.")
    if (path / "dataset.json").is_file():
        path = path / "dataset.json"
    if path.is_dir():
        if not all_scans and not (path / "images").is_dir() and (datalists := _datalists_in(path)):
            # They may name values, patients and test cases, which the files alone would not show.
            raise DataError(f"{path}: is described by datalists. Name one of them: {listed(datalists)}.")
        cases = folder_cases(path, given, all_scans=all_scans)
    elif path.suffix.lower() == ".json":
        cases = datalist_cases(path, given, with_test=all_scans)
    else:
        cases = _file_cases(header_of(path), with_labels=not all_scans)
    if not cases:
        raise DataError(f"{path}: holds no scan that medcss reads. {_remedy_for_no_scan(path)}")
    return with_distinct_names(_with_file_scans(cases, allow_cine=True) if all_scans else _in_one_colour(path, cases))


def _datalists_in(folder: Path) -> list[str]:
    names = []
    for path in [path for path in entries(folder) if path.suffix.lower() == ".json"][:MAX_DATALISTS_TRIED]:
        with suppress(DataError):
            datalist = read_datalist(path)
            names += [path.name] if any(entry.label for entry in (*datalist.training, *datalist.test)) else []
    return names


def _file_cases(path: Path, *, with_labels: bool) -> list[Case]:
    if suffix_of(path):
        return [file_case(path)]
    from medcss.io.dicom.export import export_cases  # pydicom takes a while to import

    return export_cases(path, [path], with_labels=with_labels)


def _in_one_colour(root: Path, cases: Sequence[Case]) -> Sequence[Case]:
    """A step learns from one number of channels, so grey pictures among colour ones are read in colour."""
    colours = set()
    for case in cases:
        scan = case.scan
        if not (isinstance(scan, FileScan) and scan.channels is None and len(scan.paths) == 1):
            return cases
        if not is_picture(scan.paths[0]):
            return cases
        with suppress(DataError):  # Loading it reports the fault.
            colours.add(picture.has_colour(scan.paths[0]))
    if len(colours) < 2:
        return cases
    notice(f"{root}: has grey and colour pictures; all are read as red, green and blue")
    return _with_file_scans(cases, channels=3)


def _with_file_scans(cases: Sequence[Case], **changes: int) -> list[Case]:
    return [
        replace(case, scan=replace(case.scan, **changes)) if isinstance(case.scan, FileScan) else case  # type: ignore[arg-type]
        for case in cases
    ]


def _remedy_for_no_scan(path: Path) -> str:
    if unsupported := why_unread(walk(path)):
        return unsupported
    if datalists := _datalists_in(path):
        return f"Name one of its datalists: {listed(datalists)}."
    hidden = [entry.name for entry in sorted(path.glob(".*")) if entry.is_dir()]
    if hidden:
        return f"Hidden folders are not searched, so name the one with the scans: {listed(hidden)}."
    if path.is_dir() and not entries(path):
        return "It is empty. Check the path."
    return f"Give DICOM images, or {FORMATS} files that are not named as labels."
