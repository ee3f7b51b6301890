"""Building a structure set that holds an existing one's ROIs, untouched, and ours beside them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pydicom
from pydicom import Dataset

from medcss.io.dicom import write_rtstruct
from medcss.io.dicom.frames import nested, raw
from medcss.io.dicom.provenance import MAKER, SUFFIX
from medcss.io.dicom.results import CodedMask, decode_text, item
from medcss.io.dicom.stack import Stack
from medcss.io.guards import notice, reading
from medcss.io.names import fold, listed

ROI_SEQUENCES = ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence")
NOT_INHERITED = (
    *("ReviewDate", "ReviewTime", "ReviewerName", "DigitalSignaturesSequence", "MACParametersSequence"),
    *("SeriesDate", "SeriesTime", "InstanceCreatorUID", "StationName"),
)
"""They are true only of the existing file."""
LABEL_LENGTH, NAME_LENGTH = 16, 64


def build(structures: Sequence[CodedMask], stack: Stack, existing: Path) -> Dataset:
    """A new, unapproved instance in a new series, which names `existing` as its predecessor."""
    with reading(existing, "an RTSTRUCT"):
        base = pydicom.dcmread(existing, force=True)
        _freeze_contours(base)
        decode_text(base)
        structures = list(_beside(structures, base, existing))
        predecessor = item(ReferencedSOPClassUID=base.SOPClassUID, ReferencedSOPInstanceUID=base.SOPInstanceUID)
    dataset = write_rtstruct.build(structures, stack)
    for roi in dataset.StructureSetROISequence:
        roi.ROIGenerationDescription = dataset.StructureSetDescription
    del dataset.StructureSetDescription  # its checksum is of our ROIs alone
    for keyword in ROI_SEQUENCES:
        setattr(dataset, keyword, [*(base.get(keyword) or ()), *dataset.get(keyword)])
    dataset.ReferencedFrameOfReferenceSequence = _frames_of_reference(base, dataset)
    dataset.PredecessorStructureSetSequence = [predecessor]
    dataset.StructureSetLabel = _with_suffix(str(base.get("StructureSetLabel") or ""), f"+{MAKER}", LABEL_LENGTH)
    for element in base:
        if element.tag not in dataset and element.keyword not in NOT_INHERITED and element.tag.group > 2:
            dataset.add(element)
    return dataset


def _freeze_contours(base: Dataset) -> None:
    """Carry the points as bytes: as numbers they take a hundred times their size. An implicit VR shows no type."""
    for contour in nested([base], "ROIContour", "Contour"):
        if text := raw(contour, "ContourData"):
            contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode("latin-1"))


def _beside(structures: Iterable[CodedMask], base: Dataset, existing: Path) -> Iterator[CodedMask]:
    """Under numbers and names that the existing ROIs do not have. Planning systems refuse a name that comes twice."""
    rois = nested([base], "StructureSetROI")
    items = [*rois, *nested([base], "ROIContour"), *nested([base], "RTROIObservations")]
    used = [raw(own, keyword) for own in items for keyword in ("ROINumber", "ReferencedROINumber", "ObservationNumber")]
    last = max((int(number) for number in used if number), default=0)
    taken, renamed = {fold(str(roi.get("ROIName") or "")) for roi in rois}, []
    for number, structure in enumerate(structures, start=last + 1):
        suffixes = itertools.chain(("", SUFFIX), (f"{SUFFIX}{n}" for n in itertools.count(2)))
        names = (_with_suffix(structure.label, suffix, NAME_LENGTH) for suffix in suffixes)
        name = next(name for name in names if fold(name) not in taken)
        taken.add(fold(name))
        renamed += [f"'{name}'"] if name != structure.label else []
        yield replace(structure, label=name, value=number)
    if renamed:
        notice(f"{existing}: has ROIs of the same names, so ours are called {listed(renamed)}")


def _with_suffix(text: str, suffix: str, length: int) -> str:
    return text[: length - len(suffix)] + suffix


def _frames_of_reference(base: Dataset, ours: Dataset) -> list[Dataset]:
    """The existing references, and ours if they lack its series."""
    frames, [own] = nested([base], "ReferencedFrameOfReference"), ours.ReferencedFrameOfReferenceSequence
    same = [frame for frame in frames if raw(frame, "FrameOfReferenceUID") == own.FrameOfReferenceUID]
    if not same:
        return [*frames, own]
    named = {raw(series, "SeriesInstanceUID") for series in nested(same, "RTReferencedStudy", "RTReferencedSeries")}
    if not any(
        series.SeriesInstanceUID in named for series in nested([own], "RTReferencedStudy", "RTReferencedSeries")
    ):
        same[0].RTReferencedStudySequence = nested([same[0], own], "RTReferencedStudy")
    return frames
