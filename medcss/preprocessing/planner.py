"""From a cohort's fingerprints to a plan, with no config needed."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from medcss.config import PlanChoices
from medcss.preprocessing.fingerprint import Fingerprint, has_fixed_place, is_single, shapes_of
from medcss.preprocessing.grid import world_axes
from medcss.preprocessing.plan import FEWEST_SLICES, Plan, Preprocessing
from medcss.preprocessing.symmetry import mirror_partners

PIXEL_LADDER_MM = tuple(2.0**power for power in range(-6, 7))
SLICE_LADDER_MM = (0.125, 0.4, 1.0, 2.5, 6.0)
"""Spacings are rounded to a few rungs, so that cohorts of one modality and region arrive at the same preprocessing."""
LESION_LADDER_MM = (0.25, 1.0, 4.0)
"""Lesions differ more in size from one hospital to the next, so the cells of their moments have fewer rungs."""
COARSEST_CELL_MM = 4.0
CELLS_ACROSS_IMAGE = 96
"""A 2-D image may be of any scale, so its coarsest cell follows from its size."""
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
OWN_DECODER_FROM = 4
"""Structures whose cells could be this many times as large as the thinnest one's get a decoder of their own."""
MANY_STRUCTURES = 4
"""From so many on, telling structures from each other is the harder part. They get a softmax, and their height."""


def make_plan(
    fingerprints: Sequence[Fingerprint], choices: PlanChoices, device: str, view: Preprocessing | None = None
) -> Plan:
    """A plan for the cohort. `view` is given where it is fixed already."""
    view = view or _choose_view(fingerprints, choices, _wanted_cell_mm(fingerprints))
    cell_mm = view.pixel_mm * 2 / view.zoom
    body_mm = np.median([fingerprint.body_mm for fingerprint in fingerprints], axis=0)
    depth_mm, *slice_mm = body_mm[list(world_axes(view.slice_axis))]
    rows, columns = (int(np.clip(8 * round(mm / cell_mm / 8), 16, PATCH_CELLS[device])) for mm in slice_mm)
    patch = (choices.patch,) * 2 if choices.patch else (rows * 2 // view.zoom, columns * 2 // view.zoom)
    batch = choices.batch or int(np.clip(BATCH_CELLS[device] / (math.prod(patch) * view.zoom**2 / 4), 2, 64))
    slices = min(_thinnest_mm(fingerprints, name, view.slice_axis) for name in _names(fingerprints)) / view.slice_mm
    stride = 16 if slices >= 16 * SURE_HITS else 8 if slices >= 8 * SURE_HITS else 4
    cubic = 1 / CUBIC_WITHIN <= view.slice_mm / view.pixel_mm <= CUBIC_WITHIN
    planes = choices.planes or (3 if cubic and depth_mm >= FEWEST_SLICES * view.slice_mm else 1)
    thick = slices >= SPARSE_SEARCH_SLICES
    organs = all(is_single(fingerprints, name) and has_fixed_place(fingerprints, name) for name in _names(fingerprints))
    return Plan(
        view=view, patch=patch, batch=batch, planes=planes, sparse_search=thick, sparse_stride=stride, organs=organs
    )


def moments_plan(fingerprints: Sequence[Fingerprint], names: Sequence[str], choices: PlanChoices, device: str) -> Plan:
    """The plan of a step's statistics, at which like cohorts should arrive without agreeing on anything."""
    wanted = _wanted_cell_mm(fingerprints)
    if _are_lesions(fingerprints) and fingerprints[0].flat_axis is None:
        wanted = _nearest(wanted, LESION_LADDER_MM)
    plan = make_plan(fingerprints, choices, device, _choose_view(fingerprints, choices, wanted))
    mirrored = _with_mirroring(plan, fingerprints, names, choices)
    return mirrored if mirrored.any_orientation else plan  # A linear model of an organ needs its place.


def decoder_plan(fingerprints: Sequence[Fingerprint], names: Sequence[str], choices: PlanChoices, device: str) -> Plan:
    """The plan of a new decoder for `names`. No older structure shares its weights, so it may mirror them."""
    plan = _with_mirroring(make_plan(fingerprints, choices, device), fingerprints, names, choices)
    many = len(names) >= MANY_STRUCTURES
    height = many and all(fingerprint.enclosed for fingerprint in fingerprints)
    return plan.model_copy(
        update={
            "view": plan.view.model_copy(update={"height": height}),
            "exclusive": many and not any(fingerprint.overlaps for fingerprint in fingerprints),
        }
    )


def by_scale(fingerprints: Sequence[Fingerprint], names: Sequence[str], choices: PlanChoices) -> list[list[str]]:
    """The structures, with those apart that are far thicker than the thinnest.

    On its fine grid, a patch would show too little of them, and predicting them would take many times as long.
    """
    cells = {}
    for name in names:
        view = _choose_view(fingerprints, choices, _wanted_cell_mm([found.only([name]) for found in fingerprints]))
        cells[name] = view.pixel_mm / view.zoom
    coarse = [name for name in names if cells[name] >= OWN_DECODER_FROM * min(cells.values())]
    return [group for group in ([name for name in names if name not in coarse], coarse) if group]


def with_finer_search(plan: Plan, other: Plan) -> Plan:
    """`plan`, with the stride of `other` if that is smaller."""
    finer = other.model_dump(include={"sparse_search", "sparse_stride"})
    return plan.model_copy(update=finer) if other.stride < plan.stride else plan


def _with_mirroring(
    plan: Plan, fingerprints: Sequence[Fingerprint], names: Sequence[str], choices: PlanChoices
) -> Plan:
    mirror = mirror_partners(fingerprints, names) if choices.mirror else ()
    no_twins = mirror == tuple(range(len(names)))
    if no_twins and not _are_lesions(fingerprints):  # An organ in the middle of a crop may well be a one-sided one.
        return plan
    return plan.model_copy(update={"mirror": mirror, "any_orientation": no_twins})


def _names(fingerprints: Sequence[Fingerprint]) -> set[str]:
    return {name for fingerprint in fingerprints for name in fingerprint.shapes}


def _are_lesions(fingerprints: Sequence[Fingerprint]) -> bool:
    return all(has_fixed_place(fingerprints, name) is False for name in _names(fingerprints))


def _thinnest_mm(fingerprints: Sequence[Fingerprint], name: str, axis: int) -> float:
    """The extent along an axis that prediction must expect of a thin specimen."""
    seen = np.percentile([shape.extent_mm[axis] for shape in shapes_of(fingerprints, name)], 10)
    return float(seen) / (SMALLER_LESIONS if has_fixed_place(fingerprints, name) is False else 1)


def _wanted_cell_mm(fingerprints: Sequence[Fingerprint]) -> float:
    """Two cells to the thinnest structure's depth place its border well within its own uncertainty."""
    depth = min(np.median([shape.depth_mm for shape in shapes_of(fingerprints, name)]) for name in _names(fingerprints))
    if fingerprints[0].flat_axis is None:
        return min(float(depth) / 2, COARSEST_CELL_MM)
    side = np.median([fingerprint.body_mm.max() for fingerprint in fingerprints])
    return min(float(depth) / 2, float(side) / CELLS_ACROSS_IMAGE)


def _choose_view(fingerprints: Sequence[Fingerprint], choices: PlanChoices, wanted: float) -> Preprocessing:
    spacing, first = np.median([fingerprint.spacing for fingerprint in fingerprints], axis=0), fingerprints[0]
    axis = next(axis for axis in (first.flat_axis, choices.slice_axis, _acquisition_axis(spacing)) if axis is not None)
    native = choices.pixel_mm or _nearest(float(np.delete(spacing, axis).max()), PIXEL_LADDER_MM)
    cell = native if choices.pixel_mm else max(native, _nearest(wanted, PIXEL_LADDER_MM))
    hounsfield = Counter(fingerprint.hounsfield for fingerprint in fingerprints).most_common(1)[0][0]
    named_alike = all(fingerprint.channel_names == first.channel_names for fingerprint in fingerprints)
    return Preprocessing(
        modality=next((f.modality for f in fingerprints if f.modality), "CT" if 0 in hounsfield else "OT"),
        channels=first.channels,
        channel_names=first.channel_names if named_alike else (),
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
