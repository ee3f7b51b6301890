"""Flat cuts through a scan and its structures, with square pixels and in the patient's own directions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from nibabel.orientations import io_orientation
from scipy.ndimage import map_coordinates

from medcss.io.volume import Mask, Volume

CT_WINDOW_HU = (-200.0, 500.0)
MARGIN_MM = 25
MIN_VIEW_MM = 160


@dataclass(frozen=True)
class Plane:
    name: str
    normal: int
    across: int
    down: int
    """Axes of RAS+. Both run against their axis, which puts the patient's right on the left."""
    sides: str
    """At the left, right, top and bottom."""


PLANES = (Plane("axial", 2, 0, 1, "RLAP"), Plane("coronal", 1, 0, 2, "RLSI"), Plane("sagittal", 0, 1, 2, "APSI"))


@dataclass(frozen=True, eq=False)
class Section:
    plane: Plane
    grey: np.ndarray
    """(row, column), from 0 to 1."""
    masks: Mapping[str, np.ndarray]
    """Those that the plane meets, the largest first."""


def cut(image: Volume, masks: Mapping[str, Mask], plane: Plane, *, pixels: int = 512, square: bool = False) -> Section:
    """Cut along the scan's own axes that are closest to `plane`, where most of the structures show."""
    patient_axes, signs = io_orientation(image.affine).T
    normal, across, down = (list(patient_axes).index(axis) for axis in (plane.normal, plane.across, plane.down))
    found = dict(sorted(((n, mask) for n, mask in masks.items() if mask.voxels), key=lambda pair: -pair[1].voxels))
    index = _best_slice(list(found.values()), normal, image.shape[normal])

    rows, columns = _ticks(image, list(found.values()), (down, across), signs, pixels, square)
    points = np.array(np.meshgrid(rows, columns, indexing="ij"))
    covered = np.outer(_within(rows, image.shape[down]), _within(columns, image.shape[across]))

    def sample(array: np.ndarray, start: tuple[int, ...], mode: str) -> np.ndarray:
        flat = array.transpose(normal, down, across)[index - start[normal]].astype(np.float32)
        return map_coordinates(flat, points - np.reshape([start[down], start[across]], (2, 1, 1)), order=1, mode=mode)

    low, high = _window(image)
    grey = np.clip((sample(image.array[0], (0, 0, 0), "nearest") - low) / (high - low), 0, 1) * covered
    met = {name: mask for name, mask in found.items() if mask.box[normal].start <= index < mask.box[normal].stop}
    shown = {n: sample(m.inside, tuple(s.start for s in m.box), "grid-constant") >= 0.5 for n, m in met.items()}
    return Section(plane, grey, {name: inside for name, inside in shown.items() if inside.any() and not inside.all()})


def _best_slice(masks: list[Mask], axis: int, count: int) -> int:
    """Each structure has one vote, spread by its area, so that a small one counts as much as a large one."""
    votes = np.zeros(count)
    for mask in masks:
        areas = mask.inside.sum(axis=tuple(other for other in range(3) if other != axis))
        votes[mask.box[axis]] += np.sqrt(areas / areas.max())
    return int(votes.argmax()) if masks else count // 2


def _ticks(
    image: Volume, masks: list[Mask], axes: tuple[int, int], signs: np.ndarray, pixels: int, square: bool
) -> Iterator[np.ndarray]:
    """For each of two axes, the voxel index at every pixel of the picture."""
    views = [_view(image, masks, axis) for axis in axes]
    pixel_mm = max(width for _, width in views) / pixels
    for axis, (centre, width) in zip(axes, views, strict=True):
        count = pixels if square else max(2, round(width / pixel_mm))
        yield centre - signs[axis] * (np.arange(count) - (count - 1) / 2) * pixel_mm / image.spacing[axis]


def _within(indices: np.ndarray, size: int) -> np.ndarray:
    return (indices >= -0.5) & (indices <= size - 0.5)


def _view(image: Volume, masks: list[Mask], axis: int) -> tuple[float, float]:
    """The centre, as an index, and the width in millimetres of what to show along one axis."""
    size, spacing = image.shape[axis], image.spacing[axis]
    start = min((mask.box[axis].start for mask in masks), default=0)
    stop = max((mask.box[axis].stop for mask in masks), default=size)
    width = min(size, max(stop - start + 2 * MARGIN_MM / spacing, MIN_VIEW_MM / spacing))
    return np.clip((start + stop) / 2, width / 2, size - width / 2) - 0.5, width * spacing


def _window(image: Volume) -> tuple[float, float]:
    sample = image.array[0, ::3, ::3, ::3]
    if image.modality == "CT" or (image.modality is None and sample.min() < -900):
        return CT_WINDOW_HU
    low, high = np.percentile(sample, (0.5, 99.5))
    return low, high if high > low else low + 1
