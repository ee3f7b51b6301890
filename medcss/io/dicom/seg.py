"""Reading DICOM Segmentations: binary, fractional and label maps."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from medcss.io.dicom.frames import Frame, macro, read_frames
from medcss.io.dicom.pixels import read_pixels
from medcss.io.dicom.stack import Stack
from medcss.io.grid import LPS, affine_of, mask_at, place
from medcss.io.volume import Volume


def structures(dataset: Dataset) -> dict[int, str]:
    if "PixelData" not in dataset:
        raise EOFError("the pixels are missing")
    return {
        int(segment.SegmentNumber): str(segment.get("SegmentLabel") or f"Segment {segment.SegmentNumber}")
        for segment in dataset.SegmentSequence
        if segment.SegmentNumber  # 0 is a label map's background
    }


def read_slices(
    where: str, path: Path, dataset: Dataset, number: int, stack: Stack
) -> tuple[dict[int, np.ndarray], set[str]]:
    """One segment on each frame where it has a voxel, and what it goes beyond: the scan's "end" or "side"."""
    is_map = dataset.SegmentationType == "LABELMAP"
    half = dataset.get("MaximumFractionalValue", 1) / 2
    frames = [
        frame
        for frame in read_frames(path, dataset)
        if is_map or macro(dataset, frame.index, "SegmentIdentificationSequence").ReferencedSegmentNumber == number
    ]
    slices: dict[int, np.ndarray] = {}
    beyond = set()
    for frame, stored in zip(frames, read_pixels(frames), strict=True):
        inside = (stored == number if is_map else stored >= half).T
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
