"""Labels in DICOM, whether RTSTRUCT or SEG, and the scan that each belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage, SegmentationStorage

from medcss.io.checksum import stamp_of_slices
from medcss.io.dicom import rtstruct, seg
from medcss.io.dicom.frames import open_dataset, raw
from medcss.io.dicom.provenance import Provenance
from medcss.io.dicom.series import DicomScan
from medcss.io.guards import notice, reading, report_cut
from medcss.io.names import listed
from medcss.io.volume import Labels, Volume

LABEL_MAP_SEGMENTATION = "1.2.840.10008.5.1.4.1.1.66.7"
LABEL_CLASSES = (RTStructureSetStorage, SegmentationStorage, LABEL_MAP_SEGMENTATION)


@dataclass(frozen=True, eq=False)
class Drawing:
    """What a file says of its labels in one frame of reference, before its voxels or contours are read."""

    path: Path
    is_rtstruct: bool
    structures: dict[int, str]
    """By ROI or segment number."""
    series: frozenset[str]
    slices: frozenset[str]
    frame_of_reference: str
    provenance: Provenance

    def candidates(self, scans: Sequence[DicomScan]) -> list[DicomScan]:
        """The scans that fit best: by the slices it names, else by their series, else by frame of reference."""
        named = [scan for scan in scans if scan.series.uid in self.series]
        framed = [scan for scan in scans if scan.series.frame_of_reference == self.frame_of_reference != ""]
        placed = named or framed
        sliced = [scan for scan in placed if any(frame.uid in self.slices for frame in scan.frames)]
        if len(placed) == 1 and not named and not sliced:
            notice(f"{self.path}: its series and slice UIDs match nothing; matched by frame of reference and position")
        if self.frame_of_reference and any(scan.series.frame_of_reference and scan not in framed for scan in named):
            notice(f"{self.path}: names its series, but another frame of reference; placed by position, so check it")
        return sliced or placed

    def mention_unmatched(self) -> None:
        names = listed(f"'{name}'" for name in self.structures.values())
        notice(f"{self.path}: {names} left out, as no series here has their series UID or frame of reference")

    def on(self, scan: DicomScan) -> "DrawnLabels":
        return DrawnLabels(self, scan)


@dataclass(frozen=True, eq=False)
class DrawnLabels:
    drawing: Drawing
    scan: DicomScan

    @property
    def path(self) -> Path:
        return self.drawing.path

    @property
    def names(self) -> Sequence[str]:
        return list(self.drawing.structures.values())

    def read(self, image: Volume, names: Sequence[str]) -> Labels:
        masks = {}
        with reading(self.path, "RTSTRUCT or SEG"):
            dataset = open_dataset(self.path)
            for number, name in self.drawing.structures.items():
                if name in names:
                    slices, beyond = self._slices(dataset, number)
                    masks[name] = self.scan.stack.to_grid(slices)
                    where = f"{self.path}: '{name}'"
                    if beyond:
                        report_cut(where, " and ".join(sorted(beyond)), is_left=bool(slices))
                    if self.drawing.is_rtstruct and not slices:
                        notice(f"{where} is too small to hold the centre of a voxel, so it is read as empty")
        return Labels(masks)

    def is_unreviewed(self) -> bool:
        provenance = self.drawing.provenance
        if provenance.approved or provenance.stamp is None:
            return provenance.says_unreviewed and not provenance.approved
        with reading(self.path, "RTSTRUCT or SEG"):
            dataset = open_dataset(self.path)
            pixels = {
                name: {index: np.argwhere(inside) for index, inside in self._slices(dataset, number)[0].items()}
                for number, name in self.drawing.structures.items()
            }
        return stamp_of_slices(pixels) == provenance.stamp

    def _slices(self, dataset: Dataset, number: int) -> tuple[dict[int, np.ndarray], set[str]]:
        read_slices = rtstruct.read_slices if self.drawing.is_rtstruct else seg.read_slices
        where = f"{self.path}: '{self.drawing.structures[number]}'"
        return read_slices(where, self.path, dataset, number, self.scan.stack)


def read_drawings(path: Path, dataset: Dataset) -> list[Drawing]:
    """One for each frame of reference that the file has structures in."""
    provenance = Provenance.of(dataset)
    if raw(dataset, "SOPClassUID") != RTStructureSetStorage:
        series = _nested([dataset], "ReferencedSeries")
        references = _references(series, "ReferencedInstance")
        frame = raw(dataset, "FrameOfReferenceUID")
        return [Drawing(path, False, seg.structures(dataset), *references, frame, provenance)]
    referenced = _nested([dataset], "ReferencedFrameOfReference")
    groups = _by_frame_of_reference(dataset, rtstruct.structures(path, dataset), referenced)
    drawings = []
    for frame, structures in groups.items():
        own = [item for item in referenced if raw(item, "FrameOfReferenceUID") == frame]
        if len(groups) == len(referenced) == 1:
            own = referenced  # an anonymiser may have replaced the UID in only one of its two places
        references = _references(_nested(own, "RTReferencedStudy", "RTReferencedSeries"), "ContourImage")
        drawings.append(Drawing(path, True, structures, *references, frame, provenance))
    return drawings


def _by_frame_of_reference(
    dataset: Dataset, structures: dict[int, str], referenced: Sequence[Dataset]
) -> dict[str, dict[int, str]]:
    default = raw(referenced[0] if referenced else dataset, "FrameOfReferenceUID")
    groups: dict[str, dict[int, str]] = {}
    for roi in dataset.StructureSetROISequence:
        number, frame = int(roi.ROINumber), raw(roi, "ReferencedFrameOfReferenceUID") or default
        if number in structures:
            groups.setdefault(frame, {})[number] = structures[number]
    return groups


def _references(series: list[Dataset], sequence: str) -> tuple[frozenset[str], frozenset[str]]:
    """The UIDs of the series, and of their slices."""
    return _uids(series, "SeriesInstanceUID"), _uids(_nested(series, sequence), "ReferencedSOPInstanceUID")


def _nested(items: list[Dataset], *sequences: str) -> list[Dataset]:
    for name in sequences:
        items = [inner for item in items for inner in item.get(f"{name}Sequence") or ()]
    return items


def _uids(items: Sequence[Dataset], keyword: str) -> frozenset[str]:
    return frozenset(raw(item, keyword) for item in items) - {""}
