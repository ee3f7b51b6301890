"""Data sets and scans that are told by the layout of their folders."""

import os
from pathlib import Path

from medcss.io.case import Annotation, Case, Unreadable, mention_unused
from medcss.io.formats.files import by_stem, entries, stem_of, volume_files
from medcss.io.formats.label_files import MaskFile
from medcss.io.formats.scan import FileScan
from medcss.io.layouts.datalist import Legend, by_case, modality_of, read_datalist
from medcss.io.names import ValueTable


def paired_cases(root: Path, given: ValueTable) -> list[Case]:
    """`images/` and `labels/`, paired by file name."""
    if not (images := volume_files(root / "images")):
        return []
    legend = legend_beside(root / "labels", given)
    labels = volume_files(root / "labels")
    by_name = by_stem(labels)

    def annotations(image: Path) -> tuple[Annotation, ...]:
        expected = root / "labels" / image.name
        missing = Unreadable(expected, f"{image}: has no label. Add {expected}, or move the image away.")
        return tuple(map(legend.annotation, by_name.get(stem_of(image), ()))) or (missing,)

    paired = set(map(stem_of, images))
    lost = [root / "images" / label.name for label in labels if stem_of(label) not in paired]
    cases = [Case(stem_of(image), stem_of(image), FileScan((image,)), annotations(image)) for image in images + lost]
    mention_unused(root, (root / "images", root / "labels"), cases)
    return cases


def legend_beside(folder: Path, given: ValueTable) -> Legend:
    """The names in a folder's `labels.json`, as `predict` and `convert` write it, and the user's."""
    path = folder / "labels.json"
    return Legend(path, read_datalist(path, wrap="labels").labels if path.is_file() else {}, given)


def totalsegmentator_cases(root: Path) -> list[Case]:
    """`CASE/ct.nii.gz` or `CASE/mri.nii.gz`, with `CASE/segmentations/NAME.nii.gz`."""
    cases = []
    folders = [root] if (root / "segmentations").is_dir() else entries(root)
    annotated = any((folder / "segmentations").is_dir() for folder in folders)
    for folder in folders:
        images = [path for path in volume_files(folder) if stem_of(path).lower() in ("ct", "mr", "mri")]
        masks = tuple(MaskFile(path, (stem_of(path),)) for path in volume_files(folder / "segmentations"))
        name = _real_name(folder)
        for image in images or ([folder / "ct.nii.gz"] if annotated and masks else []):
            cases.append(Case(name, name, FileScan((image,), modality_of([stem_of(image)])), masks))
    if cases:
        mention_unused(root, [root], cases)
    return cases


def _real_name(folder: Path) -> str:
    return Path(os.path.realpath(folder)).name  # Path.resolve raises on a loop of links


def loose_cases(folder: Path) -> list[Case]:
    """The volume files in a folder. In nnU-Net's `imagesTr` and `imagesTs`, numbered files are one scan's channels."""
    files = [path for path in volume_files(folder) if not path.name.lower().endswith(".seg.nrrd")]
    groups = by_case(files)
    numbered = all(stem_of(paths[0]) == f"{name}_0000" for name, paths in groups.items())
    if numbered and (len(groups) > 1 or _real_name(folder) in ("imagesTr", "imagesTs")):
        return [Case(name, name, FileScan(tuple(paths))) for name, paths in groups.items()]
    return [file_case(path) for path in files]


def file_case(path: Path) -> Case:
    return Case(stem_of(path), stem_of(path), FileScan((path,)))
