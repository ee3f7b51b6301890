"""A folder as a PACS or a planning system exports it: files at any depth, told by their content."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID, MediaStorageDirectoryStorage, RTDoseStorage

from medcss.errors import DataError
from medcss.io.case import Annotation, Case, Lost, Scan, Unreadable
from medcss.io.dicom.drawings import LABEL_CLASSES, Drawing, DrawnLabels, Source, read_drawings
from medcss.io.dicom.frames import Frame, is_placed, nested, open_dataset, raw, read_frames
from medcss.io.dicom.pictures import DicomPicture, PictureFrame
from medcss.io.dicom.series import DicomScan, Series
from medcss.io.dicom.splitting import in_one_plane, volumes_of, with_cines_joined
from medcss.io.guards import notice, reading
from medcss.io.names import fold, listed
from medcss.io.walk import mention_unread, walk

SCANS = (DicomScan, DicomPicture)
SLICE_CLASSES = (
    *("CT Image Storage", "MR Image Storage", "PET Image Storage", "Emission Tomography Image Storage"),
    *("3D Craniofacial Image Storage", "3D Angiographic Image Storage", "Tomosynthesis Image Storage"),
)
"""The ends of the names of the classes whose frames must say where they lie."""
PICTURE_MODALITIES = ("CR", "DX", "MG", "IO", "PX", "RG", "XA", "RF", "US", "IVUS", "ES", "OP", "XC", "DMS", "GM")
HEADLESS_STARTS = (b"\2\0\0\0", *(bytes([8, 0, element, 0]) for element in (0x00, 0x05, 0x08, 0x12, 0x16)))
"""The first tag of a file without the preamble, as older planning systems write it."""


@dataclass
class DicomExport:
    with_labels: bool
    series: dict[tuple[str, str], Series] = field(default_factory=dict)
    pictures: list[DicomPicture] = field(default_factory=list)
    captures: list[DicomPicture] = field(default_factory=list)
    """Secondary captures of no 2-D modality. Beside any scan, they are screenshots."""
    drawings: list[Drawing] = field(default_factory=list)
    bad_slices: list[Unreadable] = field(default_factory=list)
    bad_pictures: list[Unreadable] = field(default_factory=list)
    bad_labels: list[Unreadable] = field(default_factory=list)
    unread: dict[str, list[Path]] = field(default_factory=dict)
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
            kind = stated_class(path)
            if kind in LABEL_CLASSES:
                self.bad_labels.append(Unreadable(path, str(error)))
            elif not kind or kind.name.endswith(SLICE_CLASSES):
                self.bad_slices.append(Unreadable(path, str(error)))
            elif "Image" in kind.name:
                self.bad_pictures.append(Unreadable(path, str(error)))

    def _sort(self, path: Path, dataset: Dataset) -> None:
        kind = UID(raw(dataset, "SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID)
        image_type, is_slice = raw(dataset, "ImageType"), kind.name.endswith(SLICE_CLASSES)
        is_grey = dataset.get("SamplesPerPixel", 1) == 1
        if kind in LABEL_CLASSES:
            self.drawings += read_drawings(path, dataset) if self.with_labels else []
        elif kind == RTDoseStorage or not ("Image" in kind.name or "Segment" in kind.name or "Rows" in dataset):
            return
        elif "LOCALIZER" in image_type or (is_slice and not is_grey):
            self.unread.setdefault("localisers or colour pictures", []).append(path)
        elif "MOSAIC" in image_type:
            raise DataError(f"{path}: a mosaic of slices in one picture. Export it as single slices, or as NIfTI.")
        elif is_slice or (is_grey and "Rows" in dataset and "SCREEN" not in image_type and is_placed(dataset)):
            frames = read_frames(path, dataset)
            self._series_of(path, dataset).frames += frames
        elif "Image" in kind.name and raw(dataset, "Modality") in PICTURE_MODALITIES:
            self.pictures.append(DicomPicture.of(path, dataset, self._series_of(path, dataset)))
        elif "Secondary Capture" in kind.name and int(raw(dataset, "NumberOfFrames") or 1) == 1:
            self.captures.append(DicomPicture.of(path, dataset, self._series_of(path, dataset)))
        else:
            self.unread.setdefault(kind.name, []).append(path)

    def _series_of(self, path: Path, dataset: Dataset) -> Series:
        key = (raw(dataset, "SeriesInstanceUID") or str(path.parent), raw(dataset, "PatientID"))
        if key not in self.series:
            self.series[key] = Series.of(dataset)
        return self.series[key]

    def scans(self) -> dict[Source, str]:
        """Each volume, picture and clip, with its name. Single slices and captures count only if there is no other."""
        volumes: dict[Source, str] = {}
        pictures, slices = list(self.pictures), []
        for series in with_cines_joined(series for series in self.series.values() if series.frames):
            for suffix, frames in volumes_of(series):
                if not (in_time := in_one_plane(frames)):
                    scan = DicomScan(series, frames, _problems_beside(frames, self.bad_slices))
                    volumes[scan] = _name(series) + suffix
                elif len(in_time) > 1:
                    pictures.append(_picture(series, in_time))
                else:
                    slices.append(_picture(series, in_time))
        if volumes or pictures or self.bad_slices:
            for single in slices:
                notice(f"{single.files[0]}: left out, as a single slice that forms no volume with others")
            for capture in self.captures:
                self.unread.setdefault("Secondary Capture Image Storage", []).append(capture.files[0])
        else:
            pictures = slices + self.captures
        return volumes | _named_pictures(pictures)


def export_cases(root: Path, files: Iterable[Path], *, with_labels: bool) -> list[Case]:
    """One case for each scan in these files under `root`, named by patient ID, modality and series number.

    If `root` is a DICOMDIR, the files are those that it lists.
    """
    export = DicomExport(with_labels)
    for path in files_at(root, files):
        export.add(path)
    names = export.scans()
    has_volumes = any(isinstance(scan, DicomScan) for scan in names)
    if has_volumes and export.bad_pictures:
        export.unread["damaged pictures"] = [file.path for file in export.bad_pictures]
    if export.unread:
        kinds = listed(f"{kind} ({len(paths)}, such as {paths[0].name})" for kind, paths in export.unread.items())
        notice(f"{root}: left out DICOM of kinds that medcss does not segment: {kinds}")
    mention_unread(root if root.is_dir() or root in export.others else root.parent, export.others)
    if with_labels:
        names = dict(_with_labelled_frames_apart(names, export.drawings))
    annotations = match_labels(export, list(names)) if with_labels and names else {}
    cases = [Case(name, scan.series.patient, scan, tuple(annotations.get(scan, ()))) for scan, name in names.items()]
    claimed = {problem for scan in names if isinstance(scan, DicomScan) for problem in scan.problems}
    lost = {file.path.parent: file for file in reversed(export.bad_slices) if file.problem not in claimed}
    lost |= {} if has_volumes else {file.path: file for file in export.bad_pictures}
    return cases + [Case(place.name, str(place), Lost((f.path,), f.problem), (f,)) for place, f in lost.items()]


def listed_scan(paths: Sequence[Path]) -> Scan:
    """The scan whose channels are the series at `paths`, one at each, on the grid of the first."""
    scans = []
    for path in paths:
        cases = export_cases(path, walk(path), with_labels=False)
        if len(cases) != 1:
            return Lost((path,), f"{path}: holds {len(cases)} DICOM scans. Give each a folder of its own.")
        if len(paths) == 1 or isinstance(cases[0].scan, Lost):
            return cases[0].scan
        if not isinstance(scan := cases[0].scan, DicomScan):
            return Lost((path,), f"{path}: is a 2-D image, and only volumes are joined as channels. Give it alone.")
        scans.append(scan)
    if len({scan.series.frame_of_reference for scan in scans} - {""}) > 1:
        problem = "their frames of reference differ, so their positions do not compare. Register them first."
        return Lost(tuple(paths), f"{listed(paths)}: {problem}")
    return replace(scans[0], channels=tuple(scans))


def listed_labels(path: Path, scan: Scan, annotated: Sequence[str] | None = None) -> tuple[Annotation, ...]:
    """The labels that an RTSTRUCT or SEG has on any channel of a `listed_scan`: all, or only the `annotated`."""
    if not isinstance(scan, SCANS):
        return (Unreadable(path, f"{path}: has no DICOM scan that can be read to lie on. List its series."),)
    export = DicomExport(with_labels=True)
    export.add(path)
    channels: Sequence[Source] = scan.channels if isinstance(scan, DicomScan) and scan.channels else [scan]
    found = [labels for own in match_labels(export, channels).values() for labels in own]

    def placed(labels: DrawnLabels) -> DrawnLabels:
        names = [name for name in labels.names if annotated is None or fold(name) in map(fold, annotated)]
        return replace(labels.only(names), is_on_other_channel=labels.scan is not channels[0])

    problem = f"{path}: is no RTSTRUCT or SEG with labels on {scan.files[0].parent}. List those that were drawn on it."
    return tuple(placed(own) if isinstance(own, DrawnLabels) else own for own in found) or (Unreadable(path, problem),)


def files_at(root: Path, files: Iterable[Path]) -> Iterable[Path]:
    """`files`, or those that `root` lists if it is a DICOMDIR. A mounted disc may show them in lower case."""
    if not root.is_file() or stated_class(root) != MediaStorageDirectoryStorage:
        return files
    with reading(root, "a DICOMDIR"):
        records = nested([open_dataset(root)], "DirectoryRecord")
        names = {raw(record, "ReferencedFileID").replace("\\", "/").casefold() for record in records} - {""}
    present = {path.relative_to(root.parent).as_posix().casefold(): path for path in walk(root.parent)}
    if missing := sorted(names - present.keys()):
        notice(f"{root}: lists {len(missing)} file(s) that are not there, such as {missing[0].upper()}")
    return [path for name, path in present.items() if name in names]


def is_dicom(path: Path) -> bool:
    """By content. What is only named like a slice may be one that was cut short, so it is an error."""
    with path.open("rb") as file:
        start = file.read(132)
    found = start[128:] == b"DICM" or start.startswith(HEADLESS_STARTS)
    cut_in_preamble = len(start) < 132 and not any(start) and path.name[-1].isdigit()
    if not found and (cut_in_preamble or path.suffix.lower() in (".dcm", ".ima")):
        raise ValueError("no DICOM header")
    return found


def stated_class(path: Path) -> UID | None:
    """What the file's first bytes say that it is, even if the rest is damaged."""
    try:
        with reading(path, "DICOM"):
            kind = read_file_meta_info(path).MediaStorageSOPClassUID
            return kind if kind.keyword else None
    except DataError:
        return None


def closest(path: Path, scans: Sequence[Source]) -> Source:
    """The scan that shares most folders with a file."""
    return max(scans, key=lambda scan: len(os.path.commonpath([path, scan.files[0]])))


def _name(series: Series) -> str:
    return f"{series.patient}_{series.modality}{series.number}"


def _picture(series: Series, frames: Sequence[Frame]) -> DicomPicture:
    return DicomPicture(
        series, tuple(PictureFrame(frame.path, frame.uid, frame.index) for frame in frames), frames[0].shape
    )


def _named_pictures(pictures: Sequence[DicomPicture]) -> dict[Source, str]:
    """Where a series has several, each takes its file's name too. Copies are one."""
    unique: dict[object, DicomPicture] = {}
    for picture in pictures:
        unique.setdefault(picture.planes[0].uid or picture.files, picture)
    counts = Counter(picture.series for picture in unique.values())
    return {
        picture: _name(picture.series) + (f"_{_stem(picture.files[0])}" if counts[picture.series] > 1 else "")
        for picture in unique.values()
    }


def _stem(path: Path) -> str:
    return path.stem if path.suffix[1:].isalpha() else path.name


def _with_labelled_frames_apart(names: dict[Source, str], drawings: Sequence[Drawing]) -> Iterator[tuple[Source, str]]:
    """In place of a clip, each of its frames that has labels. The others are unlabelled, not empty."""
    named = {source for drawing in drawings for roi in drawing.rois for source in roi.sources}
    for scan, name in names.items():
        frames = scan.frames() if isinstance(scan, DicomPicture) and len(scan.planes) > 1 else []
        labelled = [(frame, f"{name}_frame{n}") for n, frame in enumerate(frames, start=1) if frame.references & named]
        yield from labelled
        if not labelled:
            yield scan, name


def _problems_beside(frames: Sequence[Frame], bad: Sequence[Unreadable]) -> list[str]:
    folders = {frame.path.parent for frame in frames} if bad else set()
    return [file.problem for file in bad if file.path.parent in folders]


def match_labels(export: DicomExport, scans: Sequence[Source]) -> dict[Source, list[Annotation]]:
    """For each scan, the labels of an export that were drawn on it."""
    matched: dict[Source, list[Annotation]] = {scan: [] for scan in scans}
    by_uid = defaultdict(list)
    for number, scan in enumerate(scans if export.drawings else ()):
        for uid in {*scan.series_uids, scan.series.frame_of_reference, *(uid for uid, _ in scan.references)} - {""}:
            by_uid[uid].append(number)
    for drawing in export.drawings:
        related = sorted({number for uid in drawing.uids for number in by_uid.get(uid, ())})
        for part, fitting in drawing.parts([scans[number] for number in related]):
            on_frames = all(isinstance(scan, DicomPicture) and len(scan.planes) == 1 for scan in fitting)
            if not fitting:
                part.mention_unmatched()
            elif (len(fitting) == 1 and isinstance(fitting[0], DicomScan)) or (
                on_frames and (len(fitting) == 1 or all(roi.sources for roi in part.rois))
            ):
                for scan in fitting:
                    matched[scan].append(DrawnLabels(part, scan))
            else:
                what = f"{len(fitting)} volumes" if isinstance(fitting[0], DicomScan) else "several frames"
                problem = f"{drawing.path}: fits {what}. Export it with only the one it was drawn on."
                matched[fitting[0]].append(Unreadable(drawing.path, problem))
    for file in export.bad_labels:
        matched[closest(file.path, scans)].append(file)
    return matched
