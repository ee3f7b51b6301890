"""Dice, HD95 and surface Dice, in 3-D on the scan's own grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from medcss.io.boxes import hull
from medcss.io.volume import Labels, Mask


@dataclass(frozen=True)
class Score:
    """All are None if both masks are empty. If one is, both kinds of Dice are 0, and there is no distance."""

    dice: float | None
    hd95_mm: float | None
    surface_dice: float | None


def dice(found: Mask, truth: Mask, ignored: Mask | None = None) -> float | None:
    a, b = _side_by_side(found, truth, ignored)
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return float(2 * np.count_nonzero(a & b) / total) if total else None


def score(found: Mask, labels: Labels, name: str, spacing: Sequence[float], tolerance_mm: float) -> Score:
    """HD95 is the larger of the two directed 95th percentiles, between the centres of surface voxels."""
    from monai.metrics.utils import get_mask_edges, get_surface_distance

    truth, unknown = labels.masks[name], labels.unknown(name)
    overlap = dice(found, truth, unknown)
    a, b = _side_by_side(found, truth, unknown)
    if not (a.any() and b.any()):
        return Score(overlap, None, overlap)
    if name in labels.skipped:
        # The faces towards the skipped slices are no surface.
        in_plane = np.expand_dims(ndimage.generate_binary_structure(2, 1), labels.skipped[name].axis)
        edges = tuple(mask & ~ndimage.binary_erosion(mask, in_plane) for mask in (a, b))
    else:
        edges = get_mask_edges(a, b, crop=False)[:2]
    there, back = (np.asarray(get_surface_distance(p, q, spacing=spacing)) for p, q in (edges, edges[::-1]))
    hd95 = max(np.percentile(there, 95), np.percentile(back, 95))
    within = np.mean(np.concatenate([there, back]) <= tolerance_mm + 1e-4)
    return Score(overlap, float(hd95), float(within))


def mean(values: Sequence[float | None]) -> float | None:
    """Over those that are defined."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _side_by_side(found: Mask, truth: Mask, ignored: Mask | None) -> list[np.ndarray]:
    """Both masks in the box that holds them, without the ignored voxels."""
    box = hull([found.box, truth.box])
    known = ~ignored.within(box) if ignored else True
    return [mask.within(box) & known for mask in (found, truth)]
