"""The voxels of a scan that the closed form learns from.

They are not weighted back to their true frequencies, which is what balances a structure against its background.
"""

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import ndimage

from medcss.io.boxes import grow, relative, sizes
from medcss.io.names import fold
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.plan import Plan, Preprocessing

NEAR_CELLS, SHELL_CELLS = 2, 6
NEAR_SAMPLES, SHELL_SAMPLES, ALIKE_SAMPLES, ANY_SAMPLES = 3200, 1000, 1200, 800
"""For each scan: in or near the structures, in a shell around that, elsewhere at their intensities, and anywhere."""
NEAR_SLICES, FAR_SLICES = 20, 14
"""They are drawn from few slices, so that the encoder's pass is short."""
SMALL_SLICE_CELLS, FEWEST_SHARE = 25_000, 0.3
"""Of slices with more cells, proportionally fewer are used, down to this share."""
SHARED_BY, GROWING_UP_TO = 4, 16
"""Up to 4 structures share those samples, and others add their own. Beyond 16, samples and slices stop growing."""


def sample_points(case: PreprocessedCase, names: Sequence[str], plan: Plan, density: float) -> np.ndarray:
    """(sample, 3) voxel indices. They depend on the scan and the names alone, at a given share of the full number.

    Fewer samples come from fewer slices, except around a lesion: it shows in few, and none can stand in for another.
    """
    names, view = sorted(names, key=fold), plan.view
    targets = [case.targets[name] for name in names if case.targets[name].values.numel()]
    # Two groups of structures must not share samples: subtracting their sums would leave the patients who differ.
    group = zlib.crc32("\n".join(map(fold, names)).encode())
    # Scans of one shape should not all give the same few slices.
    random = np.random.RandomState([group, *(target.values.numel() for target in targets)])
    crowding = max(len(names) / GROWING_UP_TO, 1)
    share = 1 / min(len(names), SHARED_BY) / crowding
    fewer = np.clip(SMALL_SLICE_CELLS / (math.prod(case.shape[1:]) * view.zoom**2 / 4), FEWEST_SHARE, 1)
    of_slices, within_slices = (1.0, density) if plan.any_orientation else (density, 1.0)
    near = round(of_slices * fewer * NEAR_SLICES / crowding) or 1
    far = round(density * fewer * FAR_SLICES) or 1
    ranks = random.permutation(case.shape[0])
    samples = [
        points[: round(within_slices * len(points))]
        for target in targets
        for points in _around(target, case, view, random, of_slices * share, ranks, near)
    ]
    if len(filled := case.outline.slices):
        slices = np.unique(filled[((np.arange(far) + random.uniform()) / far * len(filled)).astype(int)])
        body = np.argwhere(case.outline.rows[slices, :, None] & case.outline.columns[slices, None, :])
        body[:, 0] = slices[body[:, 0]]
        samples.append(body[random.choice(len(body), int(density * ANY_SAMPLES))])
        alike = int(density * share * ALIKE_SAMPLES)
        samples += [body[random.choice(len(body), alike, p=_alike(target, case, body))] for target in targets]
    return np.concatenate([np.zeros((0, 3), int), *samples])


def surroundings(
    target: CroppedArray, case: PreprocessedCase, view: Preprocessing, cells: int = NEAR_CELLS
) -> CroppedArray:
    """A structure with a margin of so many cells, in the box that the shell needs."""
    if not target.values.numel():
        return target
    cell = np.array([1, 2 // view.zoom, 2 // view.zoom])
    box = grow(target.box, tuple(SHELL_CELLS * cell), case.shape)
    inside = np.zeros(sizes(box), bool)
    inside[relative(target.box, box)] = _inside(target)
    return CroppedArray(box, torch.from_numpy(ndimage.maximum_filter(inside, 2 * cells * cell + 1)))


def _inside(target: CroppedArray) -> np.ndarray:
    return (target.values >= target.values.max() / 2).numpy()


def _around(
    target: CroppedArray,
    case: PreprocessedCase,
    view: Preprocessing,
    random: np.random.RandomState,
    share: float,
    ranks: np.ndarray,
    depth: int,
) -> Iterator[np.ndarray]:
    """Shuffled samples from `depth` of its slices. Structures prefer those of low rank, and share their encoding."""
    near, wide = (surroundings(target, case, view, cells) for cells in (NEAR_CELLS, SHELL_CELLS))
    slices = np.flatnonzero(wide.values.numpy().any((1, 2)))
    slices = slices[np.argsort(ranks[wide.box[0]][slices])[:depth]]
    for zone, count in ((near.values, NEAR_SAMPLES), (wide.values & ~near.values, SHELL_SAMPLES)):
        points = np.argwhere(zone.numpy()[slices])
        points = points[random.permutation(len(points))[: int(share * count)]]
        points[:, 0] = slices[points[:, 0]]
        yield points + np.array([side.start for side in wide.box])


def _alike(target: CroppedArray, case: PreprocessedCase, points: np.ndarray) -> np.ndarray:
    """Chances that give a draw from `points` the structure's intensities: other bones are a mandible's hard cases."""
    image = case.image[0].numpy()
    edges = np.quantile(image[target.box][_inside(target)].astype(np.float32), np.linspace(0.05, 0.95, 7))
    bins = np.digitize(image[*points.T].astype(np.float32), edges)
    chances = np.where((bins > 0) & (bins < len(edges)), 1, 0.15) / np.maximum(np.bincount(bins), 50)[bins]
    return chances / chances.sum()
