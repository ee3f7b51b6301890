"""Results as files: segmentations in each format, and the tables beside them."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from medcss.errors import ConfigError, DataError
from medcss.io.atomic import atomic_path
from medcss.io.case import Case
from medcss.io.formats import nifti, nrrd, picture
from medcss.io.formats.files import is_nifti, is_picture, suffix_of
from medcss.io.formats.scan import FileScan
from medcss.io.names import file_names
from medcss.io.overlap import label_map
from medcss.io.style import Style
from medcss.io.volume import Segmentation

Format = Literal["auto", "nifti", "nrrd", "png", "seg", "rtstruct"]
"""With "auto", a picture's mask is a picture, and every other mask is NIfTI."""
SUFFIXES = {"nifti": ".nii.gz", "nrrd": ".seg.nrrd", "png": ".png", "seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
FORMULA_STARTS = ("=", "+", "-", "@")


def output_paths(
    case: Case, structures: Iterable[str], folder: Path, *, format: Format = "auto", separate: bool = False
) -> list[Path]:
    """The files that a case's result goes to. Call it before predicting, to refuse early what cannot be written."""
    if format not in get_args(Format):
        raise ConfigError(f"there is no format '{format}'. Choose from: {', '.join(get_args(Format))}.")
    if separate and format in ("nrrd", "seg", "rtstruct"):
        raise ConfigError(
            f"--separate is for NIfTI and PNG, since {format} keeps each structure whole anyway. Leave it out."
        )
    if format in ("seg", "rtstruct") and isinstance(case.scan, FileScan):
        raise DataError(
            f"{case.scan.files[0]}: not DICOM, so a {format.upper()} would have no slices to refer to. "
            "Predict from the DICOM series, or choose --format nifti or nrrd."
        )
    stems = [Path(case.name, name) for name in file_names(structures)] if separate else [Path(case.name)]
    return [folder / f"{stem}{_suffix(case, format)}" for stem in stems]


def _suffix(case: Case, format: Format) -> str:
    source = case.scan.files[0]
    if format != "auto":
        return SUFFIXES[format]
    if not (isinstance(case.scan, FileScan) and is_picture(source)):
        return SUFFIXES["nifti"]
    return suffix_of(source) if suffix_of(source).startswith(".tif") else SUFFIXES["png"]  # JPEG would blur values.


def write_segmentation(
    segmentation: Segmentation | Sequence[Segmentation],
    case: Case,
    folder: Path,
    *,
    format: Format = "auto",
    separate: bool = False,
    styles: Mapping[str, Style] = {},
    keep_empty_frames: bool = False,
) -> list[Path]:
    """Write `folder/<case>.<suffix>` or, with `separate`, `folder/<case>/<structure>.<suffix>`.

    A sequence holds the frames of a cine, which become the fourth axis of a NIfTI file. `keep_empty_frames` is for SEG.
    """
    frames = [segmentation] if isinstance(segmentation, Segmentation) else segmentation
    first = frames[0]
    paths = output_paths(case, first.masks, folder, format=format, separate=separate)
    if len(frames) > 1 and not is_nifti(paths[0]):
        raise DataError(f"{case.name}: is a cine, whose masks only NIfTI can hold. Choose --format nifti.")
    if is_picture(paths[0]) and not first.image.is_2d:
        raise DataError(f"{case.name}: is a 3-D scan, and a PNG holds one slice. Choose --format nifti or nrrd.")
    if format == "nrrd":
        nrrd.write(paths[0], first, styles)
    elif format in ("seg", "rtstruct"):
        from medcss.io.dicom.write import write_result  # highdicom is slow to import

        write_result(paths[0], first, case.scan, format, styles, keep_empty_frames=keep_empty_frames)
    else:
        for path, name in zip(paths, first.masks if separate else [None], strict=True):
            array = _label_maps(frames, name)
            if is_picture(path):
                picture.write(path, array, unreviewed=True)
            else:
                write_nifti(path, array, first.image.affine, case, unreviewed=True)
    return paths


def _label_maps(frames: Sequence[Segmentation], name: str | None) -> np.ndarray:
    """Of all structures or of one, as (i, j, k) or, for several frames, (i, j, k, frame)."""
    arrays = [
        frame.label_map if name is None else label_map({name: frame.masks[name]}, {name: 1}, frame.image.shape)
        for frame in frames
    ]
    return arrays[0] if len(arrays) == 1 else np.stack([array.T for array in arrays]).T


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
