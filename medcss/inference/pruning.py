"""Which of a search's candidates deserve a close look, if the structure is an organ of one piece."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from medcss.preprocessing.grid import CroppedArray

BLOCK = 8
"""Candidates in neighbouring blocks of so many pixels belong to one cluster."""
LEAST_SHARE = 0.05
MOST_CLUSTERS = 4
"""Others would be dropped as strays afterwards, and looking at each speck takes as long as looking at an organ."""


def main_clusters(
    pieces: Sequence[CroppedArray], shape: Sequence[int], stride: int, least: float
) -> Iterator[np.ndarray]:
    """For each piece, the (3, voxel) indices of its probabilities above `least` that lie in a main cluster."""
    mass = np.zeros((shape[0], shape[1] // BLOCK + 1, shape[2] // BLOCK + 1), np.float32)
    voxels, blocks = [], []
    for piece in pieces:
        values = piece.values.numpy()
        voxels.append(np.array(np.nonzero(values > least)) + np.array([[side.start] for side in piece.box]))
        blocks.append(tuple(voxels[-1] // [[1], [BLOCK], [BLOCK]]))
        np.add.at(mass, blocks[-1], values[values > least].astype(np.float32) ** 2)
    clusters, _ = ndimage.label(ndimage.maximum_filter1d(mass > 0, stride, axis=0), np.ones((3, 3, 3)))
    totals = np.bincount(clusters.ravel(), mass.ravel())
    kept = totals >= max(LEAST_SHARE * totals.max(), np.sort(totals)[::-1][:MOST_CLUSTERS][-1])
    return (own[:, kept[clusters[block]]] for own, block in zip(voxels, blocks, strict=True))
