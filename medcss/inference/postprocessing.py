"""From probabilities on a step's grid to a mask on the scan's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from medcss.io.boxes import Box, bounding_box, grow, hull, relative, shifted, sizes
from medcss.io.volume import Mask
from medcss.preprocessing.grid import CroppedArray

STRAY = 0.2
"""Of an organ that comes in one piece, a second piece counts only above this share of the first."""
FAR_MM = 40.0
"""A piece that lies farther than this from the first never counts."""
SURE = 0.9
TRIES = 3

Impostors = Callable[[Sequence[CroppedArray]], Sequence[int]]
"""Given an organ's large pieces, the numbers of those that are something else."""


@dataclass(frozen=True, eq=False)
class StructurePrediction:
    mask: Mask
    probability: CroppedArray
    """On the scan's own grid, in half precision."""
    confidence: float | None = None
    """An estimate of the mask's Dice. None if the structure was not looked for."""
    notes: tuple[str, ...] = ()
    """Reasons to review it."""

    @classmethod
    def of(cls, probability: CroppedArray, shape: tuple[int, ...]) -> Self:
        above = probability.values.numpy() > 0.5
        inner = bounding_box(above)
        mask = Mask(shape, shifted(inner, probability.box), above[inner].copy())
        return cls(mask, CroppedArray(probability.box, probability.values.half()))

    @property
    def mask_probabilities(self) -> np.ndarray:
        """With the shape of the mask's box."""
        return self.probability.values.numpy()[relative(self.mask.box, self.probability.box)]


@dataclass(frozen=True, eq=False)
class Candidate:
    probability: CroppedArray
    dropped: tuple[int, ...] = ()
    """The voxels of each piece that it leaves out."""


def candidates(
    probability: CroppedArray,
    spacing: Sequence[float],
    *,
    single: bool,
    fixed_place: bool | None,
    impostors: Impostors = lambda pieces: (),
) -> Iterator[Candidate]:
    """What the structure may be, likeliest first. If it is an organ of one piece: each large piece, without strays.

    One piece in training proves nothing for a lesion, which may lie anywhere. If it is not known which of the two a
    structure is, only pieces that the network doubts count as strays.
    """
    if not (above := (probability.values > 0.5).numpy()).any():
        return
    inner = grow(bounding_box(above), (1, 1, 1), above.shape)
    probability, above = CroppedArray(shifted(inner, probability.box), probability.values[inner]), above[inner]
    if not single or fixed_place is False:
        yield Candidate(probability)
        return
    pieces, _ = ndimage.label(above, np.ones((3, 3, 3)))
    numbers, values = pieces[above], probability.values.numpy()[above]
    mass, voxels = np.bincount(numbers, values - 0.5), np.bincount(numbers)
    sure = np.bincount(numbers, values > SURE) > 0
    boxes = ndimage.find_objects(pieces)

    def only(kept: np.ndarray) -> CroppedArray:
        inner = grow(bounding_box(kept[pieces] & above), (1, 1, 1), above.shape)
        remaining = probability.values[inner] * probability.values.new_tensor(kept[pieces[inner]] | ~above[inner])
        return CroppedArray(shifted(inner, probability.box), remaining)

    largest = 1 + np.argsort(-mass[1:], kind="stable")[:TRIES]
    rivals = largest[mass[largest] >= STRAY * mass[largest[0]]]
    if fixed_place and len(rivals) > 1:
        mass[rivals[list(impostors([only(np.arange(len(mass)) == rival) for rival in rivals]))]] = 0
    for main in largest[mass[largest] > 0]:
        kept = (mass <= mass[main]) & ((mass >= STRAY * mass[main]) | (sure & (fixed_place is None)))
        for piece in np.flatnonzero(kept[1:]) + 1 if fixed_place else ():
            kept[piece] = _gap_mm(boxes[piece - 1], boxes[main - 1], spacing) <= FAR_MM
        yield Candidate(only(kept), tuple(voxels[1:][~kept[1:]].tolist()))


def _gap_mm(first: Box, second: Box, spacing: Sequence[float]) -> float:
    gaps = [max(a.start - b.stop, b.start - a.stop, 0) for a, b in zip(first, second, strict=True)]
    return float(np.linalg.norm(np.multiply(gaps, spacing)))


def join(patches: Sequence[CroppedArray], weights: Sequence[float]) -> CroppedArray:
    """The weighted sum of patches."""
    box = hull([patch.box for patch in patches])
    values = torch.zeros(sizes(box))
    for patch, weight in zip(patches, weights, strict=True):
        if patch.values.numel():
            values[relative(patch.box, box)].add_(patch.values, alpha=weight)
    return CroppedArray(box, values)
