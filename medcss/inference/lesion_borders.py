"""Where a lesion ends, from the closed form's scores.

Lesions differ in contrast, and a linear model's scores follow it. So the border is drawn at a share of the peak in
each scan, as it is around uptake in PET, and not at one score for all.
"""

import numpy as np
import torch
from scipy import ndimage

SMOOTHING = (0.5, 2.0, 2.0)
"""A Gaussian's deviations, in slices and pixels."""
OF_PEAK = 0.4
RIVAL = 0.9
"""Another piece counts if its peak has this share of the highest, or reaches the mean score of a lesion."""


def above_border(scores: torch.Tensor, least_peak: float) -> torch.Tensor:
    """By how much each (slice, row, column) score lies above the border, and -inf in pieces that do not count.

    Scores are shares of the structure's mean score. If none reaches `least_peak`, there is no lesion.
    """
    smooth = ndimage.gaussian_filter(scores.numpy(), SMOOTHING, mode="constant")
    peak = float(smooth.max(initial=0))
    margins = smooth - OF_PEAK * peak
    pieces, _ = ndimage.label(margins > 0, np.ones((3, 3, 3)))
    seeds = smooth >= max(min(RIVAL * peak, 1), least_peak)
    stray = (pieces > 0) & ~np.isin(pieces, pieces[seeds])
    return torch.from_numpy(np.where(stray | ~seeds.any(), -np.inf, margins))
