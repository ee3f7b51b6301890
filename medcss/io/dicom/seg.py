"""Reading DICOM Segmentations: binary, fractional and label maps."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from medcss.errors import DataError
from medcss.io.dicom.frames import Frame, Reference, macro, nested, pixel_shape, raw, read_frames, references
from medcss.io.dicom.pictures import DicomPicture
from medcss.io.dicom.pixels import decode, read_pixels
from medcss.io.dicom.roi import Roi
from medcss.io.dicom.stack import Stack
from medcss.io.grid import LPS, affine_of
from medcss.io.guards import sized
from medcss.io.placement import mask_at, place
from medcss.io.volume import Volume


def rois(dataset: Dataset) -> list[Roi]:
    if "PixelData" not in dataset:
        raise EOFError("the pixels are missing")
    found = []
    for segment in dataset.SegmentSequence:
        if number := int(segment.SegmentNumber):  # 0 is a label map's background
            sources = frozenset().union(*(_sources(dataset, index) for index in _indices(dataset, number)))
            found.append(
                Roi(number, str(segment.get("SegmentLabel") or f"Segment {number}"), sources, _colour(segment))
            )
    return found


def _indices(dataset: Dataset, number: int) -> list[int]:
    """The frames that may hold a segment."""
    indices = range(len(dataset.get("PerFrameFunctionalGroupsSequence") or [None]))
    if dataset.SegmentationType == "LABELMAP":
        return list(indices)
    return [n for n in indices if macro(dataset, n, "SegmentIdentificationSequence").ReferencedSegmentNumber == number]


def _sources(dataset: Dataset, index: int) -> frozenset[Reference]:
    derivation = macro(dataset, index, "DerivationImageSequence")
    return frozenset() if derivation is dataset else references(nested([derivation], "SourceImage"))


def _colour(segment: Dataset) -> str | None:
    if "RecommendedDisplayCIELabValue" not in segment or segment["RecommendedDisplayCIELabValue"].VM != 3:
        return None
    from highdicom.color import CIELabColor  # highdicom is slow to import

    return "#" + bytes(CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue).to_rgb(clip=True)).hex()


def _inside(dataset: Dataset, number: int, stored: np.ndarray) -> np.ndarray:
    """A segment's (column, row) pixels in one frame."""
    half = dataset.get("MaximumFractionalValue", 1) / 2
    return (stored == number if dataset.SegmentationType == "LABELMAP" else stored >= half).T


def content(dataset: Dataset, number: int) -> bytes:
    """What is the same in every copy of a segment."""
    planes = (macro(dataset, index, "PlanePositionSequence") for index in _indices(dataset, number))
    return repr([number, *(raw(plane, "ImagePositionPatient") for plane in planes)]).encode() + dataset.PixelData


def read_picture(where: str, path: Path, dataset: Dataset, number: int, picture: DicomPicture) -> dict[int, np.ndarray]:
    """One segment on a 2-D image, as its slice 0. With no geometry to go by, their pixels must be the same."""
    shape, _ = pixel_shape(path, dataset)
    if shape != picture.shape:
        raise DataError(
            f"{where} has {sized(shape)} pixels, and its image {sized(picture.shape)}. Export it at the image's size."
        )
    sources = {index: _sources(dataset, index) for index in _indices(dataset, number)}
    indices = [index for index, own in sources.items() if not own or own & picture.references]
    inside = np.zeros(shape, bool)
    for stored in decode(dataset, indices) if indices else ():
        inside |= _inside(dataset, number, stored)
    return {0: inside} if inside.any() else {}


def read_slices(
    where: str, path: Path, dataset: Dataset, number: int, stack: Stack
) -> tuple[dict[int, np.ndarray], set[str]]:
    """One segment on each frame where it has a voxel, and what it goes beyond: the scan's "end" or "side"."""
    indices = set(_indices(dataset, number))
    frames = [frame for frame in read_frames(path, dataset) if frame.index in indices]
    slices: dict[int, np.ndarray] = {}
    beyond = set()
    for frame, stored in zip(frames, read_pixels(frames), strict=True):
        inside = _inside(dataset, number, stored)
        if not inside.any():
            continue
        corners = frame.position + np.array([[0, 0], [1, 0], [0, 1]]) * frame.shape @ frame.axes
        if (index := stack.locate(where, corners)) is None:
            beyond.add("end")
            continue
        placed = _on_slice(frame, inside, stack, index)
        if np.count_nonzero(placed) < np.count_nonzero(inside):
            beyond.add("side")
        if placed.any():
            slices[index] = slices.get(index, False) | placed
    return slices, beyond


def _on_slice(frame: Frame, inside: np.ndarray, stack: Stack, index: int) -> np.ndarray:
    """A segmentation's frame may be cropped, flipped or transposed against the image's."""
    target = Volume(np.broadcast_to(False, (1, *stack.shape[:2], 1)), stack.affine_at(index))
    affine = LPS @ affine_of(np.vstack([frame.axes, (LPS @ target.affine)[:3, 2]]), frame.position)
    placement = place(frame.path, (*frame.shape, 1), affine, target)
    return mask_at(placement.turn(inside[..., None]), placement.start, target.shape).full()[..., 0]
