"""From probabilities on a step's grid to a mask on the scan's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from medcss.data.grid import Patch
from medcss.io.boxes import bounding_box, grow, hull, relative, shifted, sizes
from medcss.io.volume import Mask

STRAY = 0.2
"""Of an organ that comes in one piece, a second piece counts only above this share of the first."""
SURE = 0.9
TRIES = 3


@dataclass(frozen=True, eq=False)
class Finding:
    mask: Mask
    confidence: np.ndarray
    """Probabilities, with the shape of the mask's box."""

    @classmethod
    def of(cls, probability: Patch, shape: tuple[int, ...]) -> Self:
        values = probability.values.numpy()
        inner = bounding_box(values > 0.5)
        return cls(Mask(shape, shifted(inner, probability.box), values[inner] > 0.5), values[inner].astype(np.float16))


@dataclass(frozen=True, eq=False)
class Candidate:
    probability: Patch
    dropped: tuple[int, ...] = ()
    """The voxels of each piece that it leaves out."""


def candidates(probability: Patch, *, single: bool, fixed_place: bool | None) -> Iterator[Candidate]:
    """What the structure may be, likeliest first. If it is an organ of one piece: each large piece, without strays.

    One piece in training proves nothing for a lesion, which may lie anywhere. If it is not known which of the two a
    structure is, only pieces that the network doubts count as strays.
    """
    if not (above := (probability.values > 0.5).numpy()).any():
        return
    inner = grow(bounding_box(above), (1, 1, 1), above.shape)
    probability, above = Patch(shifted(inner, probability.box), probability.values[inner]), above[inner]
    if not single or fixed_place is False:
        yield Candidate(probability)
        return
    pieces, _ = ndimage.label(above, np.ones((3, 3, 3)))
    numbers, values = pieces[above], probability.values.numpy()[above]
    mass, voxels = np.bincount(numbers, values - 0.5), np.bincount(numbers)
    sure = np.bincount(numbers, values > SURE) > 0
    for main in np.sort(mass[1:])[::-1][:TRIES]:
        kept = (mass <= main) & ((mass >= STRAY * main) | (sure & (fixed_place is None)))
        kept[0] = True
        inner = grow(bounding_box(kept[pieces] & above), (1, 1, 1), above.shape)
        remaining = probability.values[inner] * probability.values.new_tensor(kept[pieces[inner]])
        yield Candidate(Patch(shifted(inner, probability.box), remaining), tuple(voxels[~kept].tolist()))


def join(patches: Sequence[Patch], weights: Sequence[float]) -> Patch:
    """The weighted sum of patches."""
    box = hull([patch.box for patch in patches])
    values = torch.zeros(sizes(box))
    for patch, weight in zip(patches, weights, strict=True):
        if patch.values.numel():
            values[relative(patch.box, box)].add_(patch.values, alpha=weight)
    return Patch(box, values)
