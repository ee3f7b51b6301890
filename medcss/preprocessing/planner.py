"""From a cohort's fingerprints to a plan, with no config needed."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from medcss.config import PlanChoices
from medcss.preprocessing.fingerprint import Fingerprint, has_fixed_place
from medcss.preprocessing.grid import world_axes
from medcss.preprocessing.plan import FEWEST_SLICES, Plan, Preprocessing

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

SMALLER_LESIONS = 4
"""A structure without a fixed place may be this many times thinner than any in training."""


def make_plan(
    fingerprints: Sequence[Fingerprint], choices: PlanChoices, device: str, view: Preprocessing | None = None
) -> Plan:
    """A plan for the cohort. `view` is given where a network that exists already has fixed it."""
    view = view or _choose_view(fingerprints, choices)
    cell_mm = view.pixel_mm * 2 / view.zoom
    depth_mm, *slice_mm = np.median([fingerprint.body_mm for fingerprint in fingerprints], axis=0)[
        list(world_axes(view.slice_axis))
    ]
    rows, columns = (int(np.clip(8 * round(mm / cell_mm / 8), 16, PATCH_CELLS[device])) for mm in slice_mm)
    patch = (choices.patch,) * 2 if choices.patch else (rows * 2 // view.zoom, columns * 2 // view.zoom)
    batch = choices.batch or int(np.clip(BATCH_CELLS[device] / (math.prod(patch) * view.zoom**2 / 4), 2, 64))
    names = {name for fingerprint in fingerprints for name in fingerprint.shapes}
    slices = min(_thinnest_mm(fingerprints, name, view.slice_axis) for name in names) / view.slice_mm
    stride = 16 if slices >= 16 * SURE_HITS else 8 if slices >= 8 * SURE_HITS else 4
    cubic = 1 / CUBIC_WITHIN <= view.slice_mm / view.pixel_mm <= CUBIC_WITHIN
    planes = choices.planes or (3 if cubic and depth_mm >= FEWEST_SLICES * view.slice_mm else 1)
    thick = slices >= SPARSE_SEARCH_SLICES
    return Plan(view=view, patch=patch, batch=batch, planes=planes, sparse_search=thick, sparse_stride=stride)


def _thinnest_mm(fingerprints: Sequence[Fingerprint], name: str, axis: int) -> float:
    """The extent along an axis that prediction must expect of a thin specimen."""
    seen = np.percentile(
        [fingerprint.shapes[name].extent_mm[axis] for fingerprint in fingerprints if name in fingerprint.shapes], 10
    )
    return float(seen) / (SMALLER_LESIONS if has_fixed_place(fingerprints, name) is False else 1)


def _choose_view(fingerprints: Sequence[Fingerprint], choices: PlanChoices) -> Preprocessing:
    spacing = np.median([fingerprint.spacing for fingerprint in fingerprints], axis=0)
    axis = _acquisition_axis(spacing) if choices.slice_axis is None else choices.slice_axis
    names = {name for fingerprint in fingerprints for name in fingerprint.shapes}
    depth = min(np.median([s.shapes[name].depth_mm for s in fingerprints if name in s.shapes]) for name in names)
    # Two cells to the thinnest structure's depth place its border well within its own uncertainty.
    wanted = min(float(depth) / 2, COARSEST_CELL_MM)
    native = choices.pixel_mm or _nearest(float(np.delete(spacing, axis).max()), PIXEL_LADDER_MM)
    cell = native if choices.pixel_mm else max(native, _nearest(wanted, PIXEL_LADDER_MM))
    hounsfield = Counter(fingerprint.hounsfield for fingerprint in fingerprints).most_common(1)[0][0]
    return Preprocessing(
        modality=next((s.modality for s in fingerprints if s.modality), "CT" if 0 in hounsfield else "OT"),
        channels=fingerprints[0].channels,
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
