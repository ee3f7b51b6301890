"""Results as files: segmentations in each format, and the tables beside them."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, cast

import numpy as np

from medcss.errors import ConfigError, DataError
from medcss.io.atomic import atomic_path
from medcss.io.case import Case
from medcss.io.formats import nifti, nrrd
from medcss.io.formats.files import FileScan, is_nifti
from medcss.io.guards import notice, reading
from medcss.io.names import file_names
from medcss.io.overlap import label_map
from medcss.io.style import Style
from medcss.io.volume import Segmentation

Format = Literal["nifti", "nrrd", "seg", "rtstruct"]
SUFFIXES = {"nifti": ".nii.gz", "nrrd": ".seg.nrrd", "seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
FORMULA_STARTS = ("=", "+", "-", "@")


def output_paths(
    case: Case, structures: Iterable[str], folder: Path, *, format: Format = "nifti", separate: bool = False
) -> list[Path]:
    """The files that a case's result goes to. Call it before predicting, to refuse early what cannot be written."""
    if format not in SUFFIXES:
        raise ConfigError(f"there is no format '{format}'. Choose from: {', '.join(SUFFIXES)}.")
    if separate and format != "nifti":
        raise ConfigError(f"--separate is for NIfTI, since {format} keeps each structure whole anyway. Leave it out.")
    if format in ("seg", "rtstruct") and isinstance(case.scan, FileScan):
        raise DataError(
            f"{case.scan.files[0]}: not DICOM, so a {format.upper()} would have no slices to refer to. "
            "Predict from the DICOM series, or choose --format nifti or nrrd."
        )
    stems = [Path(case.name, name) for name in file_names(structures)] if separate else [Path(case.name)]
    return [folder / f"{stem}{SUFFIXES[format]}" for stem in stems]


def write_segmentation(
    segmentation: Segmentation,
    case: Case,
    folder: Path,
    *,
    format: Format = "nifti",
    separate: bool = False,
    styles: Mapping[str, Style] = {},
) -> list[Path]:
    """Write `folder/<case>.<suffix>` or, with `separate`, `folder/<case>/<structure>.nii.gz`."""
    paths = output_paths(case, segmentation.masks, folder, format=format, separate=separate)
    if format == "nifti":
        masks = (label_map({name: mask}, {name: 1}, mask.shape) for name, mask in segmentation.masks.items())
        for path, array in zip(paths, masks if separate else [segmentation.label_map], strict=True):
            write_nifti(path, array, segmentation.image.affine, case, unreviewed=True)
    elif format == "nrrd":
        nrrd.write(paths[0], segmentation, styles)
    else:
        _write_dicom(paths[0], segmentation, case, format, styles)
    return paths


def _write_dicom(
    path: Path, segmentation: Segmentation, case: Case, format: Format, styles: Mapping[str, Style]
) -> None:
    from medcss.io.dicom import results, series, write_rtstruct, write_seg  # highdicom is slow to import

    scan = cast(series.DicomScan, case.scan)
    stack = scan.stack
    if not scan.series.frame_of_reference:
        notice(f"{path}: its series has no FrameOfReferenceUID, so one is made up; some systems will not pair them")
    build = write_seg.build if format == "seg" else write_rtstruct.build
    with reading(stack.frames[0].path, f"a source that a {format.upper()} can refer to"):
        dataset = build(results.structures_of(segmentation, stack, styles), stack)
    with atomic_path(path) as draft:
        results.save(dataset, draft)


def write_nifti(path: Path, array: np.ndarray, affine: np.ndarray, case: Case, *, unreviewed: bool = False) -> None:
    """Write voxels on the grid of `case`, with the very geometry fields of its file if that is NIfTI."""
    source = case.scan.files[0]
    like = nifti.read_header(source) if isinstance(case.scan, FileScan) and is_nifti(source) else None
    nifti.write(path, array, affine, like=like, unreviewed=unreviewed)


def volumes_ml(segmentation: Segmentation) -> dict[str, float]:
    """Of each structure whole: a liver's volume includes its tumour's."""
    return {name: mask.voxels * segmentation.image.voxel_ml for name, mask in segmentation.masks.items()}


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table that a spreadsheet opens with its accents, and without running a name as a formula."""

    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS) else value

    with atomic_path(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in (header, *rows))
