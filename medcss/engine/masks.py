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
"""Of a structure that comes in one piece, a second piece counts only above this share of the first."""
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


def candidates(probability: Patch, *, single: bool) -> Iterator[Patch]:
    """What the structure may be, likeliest first. If it comes in one piece: each large piece, without strays."""
    if not (above := (probability.values > 0.5).numpy()).any():
        return
    inner = grow(bounding_box(above), (1, 1, 1), above.shape)
    probability, above = Patch(shifted(inner, probability.box), probability.values[inner]), above[inner]
    if not single:
        yield probability
        return
    pieces, _ = ndimage.label(above, np.ones((3, 3, 3)))
    mass = np.bincount(pieces[above], probability.values.numpy()[above] - 0.5)
    for main in np.sort(mass[1:])[::-1][:TRIES]:
        kept = (mass <= main) & (mass >= STRAY * main)
        kept[0] = True
        inner = grow(bounding_box(kept[pieces] & above), (1, 1, 1), above.shape)
        values = probability.values[inner] * probability.values.new_tensor(kept[pieces[inner]])
        yield Patch(shifted(inner, probability.box), values)


def join(patches: Sequence[Patch], weights: Sequence[float]) -> Patch:
    """The weighted sum of patches."""
    box = hull([patch.box for patch in patches])
    values = torch.zeros(sizes(box))
    for patch, weight in zip(patches, weights, strict=True):
        if patch.values.numel():
            values[relative(patch.box, box)].add_(patch.values, alpha=weight)
    return Patch(box, values)
