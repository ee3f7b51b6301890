"""Labels in DICOM, whether RTSTRUCT or SEG, and the scan that each belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage, SegmentationStorage

from medcss.errors import DataError
from medcss.io.dicom import rtstruct, seg
from medcss.io.dicom.frames import open_dataset, raw
from medcss.io.dicom.series import DicomScan
from medcss.io.guards import notice, reading
from medcss.io.volume import Labels, Volume

LABEL_MAP_SEGMENTATION = "1.2.840.10008.5.1.4.1.1.66.7"
LABEL_CLASSES = (RTStructureSetStorage, SegmentationStorage, LABEL_MAP_SEGMENTATION)


@dataclass(frozen=True, eq=False)
class Drawing:
    """What a file of labels says before its voxels or contours are read."""

    path: Path
    is_rtstruct: bool
    structures: dict[int, str]
    """By ROI or segment number."""
    series: frozenset[str]
    slices: frozenset[str]
    frames_of_reference: frozenset[str]

    def candidates(self, scans: Sequence[DicomScan]) -> list[DicomScan]:
        """The scans that fit best: by the slices it names, else by their series, else by frame of reference."""
        named = [scan for scan in scans if scan.series.uid in self.series]
        placed = named or [scan for scan in scans if scan.series.frame_of_reference in self.frames_of_reference]
        sliced = [scan for scan in placed if any(frame.uid in self.slices for frame in scan.frames)]
        if len(placed) == 1 and not named and not sliced:
            notice(f"{self.path}: its series and slice UIDs match nothing; matched by frame of reference and position")
        return sliced or placed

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
        stack = self.scan.stack
        read_slices = rtstruct.read_slices if self.drawing.is_rtstruct else seg.read_slices
        masks = {}
        with reading(self.path, "RTSTRUCT or SEG"):
            dataset = open_dataset(self.path)
            for number, name in self.drawing.structures.items():
                if name in names:
                    where = f"{self.path}: '{name}'"
                    slices, beyond = read_slices(where, self.path, dataset, number, stack)
                    masks[name] = stack.to_grid(slices)
                    if beyond and not slices:
                        raise DataError(f"{where} lies wholly outside the scan. Export the series it was drawn on.")
                    if beyond:
                        notice(f"{where} goes on beyond the end of the scan, and is cut there")
        return Labels(masks)


def read_drawing(path: Path, dataset: Dataset) -> Drawing:
    is_rtstruct = raw(dataset, "SOPClassUID") == RTStructureSetStorage
    if is_rtstruct:
        structures, places = rtstruct.structures(dataset), list(dataset.StructureSetROISequence)
        series = _nested([dataset], "ReferencedFrameOfReference", "RTReferencedStudy", "RTReferencedSeries")
        frames_of_reference = _uids(places, "ReferencedFrameOfReferenceUID")
    else:
        structures, series = seg.structures(dataset), _nested([dataset], "ReferencedSeries")
        frames_of_reference = _uids([dataset], "FrameOfReferenceUID")
    slices = _uids(_nested(series, "ContourImage" if is_rtstruct else "ReferencedInstance"), "ReferencedSOPInstanceUID")
    return Drawing(path, is_rtstruct, structures, _uids(series, "SeriesInstanceUID"), slices, frames_of_reference)


def _nested(items: list[Dataset], *sequences: str) -> list[Dataset]:
    for name in sequences:
        items = [inner for item in items for inner in item.get(f"{name}Sequence") or ()]
    return items


def _uids(items: Sequence[Dataset], keyword: str) -> frozenset[str]:
    return frozenset(raw(item, keyword) for item in items) - {""}
