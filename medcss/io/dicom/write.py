"""Writing a result as SEG or RTSTRUCT."""

from collections.abc import Mapping
from pathlib import Path

from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.io.case import Scan
from medcss.io.dicom import append, results, write_rtstruct, write_seg
from medcss.io.dicom.pictures import DicomPicture
from medcss.io.dicom.series import DicomScan
from medcss.io.guards import notice, reading
from medcss.io.library_warnings import hiding_warnings
from medcss.io.style import Style
from medcss.io.volume import Segmentation


def write_result(
    path: Path,
    segmentation: Segmentation,
    scan: Scan,
    format: str,
    styles: Mapping[str, Style],
    *,
    keep_empty_frames: bool,
) -> None:
    """Write "seg" or "rtstruct" on the slices of a DICOM `scan`. An RTSTRUCT extends the scan's `structure_set`."""
    with reading(scan.files[0], f"a source that a {format.upper()} can refer to"):
        if isinstance(scan, DicomScan):
            if not scan.series.frame_of_reference:
                notice(
                    f"{path}: its series has no FrameOfReferenceUID, so one is made up; some systems will not pair them"
                )
            structures = results.structures_of(segmentation, scan.stack, styles)
            if format == "seg":
                dataset = write_seg.build(structures, scan.stack, keep_empty_frames=keep_empty_frames)
            elif scan.structure_set:
                dataset = append.build(structures, scan.stack, scan.structure_set)
            else:
                dataset = write_rtstruct.build(structures, scan.stack)
        elif isinstance(scan, DicomPicture) and format == "seg" and len(scan.planes) == 1:
            structures = results.structures_of(segmentation, None, styles)
            dataset = write_seg.build_on_picture(structures, scan, keep_empty_frames=keep_empty_frames)
        else:
            raise DataError(
                f"{scan.files[0]}: an RTSTRUCT needs a DICOM volume, and a SEG a volume or a single picture. "
                "Choose --format nifti."
            )
        results.decode_text(dataset)
    with atomic_path(path) as draft, hiding_warnings():
        dataset.save_as(draft, enforce_file_format=True)
