"""Building a binary DICOM Segmentation."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset

from medcss.errors import DataError
from medcss.io.dicom.frames import is_placed, macro
from medcss.io.dicom.pictures import DicomPicture
from medcss.io.dicom.results import CodedMask, identity, item, read_source, stamp_of
from medcss.io.dicom.stack import Stack

ANATOMICAL_STRUCTURE = hd.sr.CodedConcept("123037004", "SCT", "Anatomical Structure")
TISSUE = hd.sr.CodedConcept("85756007", "SCT", "Tissue")
ARTIFICIAL_INTELLIGENCE = hd.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")


def build(structures: Sequence[CodedMask], stack: Stack, *, keep_empty_frames: bool) -> Dataset:
    if len({frame.series_uid for frame in stack.frames}) > 1:
        raise DataError(
            f"{stack.frames[0].path.parent}: its slices are in several series, and a SEG is derived from one. "
            "Choose --format rtstruct, nifti or nrrd."
        )
    # A Segmentation needs one frame at least, even when nothing was found.
    drawn = sorted({index for structure in structures for index in structure.slices}) or [0]
    indices = list(range(len(stack.frames))) if keep_empty_frames else drawn
    frames = [stack.frames[index] for index in indices]
    sources = [read_source(path) for path in dict.fromkeys(frame.path for frame in frames)]
    for source in sources:
        _complete_geometry(source, frames[0].index, _spacing(stack, indices))
    placing: dict[str, Any] = {}
    if "PerFrameFunctionalGroupsSequence" in sources[0]:
        positions = [hd.PlanePositionSequence("PATIENT", frame.position.tolist()) for frame in frames]
        sources, placing = sources[:1], {"plane_positions": positions, "further_source_images": sources[1:]}
    pixels = _pixels(structures, indices, stack.frames[0].shape)
    return _segmentation(structures, sources, pixels, keep_empty_frames, **placing)


def build_on_picture(structures: Sequence[CodedMask], picture: DicomPicture, *, keep_empty_frames: bool) -> Dataset:
    """For one frame of a 2-D image."""
    [plane] = picture.planes
    source = read_source(plane.path)
    if not is_placed(source):
        del source.FrameOfReferenceUID
    else:
        _complete_geometry(source, plane.index, 1.0)
    frame = _pixels(structures, [0], (source.Columns, source.Rows))
    pixels = np.zeros((source.get("NumberOfFrames") or 1, *frame.shape[1:]), frame.dtype)
    pixels[plane.index] = frame[0]
    dataset = _segmentation(structures, [source], pixels, keep_empty_frames)
    if not is_placed(source):
        dataset.PatientOrientation = source.get("PatientOrientation", "")
    return dataset


def _segmentation(
    structures: Sequence[CodedMask],
    sources: Sequence[Dataset],
    pixels: np.ndarray,
    keep_empty_frames: bool,
    **placing: Any,
) -> Dataset:
    return hd.seg.Segmentation(
        source_images=sources,
        pixel_array=pixels,
        segmentation_type="BINARY",
        segment_descriptions=[_describe(structure, n) for n, structure in enumerate(structures, start=1)],
        content_label="MEDCSS",
        content_description=stamp_of(structures),
        omit_empty_frames=not keep_empty_frames and any(structure.slices for structure in structures),
        **placing,
        **identity(),
    )


def _spacing(stack: Stack, indices: Sequence[int]) -> float:
    """Between the scan's slices. Where that varies, it is the finest between the first frame and the last."""
    if stack.even:
        return float(stack.planes[1] - stack.planes[0])
    gaps, first, last = np.diff(stack.depths), indices[0], indices[-1]
    return float(gaps[first:last].min() if first < last else gaps[max(first - 1, 0) : first + 1].mean())


def _complete_geometry(source: Dataset, index: int, spacing: float) -> None:
    """highdicom needs a slice thickness, and looks for an enhanced image's plane only among its shared groups.

    It would copy a false spacing from the source, or else take the distance between the frames that are not empty.
    """
    groups = {name: macro(source, index, name) for name in ("PixelMeasuresSequence", "PlaneOrientationSequence")}
    measures = groups["PixelMeasuresSequence"]
    measures.SliceThickness = measures.get("SliceThickness") or f"{spacing:.6g}"
    measures.SpacingBetweenSlices = f"{spacing:.8g}"
    if measures is not source:
        source.SharedFunctionalGroupsSequence = [item(**{name: [group] for name, group in groups.items()})]


def _pixels(structures: Sequence[CodedMask], indices: Sequence[int], shape: tuple[int, int]) -> np.ndarray:
    """(frame, row, column) segment numbers or, only if segments overlap, the far larger stack of their masks."""
    numbers = np.zeros((len(indices), *shape[::-1]), np.min_scalar_type(len(structures)))
    masks = np.zeros((len(structures), *numbers.shape), bool)  # pages that are never touched cost nothing
    overlap = False
    for number, structure in enumerate(structures, start=1):
        columns, rows = structure.box
        for index, inside in structure.slices.items():
            region = (indices.index(index), rows, columns)
            overlap |= bool(numbers[region][inside.T].any())
            numbers[region][inside.T] = number
            masks[number - 1][region] = inside.T
    return np.moveaxis(masks, 0, -1) if overlap else numbers


def _describe(structure: CodedMask, number: int) -> hd.seg.SegmentDescription:
    code = structure.code
    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=structure.label,
        segmented_property_category=ANATOMICAL_STRUCTURE if code else TISSUE,
        segmented_property_type=hd.sr.CodedConcept(code.value, code.scheme, code.meaning) if code else TISSUE,
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "medcss", ARTIFICIAL_INTELLIGENCE, version("medcss")
        ),
        display_color=hd.color.CIELabColor.from_rgb(*structure.colour),
    )
