"""Each structure's likely whole shape, from labels that leave some voxels unknown.

The plan, the prototypes and the choice of patches need a whole shape. The unknown voxels stay marked as unknown.
"""

import itertools
from dataclasses import replace

import numpy as np
from scipy import ndimage

from medcss.io.boxes import bounding_box, grow, shifted
from medcss.io.volume import Labels, Mask, SkippedSlices

REACH_VOXELS = 8
"""A structure is continued at most this far into ignored voxels."""


def interpolate_labels(labels: Labels, spacing: np.ndarray) -> Labels:
    """The same labels, with each mask continued through its skipped slices and the ignored voxels."""
    masks = dict(labels.masks)
    for name, mask in masks.items():
        if name in labels.skipped:
            masks[name] = _between_slices(mask, labels.skipped[name], spacing)
        elif labels.ignored and mask.voxels:
            masks[name] = _from_nearest_known(mask, labels.ignored, spacing)
    return replace(labels, masks=masks)


def _between_slices(mask: Mask, skipped: SkippedSlices, spacing: np.ndarray) -> Mask:
    """Shape-based interpolation (Raya and Udupa, 1990): the signed distance changes linearly from slice to slice."""
    inside = mask.inside.copy()
    slices = np.moveaxis(inside, skipped.axis, 0)
    pixel_mm = np.delete(spacing, skipped.axis)
    distances = {int(z): _signed_distance(slices[z], pixel_mm) for z in np.flatnonzero(slices.any((1, 2)))}
    for below, above in itertools.pairwise(distances):
        for z in range(below + 1, above):
            share = (z - below) / (above - below)
            slices[z] = (1 - share) * distances[below] + share * distances[above] > 0
    return Mask(mask.shape, mask.box, inside)


def _signed_distance(section: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    padded = np.pad(section, 1)
    return (ndimage.distance_transform_edt(padded, pixel_mm) - ndimage.distance_transform_edt(~padded, pixel_mm))[
        1:-1, 1:-1
    ]


def _from_nearest_known(mask: Mask, ignored: Mask, spacing: np.ndarray) -> Mask:
    box = grow(mask.box, (REACH_VOXELS,) * 3, mask.shape)
    unknown = ignored.within(box)
    if not unknown.any():
        return mask
    nearest = ndimage.distance_transform_edt(unknown, spacing, return_distances=False, return_indices=True)
    inside = mask.within(box)[*nearest]
    inner = bounding_box(inside)
    return Mask(mask.shape, shifted(inner, box), inside[inner])
