"""A folder as a PACS or a planning system exports it: files at any depth, told by their content."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID, RTDoseStorage

from medcss.errors import DataError
from medcss.io.case import Annotation, Case, Lost, Unreadable
from medcss.io.dicom.drawings import LABEL_CLASSES, Drawing, read_drawings
from medcss.io.dicom.frames import Frame, open_dataset, patient_of, raw, read_frames
from medcss.io.dicom.series import DicomScan, Series, volumes_of
from medcss.io.guards import notice, reading
from medcss.io.names import listed
from medcss.io.walk import mention_unread

SCAN_CLASSES = ("CT Image Storage", "MR Image Storage", "PET Image Storage", "Emission Tomography Image Storage")
HEADLESS_STARTS = (b"\2\0\0\0", *(bytes([8, 0, element, 0]) for element in (0x00, 0x05, 0x08, 0x12, 0x16)))
"""The first tag of a file without the preamble, as older planning systems write it."""


@dataclass
class DicomExport:
    with_labels: bool
    series: dict[tuple[str, str], Series] = field(default_factory=dict)
    drawings: list[Drawing] = field(default_factory=list)
    bad_slices: list[Unreadable] = field(default_factory=list)
    bad_labels: list[Unreadable] = field(default_factory=list)
    pictures: dict[str, list[Path]] = field(default_factory=dict)
    """DICOM with pixels or labels that are not read, by kind."""
    others: list[Path] = field(default_factory=list)
    """What is not DICOM."""

    def add(self, path: Path) -> None:
        try:
            with reading(path, "DICOM"):
                if path.is_file() and is_dicom(path):
                    self._sort(path, open_dataset(path))
                else:
                    self.others.append(path)
        except DataError as error:
            kind = _stated_class(path)
            if kind in LABEL_CLASSES:
                self.bad_labels.append(Unreadable(path, str(error)))
            elif not kind or kind.name.endswith(SCAN_CLASSES):
                self.bad_slices.append(Unreadable(path, str(error)))
            elif "Image" in kind.name:
                self.pictures.setdefault(kind.name, []).append(path)

    def _sort(self, path: Path, dataset: Dataset) -> None:
        kind = UID(raw(dataset, "SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID)
        if kind in LABEL_CLASSES:
            self.drawings += read_drawings(path, dataset) if self.with_labels else []
        elif not kind.name.endswith(SCAN_CLASSES):
            if kind != RTDoseStorage and ("Rows" in dataset or "Image" in kind.name or "Segment" in kind.name):
                self.pictures.setdefault(kind.name, []).append(path)
        elif "LOCALIZER" in (image_type := raw(dataset, "ImageType")) or dataset.SamplesPerPixel != 1:
            self.pictures.setdefault("localisers or colour pictures", []).append(path)
        elif "MOSAIC" in image_type:
            raise DataError(f"{path}: a mosaic of slices in one picture. Export it as single slices, or as NIfTI.")
        else:
            frames = read_frames(path, dataset)
            self._series_of(path, dataset).frames += frames

    def _series_of(self, path: Path, dataset: Dataset) -> Series:
        uid = raw(dataset, "SeriesInstanceUID")
        key = (uid or str(path.parent), raw(dataset, "PatientID"))
        if key not in self.series:
            modality, number = raw(dataset, "Modality"), raw(dataset, "SeriesNumber")
            self.series[key] = Series(uid, patient_of(dataset), modality, number, raw(dataset, "FrameOfReferenceUID"))
        return self.series[key]


def export_cases(root: Path, files: Iterable[Path], *, with_labels: bool) -> list[Case]:
    """One case for each volume in these files under `root`, named by patient ID, modality and series number."""
    export = DicomExport(with_labels)
    for path in files:
        export.add(path)
    if export.pictures:
        kinds = listed(f"{kind} ({len(paths)}, such as {paths[0].name})" for kind, paths in export.pictures.items())
        notice(f"{root}: left out DICOM that is no CT, MR or PET slice, RTSTRUCT or SEG: {kinds}")
    mention_unread(root, export.others)
    names = {
        DicomScan(series, frames, _problems_beside(frames, export.bad_slices)): suffix
        for series in export.series.values()
        for suffix, frames in volumes_of(series)
    }
    annotations = _match(export, list(names)) if with_labels and names else {}
    cases = [
        Case(_name(scan.series) + suffix, scan.series.patient, scan, tuple(annotations.get(scan, ())))
        for scan, suffix in names.items()
    ]
    return cases + _lost_cases(export.bad_slices, list(names))


def is_dicom(path: Path) -> bool:
    """By content. What is only named like a slice may be one that was cut short, so it is an error."""
    with path.open("rb") as file:
        start = file.read(132)
    found = start[128:] == b"DICM" or start.startswith(HEADLESS_STARTS)
    cut_in_preamble = len(start) < 132 and not any(start) and path.name[-1].isdigit()
    if not found and (cut_in_preamble or path.suffix.lower() in (".dcm", ".ima")):
        raise ValueError("no DICOM header")
    return found


def _stated_class(path: Path) -> UID | None:
    try:
        with reading(path, "DICOM"):
            kind = read_file_meta_info(path).MediaStorageSOPClassUID
            return kind if kind.keyword else None
    except DataError:
        return None


def _name(series: Series) -> str:
    return f"{series.patient}_{series.modality}{series.number}"


def _problems_beside(frames: Sequence[Frame], bad: Sequence[Unreadable]) -> list[str]:
    folders = {frame.path.parent for frame in frames} if bad else set()
    return [file.problem for file in bad if file.path.parent in folders]


def _lost_cases(bad: Sequence[Unreadable], scans: Sequence[DicomScan]) -> list[Case]:
    """One failing case for each folder whose unreadable files belong to no other."""
    claimed = {problem for scan in scans for problem in scan.problems}
    lost = {file.path.parent: file for file in reversed(bad) if file.problem not in claimed}
    return [Case(folder.name, str(folder), Lost((f.path,), f.problem), (f,)) for folder, f in lost.items()]


def _match(export: DicomExport, scans: Sequence[DicomScan]) -> dict[DicomScan, list[Annotation]]:
    matched: dict[DicomScan, list[Annotation]] = {scan: [] for scan in scans}
    for drawing in export.drawings:
        candidates = drawing.candidates(scans)
        if not candidates:
            drawing.mention_unmatched()
        elif len(candidates) == 1:
            matched[candidates[0]].append(drawing.on(candidates[0]))
        else:
            problem = f"{drawing.path}: fits {len(candidates)} volumes. Export it with only the one it was drawn on."
            matched[candidates[0]].append(Unreadable(drawing.path, problem))
    for file in export.bad_labels:
        closest = max(scans, key=lambda scan: len(os.path.commonpath([file.path, scan.frames[0].path])))
        matched[closest].append(file)
    return matched
