"""From probabilities on a step's grid to a mask on the scan's own."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from medcss.data.grid import Grid, Patch
from medcss.io.volume import Mask, bounding_box

STRAY = 0.2
"""Of a structure that comes in one piece, a second piece counts only above this share of the first."""


@dataclass(frozen=True, eq=False)
class Finding:
    mask: Mask
    confidence: np.ndarray
    """Probabilities, with the shape of the mask's box."""


def to_finding(probability: Patch, grid: Grid, *, single: bool) -> Finding:
    values = probability.values
    if single and values.numel():
        pieces, _ = ndimage.label((values > 0.5).numpy(), np.ones((3, 3, 3)))
        size = np.bincount(pieces.ravel())
        stray = size < STRAY * size[1:].max(initial=0)
        stray[0] = False
        values = values * values.new_tensor(~stray[pieces])
    box, confidence = grid.leave(Patch(probability.box, values))
    inner = bounding_box(confidence > 0.5)
    box = tuple(slice(s.start + b.start, s.stop + b.start) for s, b in zip(inner, box, strict=True))
    return Finding(Mask(grid.source_shape, box, confidence[inner] > 0.5), confidence[inner].astype(np.float16))
