"""Dice, HD95 and surface Dice, on the scan's own grid.

They give MONAI's numbers, and the tests hold them to that. Importing MONAI takes 2.3 s on top of torch, in which these
score over a hundred abdominal organs, and its distance transform takes 1.1 to 1.5 times as long as the k-d tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from medcss.io.boxes import hull
from medcss.io.volume import Labels, Mask


@dataclass(frozen=True)
class Score:
    """All are None if both masks are empty. If one is, both kinds of Dice are 0, and there is no distance."""

    dice: float | None
    hd95: float | None
    """In the unit of the spacing."""
    surface_dice: float | None


def dice(found: Mask, truth: Mask, ignored: Mask | None = None) -> float | None:
    return _overlap(*_side_by_side(found, truth, ignored))


def score(found: Mask, labels: Labels, name: str, spacing: Sequence[float], tolerance: float) -> Score:
    """HD95 is the larger of the two directed 95th percentiles, between the centres of surface voxels."""
    a, b = _side_by_side(found, labels.masks[name], labels.unknown(name))
    overlap = _overlap(a, b)
    if not (a.any() and b.any()):
        return Score(overlap, None, overlap)
    # The faces of a 2-D image, and those towards skipped slices, are no surface.
    flat = labels.skipped[name].axis if name in labels.skipped else 2 if found.shape[2] == 1 else None
    neighbours = ndimage.generate_binary_structure(3, 1)
    if flat is not None:
        neighbours = neighbours.take([1], axis=flat)
    edge_a, edge_b = (mask & ~ndimage.binary_erosion(mask, neighbours) for mask in (a, b))
    there, back = _distances(edge_a, edge_b, spacing), _distances(edge_b, edge_a, spacing)
    hd95 = max(np.percentile(there, 95), np.percentile(back, 95))
    within = np.mean(np.concatenate([there, back]) <= tolerance + 1e-4)
    return Score(overlap, float(hd95), float(within))


def mean(values: Sequence[float | None]) -> float | None:
    """Over those that are defined."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _overlap(a: np.ndarray, b: np.ndarray) -> float | None:
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return float(2 * np.count_nonzero(a & b) / total) if total else None


def _distances(source: np.ndarray, target: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """From each voxel of `source` to the nearest of `target`, in no order."""
    tree = KDTree(np.argwhere(target) * spacing, balanced_tree=False)
    apart, _ = tree.query(np.argwhere(source & ~target) * spacing)
    return np.concatenate([apart, np.zeros(np.count_nonzero(source & target))])


def _side_by_side(found: Mask, truth: Mask, ignored: Mask | None) -> list[np.ndarray]:
    """Both masks in the box that holds them, without the ignored voxels."""
    box = hull([found.box, truth.box])
    known = ~ignored.within(box) if ignored else True
    return [mask.within(box) & known for mask in (found, truth)]
