"""Data sets without a description, whose cases are told by the names of files and folders.

One set of rules covers `images/` with `labels/`, a folder for each case, labels beside their scans, BIDS, MONAI Label's
store, TotalSegmentator's masks and DICOM exports, also with labels in volume files.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from medcss.errors import DataError
from medcss.io.case import Case, Lost, Unreadable
from medcss.io.formats.files import entries, is_picture, readable, stem_of, suffix_of, with_data_files
from medcss.io.formats.label_files import MaskFile
from medcss.io.formats.scan import FileScan
from medcss.io.guards import notice
from medcss.io.layouts.grouping import FoundScan, group_scans
from medcss.io.layouts.legend import Legends
from medcss.io.layouts.naming import (
    BIDS_FOLDERS,
    NamedFile,
    address_of,
    is_image_folder,
    is_label_folder,
    key_of,
    words_of,
)
from medcss.io.layouts.pairing import Pair, ScanIndex, annotations_of
from medcss.io.names import ValueTable, listed
from medcss.io.review import is_unreviewed
from medcss.io.walk import is_document, mention_unread, walk

VOLUMES = "volumes.csv"
"""It marks a folder that `predict` wrote to."""
TEST_FOLDERS = {"test", "testing"}


def folder_cases(root: Path, given: ValueTable, *, all_scans: bool) -> list[Case]:
    """The cases under `root`. Unless `all_scans` are asked for, a `test` folder is held back."""
    files = _searched(root)
    volumes = [NamedFile.of(path, root) for path in readable(files) if not is_document(path)]
    taken = set(with_data_files(file.path for file in volumes))
    others = [path for path in files if path not in taken and not suffix_of(path)]
    series = _dicom_scans(root, others, with_labels=not all_scans)
    labels = _labels(volumes)
    if all_scans and not series and len(labels) == len(volumes):  # The word may be part of every scan's name.
        labels = [file for file in labels if file.path.parent != root or file.is_slicer_segmentation]
    not_scans = {*labels, *(results := _results(root, volumes))}
    images = _images(root, [file for file in volumes if file not in not_scans], beside_dicom=bool(series))
    masks = _masks_beside_a_scan(images, labels, at_root=not all_scans)
    scans = [*group_scans(root, [file for file in images if file not in masks], labels), *series]
    labels += [replace(file, in_label_folder=True) for file in images if file in masks and not all_scans]
    cases = _labelled(root, scans, labels, Legends(root, given), all_scans=all_scans)
    used = {file for case in cases.values() for file in case.files}
    mention_unread(root, (file.path for file in volumes if file.path not in used and file not in results))
    learning = [case for scan, case in cases.items() if TEST_FOLDERS.isdisjoint(map(str.lower, scan.address))]
    if all_scans or not learning or len(learning) == len(cases):
        return list(cases.values())
    notice(f"{root}: {len(cases) - len(learning)} scan(s) of its test folder are held back; name it to use them")
    return learning


def file_case(path: Path) -> Case:
    return Case(stem_of(path), stem_of(path), FileScan((path,)))


def _searched(root: Path) -> list[Path]:
    """Everything under `root` or, if it has folders of images and of labels, only what is in those."""
    folders = [path for path in entries(root) if path.is_dir()]
    of_images = [folder for folder in folders if is_image_folder(folder.name) and entries(folder)]
    of_labels = [folder for folder in folders if is_label_folder(folder.name)]
    if of_images and of_labels and any(map(suffix_of, (file for folder in of_labels for file in walk(folder)))):
        return [file for folder in (*of_images, *of_labels) for file in walk(folder)]
    if inner := [folder.name for folder in folders if (folder / "dataset.json").is_file()]:
        raise DataError(f"{root}: is no data set itself, but holds some. Name one of them: {listed(inner)}.")
    return list(walk(root))


def _labels(files: Sequence[NamedFile]) -> list[NamedFile]:
    """Where folders sort the files, those count, and elsewhere a word in a file's name."""
    is_sorted = any(file.in_label_folder for file in files)
    return [
        file
        for file in files
        if file.in_label_folder
        or file.is_slicer_segmentation
        or (file.label_words and not (is_sorted and file.in_image_folder))
    ]


def _results(root: Path, files: Iterable[NamedFile]) -> set[NamedFile]:
    """The masks that `predict` wrote into folders below `root`. They are no scans, and need no mention."""
    has_table = cache(lambda folder: root in folder.parents and (folder / VOLUMES).is_file())
    near_table = (file for file in files if any(map(has_table, file.path.parents[:2])))
    return {file for file in near_table if is_unreviewed(MaskFile(file.path, ()))}


def _images(root: Path, files: Sequence[NamedFile], *, beside_dicom: bool) -> list[NamedFile]:
    """The files that are scans. Pictures beside volumes are not, nor is what lies below loose scans or DICOM."""
    files = [file for file in files if _is_anatomical(root, file)]
    volumes = [file for file in files if not is_picture(file.path)]
    if volumes or beside_dicom:
        files = [file for file in files if not is_picture(file.path) or file.in_image_folder]
    loose = [file for file in files if file.path.parent == root]
    return (
        [file for file in files if file.in_image_folder or file.path.parent == root] if beside_dicom else loose or files
    )


def _is_anatomical(root: Path, file: NamedFile) -> bool:
    """Of BIDS, functional and diffusion runs and derived images are no cases."""
    parts = file.path.parent.relative_to(root).parts
    in_datatype = len(parts) > 1 and parts[-2].startswith(("sub-", "ses-"))
    return parts[:1] != ("derivatives",) and not (in_datatype and parts[-1] not in BIDS_FOLDERS)


def _masks_beside_a_scan(images: Sequence[NamedFile], labels: Sequence[NamedFile], *, at_root: bool) -> set[NamedFile]:
    """In `CASE/ct.nii.gz`, `CASE/liver.nii.gz`, the one is the scan and the others are masks."""
    by_address = defaultdict(list)
    for file in images:
        by_address[file.address].append(file)
    labelled = {label.address for label in labels}
    masks: set[NamedFile] = set()
    for address, files in by_address.items():
        named = [file for file in files if file.base and len(file.key) == len(words_of(file.stem))]
        nameless = [file for file in files if not file.base and not file.in_image_folder]
        if (address or at_root) and address not in labelled and len(nameless) == 1 == len(files) - len(named):
            masks.update(named)
    return masks


def _dicom_scans(root: Path, files: Sequence[Path], *, with_labels: bool) -> list[FoundScan]:
    if all(map(is_document, files)):
        return []
    from medcss.io.dicom.export import export_cases  # pydicom takes a while to import

    def found(case: Case) -> FoundScan:
        first, *others = case.scan.files
        keys = [(), key_of(case.patient), *([] if others else [key_of(first.stem)])]
        return FoundScan(case, address_of(first.parent, root), tuple(keys))

    return list(map(found, export_cases(root, files, with_labels=with_labels)))


def _labelled(
    root: Path, scans: Sequence[FoundScan], labels: Iterable[NamedFile], legends: Legends, *, all_scans: bool
) -> dict[FoundScan, Case]:
    """Each scan's case with its labels, and a failing case for labels that should have a scan."""
    index = ScanIndex(scans)
    pairs: dict[FoundScan, list[Pair]] = {scan: [] for scan in scans}
    lost: dict[FoundScan, Case] = {}
    strict = {scan.address: scan.case.scan.files[0].parent for scan in scans if scan.needs_label}
    for label in labels:
        if all_scans and (label.path.parent / VOLUMES).is_file():
            continue  # An earlier prediction is no input, and may be replaced.
        if pair := index.pair(label):
            pairs[pair.scan].append(pair)
        elif not all_scans and (problem := _why_no_scan(label, index, strict.get(label.address))):
            case = Case(label.stem, str(label.path), Lost((label.path,), problem), (Unreadable(label.path, problem),))
            lost[FoundScan(case, label.address, ())] = case
    cases, endings = {}, {pair.structure for own in pairs.values() for pair in own}
    for scan, own in pairs.items():
        annotations = scan.case.annotations or annotations_of(own, legends, endings)
        if not annotations and scan.needs_label:
            image = scan.case.scan.files[0]
            expected = image.parent.with_name("labels") / image.name
            annotations = (Unreadable(expected, f"{image}: has no label. Add one of its name, or move it away."),)
        cases[scan] = replace(scan.case, annotations=annotations)
    return cases | lost


def _why_no_scan(label: NamedFile, index: ScanIndex, images: Path | None) -> str | None:
    """Nothing for a label that only lies about, beside or below other scans. That is left out, with a notice."""
    if images and label.in_label_folder:
        return f"{label.path}: no scan in {images} has its name. Add that scan, or move the label away."
    is_near_scans = any(label.address[:depth] in index.addresses for depth in range(len(label.address) + 1))
    if is_near_scans or is_picture(label.path):
        return None
    if several := index.below(label.address):
        return f"{label.path}: its name fits none, or several, of {listed(several)}. Name it after its scan."
    return f"{label.path}: is named as labels, and has no scan beside it. Add its scan, or move it away."
