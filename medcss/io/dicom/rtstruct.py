"""Reading RT Structure Sets."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from medcss.io.dicom.frames import numbers, raw
from medcss.io.dicom.polygons import fill
from medcss.io.dicom.stack import Stack

CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


def _contours(dataset: Dataset, number: int) -> list[Dataset]:
    return [
        contour
        for roi in dataset.ROIContourSequence
        if int(roi.ReferencedROINumber) == number
        for contour in roi.get("ContourSequence") or ()
        if raw(contour, "ContourGeometricType") in CLOSED
    ]


def structures(dataset: Dataset) -> dict[int, str]:
    """The ROIs that enclose something. One without contours is a template's line that nobody drew, so it is unknown."""
    rois = {int(roi.ROINumber): roi.get("ROIName") or f"ROI {roi.ROINumber}" for roi in dataset.StructureSetROISequence}
    return {number: str(name) for number, name in rois.items() if _contours(dataset, number)}


def read_slices(
    where: str, path: Path, dataset: Dataset, number: int, stack: Stack
) -> tuple[dict[int, np.ndarray], bool]:
    """One ROI on each frame that it reaches, and whether it goes beyond the scan."""
    polygons: dict[int | None, dict[bytes, np.ndarray]] = {}
    for contour in _contours(dataset, number):
        points = numbers(contour, "ContourData").reshape(-1, 3)
        if not np.isfinite(points).all():
            raise ValueError("a contour has points that are no numbers")
        if len(points) >= 3:
            # A contour that is there twice would cancel itself.
            polygons.setdefault(stack.locate(where, points), {})[points.tobytes()] = points
    slices = {}
    for index, contours in polygons.items():
        if index is not None:
            frame = stack.frames[index]
            to_pixels = np.linalg.pinv(frame.axes)
            slices[index] = fill([(points - frame.position) @ to_pixels for points in contours.values()], frame.shape)
    return slices, None in polygons
