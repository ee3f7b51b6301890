"""Reading RT Structure Sets."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from medcss.io.dicom.frames import nested, numbers, raw, references
from medcss.io.dicom.polygons import ON_PATH, fill, fill_xor
from medcss.io.dicom.provenance import is_own_roi
from medcss.io.dicom.roi import Roi
from medcss.io.dicom.stack import Stack
from medcss.io.guards import notice
from medcss.io.names import listed

XOR = "CLOSEDPLANAR_XOR"
CLOSED = ("CLOSED_PLANAR", "INTERPOLATED_PLANAR", XOR)
"""The second is not in the standard. Some planning systems give it to the contours that they filled in."""


def _contours(dataset: Dataset, number: int) -> list[Dataset]:
    return [
        contour
        for roi in dataset.ROIContourSequence
        if int(roi.ReferencedROINumber) == number
        for contour in roi.get("ContourSequence") or ()
    ]


def _kind(contour: Dataset) -> str:
    return raw(contour, "ContourGeometricType").upper()


def _points(contour: Dataset) -> np.ndarray:
    points = numbers(contour, "ContourData").reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("a contour has points that are no numbers")
    return points


def _is_closed(contour: Dataset) -> bool:
    if _kind(contour) == "OPEN_PLANAR":
        points = _points(contour)
        return len(points) > 3 and np.array_equal(points[0], points[-1])
    return _kind(contour) in CLOSED


def rois(path: Path, dataset: Dataset) -> list[Roi]:
    """The ROIs that enclose something, and medcss's own empty ones: it found nothing, or a reviewer erased it.

    Any other without contours is a template's line that nobody drew, so it is unknown.
    """
    kinds = {raw(own, "ReferencedROINumber"): own for own in nested([dataset], "RTROIObservations")}
    displays = {raw(own, "ReferencedROINumber"): own for own in dataset.ROIContourSequence}
    closed, unclosed = [], []
    for roi in dataset.StructureSetROISequence:
        number, key = int(roi.ROINumber), raw(roi, "ROINumber")
        name, contours = str(roi.get("ROIName") or f"ROI {number}"), _contours(dataset, number)
        others = [_kind(contour) for contour in contours if not _is_closed(contour)]
        if len(others) < len(contours) or (not contours and is_own_roi(dataset, roi)):
            kind = raw(kinds.get(key, Dataset()), "RTROIInterpretedType").upper()
            sources = references(nested(contours, "ContourImage"))
            colour = _colour(displays.get(key, Dataset()))
            closed.append(Roi(number, name, sources, colour, kind, is_empty=not contours))
        unclosed += [f"'{name}' ({kind or 'no type'})" for kind in sorted(set(others) - {"POINT"})]
    if unclosed:
        notice(f"{path}: contours that are not closed are left out, in {listed(unclosed)}")
    return closed


def _colour(display: Dataset) -> str | None:
    try:
        red, green, blue = bytes(map(int, numbers(display, "ROIDisplayColor")))
    except (ValueError, OverflowError):
        return None
    return f"#{red:02x}{green:02x}{blue:02x}"


def content(dataset: Dataset, number: int) -> bytes:
    """What is the same in every copy of an ROI."""
    return b"".join(_points(contour).tobytes() for contour in _contours(dataset, number))


def read_slices(
    where: str, path: Path, dataset: Dataset, number: int, stack: Stack
) -> tuple[dict[int, np.ndarray], set[str]]:
    """One ROI on each frame where it has a voxel, and what it goes beyond: the scan's "end" or "side"."""
    contours = list(filter(_is_closed, _contours(dataset, number)))
    by_frame: dict[int | None, dict[bytes, np.ndarray]] = {}
    for points in filter(len, map(_points, contours)):
        by_frame.setdefault(stack.locate(where, points), {})[points.tobytes()] = points
    rasterise = fill_xor if XOR in map(_kind, contours) else fill
    slices, beyond = {}, set()
    for index, own in by_frame.items():
        if index is None:
            beyond.add("end")
            continue
        frame = stack.frames[index]
        to_pixels = np.linalg.pinv(frame.axes)
        polygons = [(points - frame.position) @ to_pixels for points in own.values()]
        corners = np.concatenate(polygons)
        if (corners <= ON_PATH - 1).any() or (corners + ON_PATH >= frame.shape).any():
            beyond.add("side")
        slices[index] = rasterise(polygons, frame.shape)
    return {index: pixels for index, pixels in slices.items() if pixels.any()}, beyond
