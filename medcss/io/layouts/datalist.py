"""Data sets that a JSON file describes: Decathlon and MONAI datalists, and nnU-Net's two versions."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from medcss.errors import DataError
from medcss.io.case import Case, Lost, Scan, mention_unused
from medcss.io.channel_names import channel_names
from medcss.io.formats.files import FORMATS, by_stem, entries, header_of, is_picture, stem_of, suffix_of, volume_files
from medcss.io.formats.scan import FileScan
from medcss.io.formats.unsupported import why_unread
from medcss.io.layouts.legend import Legend, Legends
from medcss.io.layouts.schema import Datalist, DatalistEntry, modality_of, read_datalist
from medcss.io.names import ValueTable, listed

CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")


def datalist_cases(path: Path, given: ValueTable, *, with_test: bool) -> list[Case]:
    """Its cases. A test section is held back unless it is asked for or there is nothing else."""
    datalist = read_datalist(path)
    legend = Legend(path, datalist.labels, given) if datalist.labels else Legends(path.parent, given).of(path.parent)
    learning = [*datalist.training, *datalist.validation]
    chosen = [*learning, *datalist.test] if with_test or not learning else learning
    cases = [_listed_case(path.parent, entry, datalist, legend) for entry in chosen]
    if len({case.scan.files for case in cases}) < len(cases):
        files = [case.scan.files[0] for case in cases]
        twice = next(file for file, count in Counter(files).items() if count > 1)
        raise DataError(f"{path}: lists {twice} more than once. Keep one entry for each scan.")
    cases = cases or _nnunet_cases(path.parent, datalist, legend, with_test=with_test)
    if not cases and (path.parent / "imagesTr").is_dir():
        remedy = why_unread(entries(path.parent / "imagesTr")) or "Put the scans there."
        raise DataError(f"{path.parent / 'imagesTr'}: holds no {FORMATS} file. {remedy}")
    if not cases:
        raise DataError(f"{path}: lists no case, and there is no imagesTr beside it. Put the cases under 'training'.")
    return cases


def _listed_case(root: Path, entry: DatalistEntry, datalist: Datalist, legend: Legend) -> Case:
    def resolve(written: str) -> Path:
        return header_of(root / written.replace("\\", "/"))

    files = tuple(map(resolve, entry.image))
    label, name = resolve(entry.label) if entry.label else None, stem_of(files[0])
    annotations = (legend.annotation(label, entry.annotated),) if label else ()
    is_listed = entry.annotated is not None
    if not all(map(_may_be_dicom, files)):
        file_scan = _file_scan(_with_channel_numbers(files, len(datalist.channels)), datalist)
        return Case(name, entry.patient or str(files[0]), file_scan, annotations, states_absence=is_listed)
    from medcss.io.dicom.export import SCANS, listed_labels, listed_scan  # They take a while to import.

    scan = listed_scan(files)
    patient = entry.patient or (scan.series.patient if isinstance(scan, SCANS) else str(files[0]))
    drawn = listed_labels(label, scan, entry.annotated) if label and _may_be_dicom(label) else annotations
    return Case(name.removesuffix(".dcm"), patient, scan, tuple(drawn), states_absence=is_listed)


def _may_be_dicom(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and not suffix_of(path) and not why_unread([path]))


def _with_channel_numbers(files: tuple[Path, ...], count: int) -> tuple[Path, ...]:
    """nnU-Net v1 lists `CASE.nii.gz`, and means `CASE_0000.nii.gz` and the following."""
    numbered = _channel_files(files[0].parent, stem_of(files[0]), files[0], max(count, 1))
    return numbered if len(files) == 1 and not files[0].exists() and numbered[0].exists() else files


def _channel_files(folder: Path, name: str, like: Path, count: int) -> tuple[Path, ...]:
    """The paths that should exist, so that a missing one is reported by its name."""
    suffix = like.name.removeprefix(stem_of(like))
    return tuple(folder / f"{name}_{number:04}{suffix}" for number in range(count))


def _file_scan(files: tuple[Path, ...], datalist: Datalist) -> FileScan:
    channels = datalist.channels
    return FileScan(files, modality_of(channels), len(channels) or None, channel_names(channels))


def _nnunet_cases(root: Path, datalist: Datalist, legend: Legend, *, with_test: bool) -> list[Case]:
    count = len(datalist.channels)
    parts = ("Tr", "Ts") if with_test else ("Tr",)
    cases = []
    for part in parts:
        labels = by_stem(volume_files(root / f"labels{part}"))
        images = by_case(volume_files(root / f"images{part}"))
        for name in sorted({*images, *labels} if not with_test else images):
            some = (images.get(name) or labels[name])[0]
            files = _channel_files(root / f"images{part}", name, some, count)
            label_files = labels.get(name, [root / f"labels{part}" / (name + some.name.removeprefix(stem_of(some)))])
            scan = _nnunet_scan(files, images.get(name, []), datalist)
            cases.append(Case(name, name, scan, tuple(map(legend.annotation, label_files))))
    cases = [case for case in cases if case.scan.files]
    mention_unused(root, (root / f"{kind}{part}" for part in parts for kind in ("images", "labels")), cases)
    return cases


def _nnunet_scan(declared: tuple[Path, ...], found: list[Path], datalist: Datalist) -> Scan:
    is_whole = len(found) == 1 and not CHANNEL_FILE.fullmatch(stem_of(found[0]))  # as the Decathlon names its files
    is_colour = len(declared) == 3 and found == [declared[0]] and is_picture(found[0])
    if is_whole or is_colour:
        return _file_scan(tuple(found), datalist)
    others = [path for path in found if path not in declared]
    if declared and others:
        problem = (
            f"{others[0]}: is none of the channels that dataset.json declares ({listed(p.name for p in declared)}). "
            "Declare it in channel_names, rename it, or move it away."
        )
        return Lost(tuple(found), problem)
    return _file_scan(declared or tuple(found), datalist)


def by_case(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Group nnU-Net's `CASE_0000`, `CASE_0001`, ... by case."""
    groups: dict[str, list[Path]] = {}
    for path in files:
        match = CHANNEL_FILE.fullmatch(stem_of(path))
        groups.setdefault(match[1] if match else stem_of(path), []).append(path)
    return groups
