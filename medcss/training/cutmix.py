"""CutMix (Yun et al., 2019). Given few patients, a network would otherwise know a border by what lies far from it."""

import numpy as np
import torch

from medcss.methods.batch import Batch, sent

MIXED = 0.5
"""The share of patches that take a rectangle from another."""
SIDES = (0.3, 0.7)
"""The range of its sides, as shares of the patch's."""


def cutmix(batch: Batch, random: np.random.Generator) -> Batch:
    """Each rectangle comes from the patch before, with its labels and with what is known of them."""
    count, _, rows, columns = batch.images.shape
    inside = np.zeros((count, 1, rows, columns), bool)
    for number in np.flatnonzero(random.uniform(size=count) < MIXED):
        height, width = (random.uniform(*SIDES, 2) * (rows, columns)).astype(int)
        top, left = random.integers([rows - height + 1, columns - width + 1])
        inside[number, :, top : top + height, left : left + width] = True
    taken = sent(inside, batch.images.device).bool()
    return Batch(*(torch.where(taken, part.roll(1, 0), part) for part in batch))
