"""Finding each case's masks in a folder of results, whichever tool or reader made them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from medcss.errors import DataError
from medcss.io.case import Annotation, Case
from medcss.io.dataset import read_dataset
from medcss.io.formats.files import by_stem, stem_of, volume_files
from medcss.io.formats.label_files import LabelMap, MaskFile
from medcss.io.formats.scan import FileScan
from medcss.io.guards import notice
from medcss.io.layouts.legend import Legend, Legends
from medcss.io.layouts.schema import read_datalist
from medcss.io.names import ValueTable, listed
from medcss.io.walk import walk

Masks = dict[Case, tuple[Annotation, ...]]


def find_masks(path: Path, cases: Sequence[Case], given: ValueTable) -> Masks:
    """For each case that has any. `path` may also be a whole data set, or one file if there is one case.

    `given` names the values of label maps. Raises DataError if no case has masks.
    """
    if not path.exists():
        raise DataError(f"{path}: no such file or folder. Check the path.")
    if path.suffix.lower() == ".json" or any((path / name).is_dir() for name in ("labels", "labelsTr")):
        found = _of_data_set(path, cases, given)
    else:
        found = _of_files(path, cases, given) | _of_dicom(path, cases)
    if not found:
        raise DataError(
            f"{path}: has no masks of these cases: {listed(case.name for case in cases[:3])}. Name each file or"
            f" folder after its case, as in {cases[0].name}.nii.gz or {cases[0].name}/liver.nii.gz."
        )
    return found


def _of_data_set(path: Path, cases: Sequence[Case], given: ValueTable) -> Masks:
    typed = [f"{name}={'+'.join(map(str, values))}" for name, values in given.items()]
    theirs = {case.name: case.annotations for case in read_dataset(path, typed or None, reviewed=True).cases}
    return {case: theirs[case.name] for case in cases if case.name in theirs}


def _of_files(path: Path, cases: Sequence[Case], given: ValueTable) -> Masks:
    folder = path if path.is_dir() else path.parent
    files, legend = by_stem(volume_files(path) if path.is_dir() else [path]), _legend(folder, given)
    if path.is_file() and len(cases) == 1 and stem_of(path) != path.name:
        files = {cases[0].name: [path]}
    label_names = by_stem(file for case in cases for file in _label_files(case))
    found: Masks = {}
    borrowed = False
    for case in cases:
        names = [case.name, *(stem_of(file) for file in _label_files(case) if len(label_names[stem_of(file)]) == 1)]
        # Where one result is there in several forms, those come first that keep overlapping structures whole.
        separate = volume_files(path / case.name / "segmentations") or volume_files(path / case.name)
        maps = sorted(next((files[name] for name in names if name in files), []), key=lambda f: ".seg." not in f.name)
        if bool(separate) + len(maps) > 1:
            notice(f"{path}: has several results of {case.name}; {case.name if separate else maps[0].name} is scored")
        if separate:
            found[case] = tuple(MaskFile(file, (stem_of(file),)) for file in separate)
        elif maps:
            annotation = legend.annotation(maps[0])
            like = next((label for label in case.annotations if isinstance(label, LabelMap)), None)
            if isinstance(annotation, LabelMap) and not annotation.names and like:
                annotation, borrowed = replace(like, path=maps[0], ignore=()), True
            found[case] = (annotation,)
    if borrowed:
        notice(f"{path}: nothing names its values, so they are read as in the data set. If they differ, give --values")
    return found


def _label_files(case: Case) -> Iterator[Path]:
    return (label.path for label in case.annotations if isinstance(label, LabelMap))


def _legend(folder: Path, given: ValueTable) -> Legend:
    """nnU-Net copies its `dataset.json` beside its predictions."""
    described = folder / "dataset.json"
    if described.is_file() and not (folder / "labels.json").is_file():
        return Legend(described, read_datalist(described).labels, given)
    return Legends(folder, given).of(folder)


def _of_dicom(path: Path, cases: Sequence[Case]) -> Masks:
    """RTSTRUCT and SEG files belong to the series that they refer to, whatever their names."""
    if all(isinstance(case.scan, FileScan) for case in cases):
        return {}
    from medcss.io.dicom.export import DicomExport, match_labels  # pydicom takes a while to import
    from medcss.io.dicom.pictures import DicomPicture
    from medcss.io.dicom.series import DicomScan
    from medcss.io.dicom.structure_sets import as_results

    export = DicomExport(with_labels=True)
    for file in walk(path):
        export.add(file)
    owners = {case.scan: case for case in cases if isinstance(case.scan, DicomScan | DicomPicture)}
    matched = match_labels(export, list(owners)) if owners else {}
    return {owners[scan]: as_results(annotations) for scan, annotations in matched.items() if annotations}
