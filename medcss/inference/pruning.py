"""Which of a search's candidates deserve a close look, if the structure is an organ of one piece."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage

from medcss.inference.postprocessing import FAR_MM, STRAY
from medcss.io.boxes import bounding_box, grow, shifted
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray

BLOCK = 8
"""Candidates in neighbouring blocks of so many pixels belong to one cluster."""
LEAST_SHARE = 0.05
MOST_CLUSTERS = 4
"""Others would be dropped as strays afterwards, and looking at each speck takes as long as looking at an organ."""


def main_clusters(
    pieces: Sequence[CroppedArray], case: PreprocessedCase, stride: int, least: float, *, located: bool = False
) -> list[CroppedArray]:
    """The pieces, with only those probabilities above `least` that lie in a main cluster.

    If the organ is `located`, what would be a stray counts only near the largest cluster, to which the slices between
    the searched ones may join it. Otherwise the largest may prove to be something else.
    """
    mass = np.zeros((case.shape[0], case.shape[1] // BLOCK + 1, case.shape[2] // BLOCK + 1), np.float32)
    above, blocks = [piece.values.numpy() > least for piece in pieces], []
    for piece, own in zip(pieces, above, strict=True):
        voxels = np.argwhere(own) + [side.start for side in piece.box]
        blocks.append(tuple((voxels // (1, BLOCK, BLOCK)).T))
        np.add.at(mass, blocks[-1], piece.values.numpy()[own].astype(np.float32) ** 2)
    clusters, _ = ndimage.label(ndimage.maximum_filter1d(mass > 0, stride, axis=0), np.ones((3, 3, 3)))
    totals = np.bincount(clusters.ravel(), mass.ravel())
    kept = totals >= max(LEAST_SHARE * totals.max(), np.sort(totals)[::-1][:MOST_CLUSTERS][-1])
    if located:
        reach = np.ceil(FAR_MM / np.multiply(case.grid.spacing, (1, BLOCK, BLOCK))).astype(int)
        near = clusters[grow(bounding_box(clusters == totals.argmax()), tuple(reach), clusters.shape)]
        kept &= (totals >= STRAY * totals.max()) | np.isin(np.arange(len(totals)), near)
    remaining = []
    for piece, own, block in zip(pieces, above, blocks, strict=True):
        own[own.nonzero()] = kept[clusters[block]]
        if own.any():
            box = bounding_box(own)
            remaining.append(CroppedArray(shifted(box, piece.box), piece.values[box] * torch.from_numpy(own[box])))
    return remaining
