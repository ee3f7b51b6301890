"""Labels in DICOM, whether RTSTRUCT or SEG, and the scan that each belongs to."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage, SegmentationStorage

from medcss.errors import DataError
from medcss.io.channels import resample_onto
from medcss.io.checksum import stamp_of_slices
from medcss.io.dicom import rtstruct, seg
from medcss.io.dicom.frames import Reference, nested, open_dataset, raw, references
from medcss.io.dicom.pictures import DicomPicture
from medcss.io.dicom.provenance import Provenance, appended_stamp
from medcss.io.dicom.roi import Roi
from medcss.io.dicom.series import DicomScan
from medcss.io.guards import notice, reading, report_cut, without_notices
from medcss.io.names import listed
from medcss.io.volume import Labels, Mask, Volume

LABEL_MAP_SEGMENTATION = "1.2.840.10008.5.1.4.1.1.66.7"
LABEL_CLASSES = (RTStructureSetStorage, SegmentationStorage, LABEL_MAP_SEGMENTATION)

Source = DicomScan | DicomPicture
AnySource = TypeVar("AnySource", bound=Source)


@dataclass(frozen=True, eq=False)
class Drawing:
    """What a file says of its labels in one frame of reference, before its voxels or contours are read."""

    path: Path
    is_rtstruct: bool
    rois: tuple[Roi, ...]
    series: frozenset[str]
    sources: frozenset[Reference]
    """The images that the file names for all its structures."""
    frame_of_reference: str
    provenance: Provenance

    @property
    def uids(self) -> set[str]:
        """Of everything that it names."""
        sources = self.sources.union(*(roi.sources for roi in self.rois))
        return {self.frame_of_reference, *self.series, *(uid for uid, _ in sources)}

    def parts(self, scans: Sequence[AnySource]) -> list[tuple[Self, list[AnySource]]]:
        """Its structures, grouped by the scans that fit them best. There may be none of those, or several.

        A structure goes by the images that it names itself, else by those that the file names, else by the file's
        series, else by frame of reference.
        """
        named = [scan for scan in scans if scan.series_uids & self.series]
        framed = [scan for scan in scans if scan.series.frame_of_reference == self.frame_of_reference != ""]
        pool = list(dict.fromkeys(named + framed)) if self.frame_of_reference else scans
        sliced = _most_named(self.sources, named) or _most_named(self.sources, pool)
        own = {roi: _most_named(roi.sources, pool) for roi in self.rois}
        is_traced = any(own.values())
        if len(framed) == 1 and not (named or sliced or is_traced):
            notice(f"{self.path}: its series and slice UIDs match nothing; matched by frame of reference and position")
        if self.frame_of_reference and any(scan.series.frame_of_reference and scan not in framed for scan in named):
            notice(f"{self.path}: names its series, but another frame of reference; placed by position, so check it")
        shared = sliced or named or framed
        groups: dict[tuple[AnySource, ...], list[Roi]] = {}
        for roi, fitting in own.items():
            # Where other UIDs do match, those that match nothing are of a series that is not here.
            is_elsewhere = roi.sources and (is_traced or (sliced and roi.sources & self.sources))
            groups.setdefault(tuple(fitting or ([] if is_elsewhere else shared)), []).append(roi)
        return [(replace(self, rois=tuple(rois)), list(fit)) for fit, rois in groups.items()] or [(self, shared)]

    def candidates(self, scans: Sequence[AnySource]) -> list[AnySource]:
        """The scans that any of its structures fits."""
        return list(dict.fromkeys(scan for _, fitting in self.parts(scans) for scan in fitting))

    def mention_unmatched(self) -> None:
        names = listed(f"'{roi.name}'" for roi in self.rois)
        notice(f"{self.path}: {names} left out, as no series here has their images, series UID or frame of reference")

    def on(self, scan: Source) -> "DrawnLabels":
        """Those of its structures that belong on one scan."""
        with without_notices():
            parts = self.parts([scan])
        for part, fitting in parts:
            if not fitting:
                part.mention_unmatched()
        return DrawnLabels(replace(self, rois=tuple(roi for part, fit in parts if fit for roi in part.rois)), scan)


def _most_named(sources: frozenset[Reference], scans: Sequence[AnySource]) -> list[AnySource]:
    counts = {scan: len(sources & scan.references) for scan in scans}
    most = max(counts.values(), default=0)
    return [scan for scan, count in counts.items() if count == most > 0]


@dataclass(frozen=True, eq=False)
class DrawnLabels:
    drawing: Drawing
    scan: Source
    is_on_other_channel: bool = False
    """Whether `scan` is a channel of its case, but not the one on whose grid the case lies."""

    @property
    def path(self) -> Path:
        return self.drawing.path

    @property
    def names(self) -> Sequence[str]:
        return list(dict.fromkeys(roi.name for roi in self.drawing.rois))

    def only(self, names: Collection[str]) -> Self:
        rois = tuple(roi for roi in self.drawing.rois if roi.name in names)
        return replace(self, drawing=replace(self.drawing, rois=rois))

    @cached_property
    def digest(self) -> str:
        """The same for copies of the labels, also under other UIDs and dates."""
        content = rtstruct.content if self.drawing.is_rtstruct else seg.content
        sha = hashlib.sha256()
        with reading(self.path, "RTSTRUCT or SEG"):
            dataset = open_dataset(self.path)
            for roi in sorted(self.drawing.rois, key=lambda roi: roi.name):
                sha.update(repr(roi.name).encode() + content(dataset, roi.number))
        return sha.hexdigest()

    def read(self, image: Volume, names: Sequence[str]) -> Labels:
        with reading(self.path, "RTSTRUCT or SEG"):
            dataset = open_dataset(self.path)
            return Labels({name: self._mask(dataset, name, image) for name in self.names if name in names})

    def is_unreviewed(self) -> bool:
        provenance = self.drawing.provenance
        if provenance.approved or provenance.stamp is None:
            return provenance.says_unreviewed and not provenance.approved
        with reading(self.path, "RTSTRUCT or SEG"):
            dataset = open_dataset(self.path)
            pixels = {
                name: {index: np.argwhere(inside) for index, inside in self._slices(dataset, name)[0].items()}
                for name in self.names
            }
        return stamp_of_slices(pixels) == provenance.stamp

    def _mask(self, dataset: Dataset, name: str, image: Volume) -> Mask:
        slices, beyond = self._slices(dataset, name)
        where = f"{self.path}: '{name}'"
        if beyond:
            report_cut(where, " and ".join(sorted(beyond)), is_left=bool(slices))
        is_drawn = any(roi.name == name and not roi.is_empty for roi in self.drawing.rois)
        if self.drawing.is_rtstruct and is_drawn and not slices:
            notice(f"{where} is too small to hold the centre of a voxel, so it is read as empty")
        if isinstance(self.scan, DicomPicture):
            return Mask.of(slices[0][..., None] if slices else np.zeros(image.shape, bool))
        mask = self.scan.stack.to_grid(slices)
        return _resampled(where, mask, self.scan, image) if self.is_on_other_channel else mask

    def _slices(self, dataset: Dataset, name: str) -> tuple[dict[int, np.ndarray], set[str]]:
        """Of all the ROIs that have this very name."""
        numbers, where = [roi.number for roi in self.drawing.rois if roi.name == name], f"{self.path}: '{name}'"
        if len(numbers) > 1:
            notice(f"{where} is the name of the numbers {listed(numbers)}; they are joined")
        joined: dict[int, np.ndarray] = {}
        beyond: set[str] = set()
        for number in numbers:
            if isinstance(self.scan, DicomScan):
                read_slices = rtstruct.read_slices if self.drawing.is_rtstruct else seg.read_slices
                slices, borders = read_slices(where, self.path, dataset, number, self.scan.stack)
                beyond |= borders
            elif self.drawing.is_rtstruct:
                raise DataError(f"{where} is drawn on a single slice. Export the whole series, or the labels as SEG.")
            else:
                slices = seg.read_picture(where, self.path, dataset, number, self.scan)
            joined |= {index: joined.get(index, False) | inside for index, inside in slices.items()}
        return joined, beyond


def _resampled(where: str, mask: Mask, scan: DicomScan, image: Volume) -> Mask:
    with without_notices():
        moved = Mask.of(resample_onto(Volume(mask.full(), scan.stack.affine), image, where)[0] >= 0.5)
    if mask.voxels and not moved.voxels:
        report_cut(where, "", is_left=False)
    notice(f"{where} was drawn on series {scan.series.number}, and is brought onto the grid of its case")
    return moved


def read_drawings(path: Path, dataset: Dataset) -> list[Drawing]:
    """One for each frame of reference that the file has structures in. What medcss appended is apart from the rest."""
    if raw(dataset, "SOPClassUID") != RTStructureSetStorage:
        series = nested([dataset], "ReferencedSeries")
        sources = references(nested(series, "ReferencedInstance") + nested([dataset], "SourceImage"))
        frame = raw(dataset, "FrameOfReferenceUID")
        return [Drawing(path, False, tuple(seg.rois(dataset)), _uids(series), sources, frame, Provenance.of(dataset))]
    closed = {roi.number: roi for roi in rtstruct.rois(path, dataset)}
    [first, *_] = nested([dataset], "ReferencedFrameOfReference") or [dataset]
    groups: dict[tuple[str, str | None], list[Roi]] = {}
    for item in dataset.StructureSetROISequence:
        frame = raw(item, "ReferencedFrameOfReferenceUID") or raw(first, "FrameOfReferenceUID")
        if roi := closed.pop(int(item.ROINumber), None):
            groups.setdefault((frame, appended_stamp(item)), []).append(roi)
    frames = {frame for frame, stamp in groups if not stamp}
    return [
        _structure_set(path, dataset, frame, rois, stamp, is_only_frame=len(frames) <= 1)
        for (frame, stamp), rois in groups.items()
    ]


def outlines(path: Path, dataset: Dataset) -> list[Drawing]:
    """An RTSTRUCT without its structures, once for each frame of reference. It may have none that are drawn."""
    items = nested([dataset], "ReferencedFrameOfReference") or [dataset]
    frames = [raw(item, "FrameOfReferenceUID") for item in items]
    frames += [raw(roi, "ReferencedFrameOfReferenceUID") for roi in nested([dataset], "StructureSetROI")]
    return [_structure_set(path, dataset, frame, (), None, is_only_frame=False) for frame in dict.fromkeys(frames)]


def _structure_set(
    path: Path, dataset: Dataset, frame: str, rois: Iterable[Roi], stamp: str | None, *, is_only_frame: bool
) -> Drawing:
    referenced = nested([dataset], "ReferencedFrameOfReference")
    own = [item for item in referenced if raw(item, "FrameOfReferenceUID") == frame]
    if is_only_frame and len(referenced) == 1:
        own = referenced  # an anonymiser may have replaced the UID in only one of its two places
    series = nested(own, "RTReferencedStudy", "RTReferencedSeries")
    sources = references(nested(series, "ContourImage"))
    return Drawing(path, True, tuple(rois), _uids(series), sources, frame, Provenance.of(dataset, stamp))


def _uids(series: Sequence[Dataset]) -> frozenset[str]:
    return frozenset(raw(item, "SeriesInstanceUID") for item in series) - {""}
