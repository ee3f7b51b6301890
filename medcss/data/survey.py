"""From a cohort's properties to a plan, with no config needed."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from medcss.config import PlanChoices
from medcss.data.grid import Axes, world_axes
from medcss.data.intensity import find_body
from medcss.data.interpolation import interpolate_labels
from medcss.data.plan import FEWEST_SLICES, Plan, View
from medcss.io.boxes import Box, bounding_box, sizes
from medcss.io.hounsfield import GLANCE_VOXELS, hounsfield_channels
from medcss.io.volume import Labels, Mask, Volume

PIXEL_LADDER_MM = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
SLICE_LADDER_MM = (0.125, 0.4, 1.0, 2.5, 6.0)
"""Spacings are rounded to a few rungs, so that cohorts of one modality and region arrive at the same view."""
COARSEST_CELL_MM = 4.0
PATCH_CELLS = {"cpu": 48, "cuda": 96}
BATCH_CELLS = {"cpu": 12 * 48**2, "cuda": 32 * 96**2}
"""A cell is a pixel of the network's finest features."""
SPARSE_SEARCH_SLICES = 8
SURE_HITS = 4
"""A stride above 4 must still meet a thin specimen so many times."""
CUBIC_WITHIN = 2.0
"""Planes across the slices look like slices if voxels are cubic within this factor."""
FIXED_WITHIN = 0.25
"""An organ's centroid scatters between patients by less than this share of its length. A glioma's does by half."""
SMALLER_LESIONS = 4
"""A structure without a fixed place may be this many times thinner than any in training."""
SPECK = 0.02
"""A piece with less than this share of a label is a slip of the pen."""


@dataclass(frozen=True)
class Shape:
    """One structure in one scan."""

    depth_mm: float
    """Volume over surface: a third of a ball's radius, half of a tube's."""
    pieces: int
    extent_mm: np.ndarray
    """The least extent of any piece along each RAS axis."""
    length_mm: float
    """The longest side of its box."""
    offset_mm: np.ndarray
    """How far right, and how far forward, its centroid lies of the body's at that height."""
    volume_ml: float

    @classmethod
    def of(cls, mask: Mask, image: Volume, ras: list[int], body: np.ndarray) -> Self:
        padded = np.pad(mask.inside, 1)
        faces = [np.count_nonzero(np.diff(padded, axis=axis)) / image.spacing[axis] for axis in range(3)]
        pieces, _ = ndimage.label(mask.inside, np.ones((3, 3, 3)))
        real = np.bincount(pieces.ravel())[1:] >= min(SPECK * mask.voxels, np.bincount(pieces.ravel())[1:].max())
        extents = np.array([sizes(box) for box in ndimage.find_objects(pieces)])[real]
        # The faces of voxels overstate a smooth surface by a half, on average over its directions.
        depth_mm = 1.5 * mask.voxels / sum(faces)
        level = tuple(side if axis == ras[2] else slice(0, None) for axis, side in enumerate(mask.box))
        offset = _centroid(mask.inside, mask.box) - _centroid(body[level], level)
        return cls(
            depth_mm=depth_mm,
            pieces=int(real.sum()),
            extent_mm=(extents.min(0) * image.spacing)[ras],
            length_mm=float((image.spacing * sizes(mask.box)).max()),
            offset_mm=(image.affine[:3, :3] @ offset)[:2],
            volume_ml=mask.voxels * image.voxel_ml,
        )


def _centroid(inside: np.ndarray, box: Box) -> np.ndarray:
    """As voxel indices of the grid in which `box` lies. Every other voxel of a large array is enough."""
    step = 1 + round((inside.size / GLANCE_VOXELS) ** (1 / 3))
    points = np.argwhere(inside[::step, ::step, ::step]) * step if inside.size > GLANCE_VOXELS else np.argwhere(inside)
    centre = points.mean(0) if len(points) else np.array(inside.shape) / 2
    return centre + [side.start for side in box]


@dataclass(frozen=True)
class Survey:
    """What planning needs to know of one case. Its axes are RAS."""

    modality: str | None
    channels: int
    hounsfield: tuple[int, ...]
    spacing: np.ndarray
    body_mm: np.ndarray
    shapes: dict[str, Shape]

    @classmethod
    def of(cls, image: Volume, labels: Labels) -> Self:
        ras = list(Axes.of(image, slice_axis=2).order[::-1])
        hounsfield = hounsfield_channels(image)
        body = find_body(image.array[0], hounsfield=0 in hounsfield)
        body_mm = image.spacing * sizes(bounding_box(body))
        masks = interpolate_labels(labels, image.spacing).masks
        shapes = {name: Shape.of(mask, image, ras, body) for name, mask in masks.items() if mask.voxels}
        return cls(image.modality, len(image.array), hounsfield, image.spacing[ras], body_mm[ras], shapes)


def is_single(surveys: Sequence[Survey], name: str) -> bool:
    """Whether a structure is one piece in nearly every scan that has it."""
    return bool(np.mean([survey.shapes[name].pieces == 1 for survey in surveys if name in survey.shapes]) >= 0.8)


def has_fixed_place(surveys: Sequence[Survey], name: str) -> bool | None:
    """Whether a structure lies in the same place in every patient, as an organ does. None with too few to tell."""
    shapes = [survey.shapes[name] for survey in surveys if name in survey.shapes]
    if len(shapes) < 3:
        return None
    scatter_mm = np.sqrt(np.var([shape.offset_mm for shape in shapes], axis=0, ddof=1).sum())
    understated = 1 + 2 / len(shapes)
    return bool(understated * scatter_mm < FIXED_WITHIN * np.median([shape.length_mm for shape in shapes]))


def make_plan(surveys: Sequence[Survey], choices: PlanChoices, device: str, view: View | None = None) -> Plan:
    """A plan for the cohort. `view` is given where a network that exists already has fixed it."""
    view = view or _choose_view(surveys, choices)
    cell_mm = view.pixel_mm * 2 / view.zoom
    depth_mm, *slice_mm = np.median([survey.body_mm for survey in surveys], axis=0)[list(world_axes(view.slice_axis))]
    rows, columns = (int(np.clip(8 * round(mm / cell_mm / 8), 16, PATCH_CELLS[device])) for mm in slice_mm)
    patch = (choices.patch,) * 2 if choices.patch else (rows * 2 // view.zoom, columns * 2 // view.zoom)
    batch = choices.batch or int(np.clip(BATCH_CELLS[device] / (math.prod(patch) * view.zoom**2 / 4), 2, 64))
    names = {name for survey in surveys for name in survey.shapes}
    slices = min(_thinnest_mm(surveys, name, view.slice_axis) for name in names) / view.slice_mm
    stride = 16 if slices >= 16 * SURE_HITS else 8 if slices >= 8 * SURE_HITS else 4
    cubic = 1 / CUBIC_WITHIN <= view.slice_mm / view.pixel_mm <= CUBIC_WITHIN
    planes = choices.planes or (3 if cubic and depth_mm >= FEWEST_SLICES * view.slice_mm else 1)
    thick = slices >= SPARSE_SEARCH_SLICES
    return Plan(view=view, patch=patch, batch=batch, planes=planes, sparse_search=thick, sparse_stride=stride)


def _thinnest_mm(surveys: Sequence[Survey], name: str, axis: int) -> float:
    """The extent along an axis that prediction must expect of a thin specimen."""
    seen = np.percentile([survey.shapes[name].extent_mm[axis] for survey in surveys if name in survey.shapes], 10)
    return float(seen) / (SMALLER_LESIONS if has_fixed_place(surveys, name) is False else 1)


def _choose_view(surveys: Sequence[Survey], choices: PlanChoices) -> View:
    spacing = np.median([survey.spacing for survey in surveys], axis=0)
    axis = _acquisition_axis(spacing) if choices.slice_axis is None else choices.slice_axis
    names = {name for survey in surveys for name in survey.shapes}
    depth = min(np.median([s.shapes[name].depth_mm for s in surveys if name in s.shapes]) for name in names)
    # Two cells to the thinnest structure's depth place its border well within its own uncertainty.
    wanted = min(float(depth) / 2, COARSEST_CELL_MM)
    native = choices.pixel_mm or _nearest(float(np.delete(spacing, axis).max()), PIXEL_LADDER_MM)
    cell = native if choices.pixel_mm else max(native, _nearest(wanted, PIXEL_LADDER_MM))
    hounsfield = Counter(survey.hounsfield for survey in surveys).most_common(1)[0][0]
    return View(
        modality=next((s.modality for s in surveys if s.modality), "CT" if 0 in hounsfield else "OT"),
        channels=surveys[0].channels,
        hounsfield=hounsfield,
        slice_axis=axis,
        slice_mm=choices.slice_mm or _nearest(max(spacing[axis], wanted), SLICE_LADDER_MM),
        pixel_mm=cell if cell == native else cell / 2,
        zoom=2 if cell == native else 1,
    )


def _acquisition_axis(spacing: np.ndarray) -> int:
    """The axis across the plane of square pixels, if its slices are clearly thicker than those. Otherwise axial."""
    axis = int(spacing.argmax())
    return axis if spacing[axis] > 1.5 * np.delete(spacing, axis).max() else 2


def _nearest(mm: float, ladder: Sequence[float]) -> float:
    return min(ladder, key=lambda rung: abs(math.log(rung / mm)))
