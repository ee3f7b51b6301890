"""Where a structure ends, from the closed form's scores, which are shares of its mean score in training.

A linear model's scores follow a structure's contrast, which differs from scan to scan. So one threshold says only
whether the structure is there. Its border lies at a share of what it scores in the scan at hand.
"""

import numpy as np
import torch
from scipy import ndimage

from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.plan import Preprocessing

THRESHOLD = 0.58
"""A piece counts if it passes this score somewhere. An organ ends at this share of its mean."""
INSIDE = 0.5
"""That mean is of the scores above this."""
OF_PEAK = 0.35
"""A lesion is less even, and ends at this share of its peak, as uptake does in PET."""
SMOOTHING_PIXELS = 0.6
SHARPNESS, SEARCH_SHARPNESS = 10.0, 7.0
"""How quickly a probability rises with the score. The search must keep every score that may lie within a border."""


def provisional(scores: torch.Tensor) -> torch.Tensor:
    """Probabilities for the search, from which `with_border` recovers the scores."""
    return (SEARCH_SHARPNESS * (scores - THRESHOLD)).sigmoid()


def with_border(found: CroppedArray, view: Preprocessing, *, lesion: bool) -> CroppedArray:
    """One structure's probabilities in a whole scan, from its provisional ones."""
    scores = (found.values.float().logit(eps=2**-12) / SEARCH_SHARPNESS + THRESHOLD).clamp_min_(0).numpy()
    if not (seeds := scores > THRESHOLD).any():
        return found
    if lesion:
        border = min(OF_PEAK * scores.max(), THRESHOLD)
    else:
        border = THRESHOLD * scores[scores > INSIDE].mean()
        across = min(view.pixel_mm / view.slice_mm, 1)
        scores = ndimage.gaussian_filter(scores, SMOOTHING_PIXELS * np.array([across, 1, 1]), truncate=2)
    pieces, count = ndimage.label(scores > border, np.ones((3, 3, 3)))
    kept = np.zeros(count + 1, bool)
    kept[0] = kept[pieces[seeds]] = True
    probability = torch.from_numpy(SHARPNESS * (scores - border)).sigmoid_()
    return CroppedArray(found.box, probability.mul_(torch.from_numpy(kept[pieces] & (scores > 0))))
