"""Mirroring a stack of inputs, so that its neighbouring slices and its positions stay true of what it then shows."""

import numpy as np

from medcss.preprocessing.case import CONTEXT, input_channels
from medcss.preprocessing.grid import world_axes
from medcss.preprocessing.outline import plane_axes
from medcss.preprocessing.plan import Plan, Preprocessing

Flips = dict[int, int]
"""The mirrored axes of a stack, from 0 to 2 for slice, row and column, each with its RAS axis."""


def random_flips(plan: Plan, plane: int, random: np.random.Generator) -> Flips:
    worlds = [world_axes(plan.view.slice_axis)[axis] for axis in plane_axes(plane)]
    allowed = (0, 1, 2) if plan.any_orientation else (0,) if plan.mirror else ()
    return {axis: world for axis, world in enumerate(worlds) if world in allowed and random.uniform() < 0.5}


def swaps_sides(flips: Flips) -> bool:
    return 0 in flips.values()


def flip(stack: np.ndarray, flips: Flips, view: Preprocessing) -> None:
    """In place. The stack is (layer, row, column): the view's inputs, and then any labels."""
    intensities = view.channels * len(CONTEXT)
    if in_plane := tuple(axis for axis in flips if axis):
        stack[:] = np.flip(stack, in_plane)
    if 0 in flips:
        stack[:intensities] = stack[np.arange(intensities).reshape(view.channels, -1)[:, ::-1].ravel()]
    for world in flips.values():
        if intensities + world < input_channels(view):
            stack[intensities + world] *= -1
