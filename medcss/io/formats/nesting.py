"""Labels whose voxels are a whole number of times finer or coarser than their image's, and share their faces."""

from pathlib import Path

import numpy as np

from medcss.io.boxes import bounding_box
from medcss.io.grid import affine_of
from medcss.io.guards import check_size
from medcss.io.volume import Volume

MAX_FACTOR = 16
RATIO_TOLERANCE = 1e-3


class Nesting:
    """Brings labels to the voxel size of `image`, in their own axis order. `place` then tells whether they nest.

    Coarse voxels are repeated. Of fine voxels, the value that fills more than half of an image's voxel wins there,
    and failing that the one nearest to its centre.
    """

    def __init__(self, where: Path, shape: tuple[int, ...], affine: np.ndarray, image: Volume) -> None:
        to_image = np.linalg.solve(image.affine, affine)
        sizes = np.linalg.norm(to_image[:3, :3], axis=0)
        self.where = where
        self.repeats, self.blocks = _whole_factors(sizes), _whole_factors(1 / sizes)
        # Where the labels' first faces lie within a voxel of the image, along each of the labels' axes.
        corner = (to_image @ [-0.5, -0.5, -0.5, 1])[:3] + 0.5
        self.before = np.rint(corner @ (to_image[:3, :3] / sizes) * self.blocks).astype(int) % self.blocks
        self.after = -(self.before + shape) % self.blocks
        self.shape = tuple(((self.before + shape + self.after) // self.blocks * self.repeats).tolist())
        steps = self.blocks / self.repeats
        self.affine = affine @ affine_of(np.diag(steps), (steps - 1) / 2 - self.before)

    def resample(self, array: np.ndarray) -> np.ndarray:
        check_size(self.where, self.shape)
        if self.blocks.max() > 1:
            array = self._by_majority(np.pad(array, np.column_stack([self.before, self.after])))
        for axis in np.flatnonzero(self.repeats > 1):
            array = array.repeat(self.repeats[axis], axis=axis)
        return array

    def _by_majority(self, fine: np.ndarray) -> np.ndarray:
        parts = [
            fine[i :: self.blocks[0], j :: self.blocks[1], k :: self.blocks[2]] for i, j, k in np.ndindex(*self.blocks)
        ]
        result = parts[int(np.ravel_multi_index(self.blocks // 2, self.blocks))].copy()
        mixed = np.zeros(result.shape, bool)
        for part in parts:
            mixed |= part != result
        box = bounding_box(mixed)
        votes = np.stack([part[box][mixed[box]] for part in parts], axis=1)
        middle = np.sort(votes, axis=1)[:, len(parts) // 2]  # A value that fills more than half is the median.
        wins = 2 * (votes == middle[:, None]).sum(axis=1) > len(parts)
        result[mixed] = np.where(wins, middle, result[mixed])
        return result


def _whole_factors(ratios: np.ndarray) -> np.ndarray:
    """Each ratio that is a whole number within the limit, and 1 for the others."""
    whole = np.rint(ratios)
    return np.where(np.isclose(ratios, whole, rtol=RATIO_TOLERANCE) & (whole <= MAX_FACTOR), whole, 1).astype(int)
