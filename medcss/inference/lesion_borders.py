"""Where a lesion ends, from the closed form's scores.

Lesions differ in contrast, and a linear model's scores follow it. So the border is drawn at a share of each scan's
peak, as it is around uptake in PET, and not at one score for all. Scores are shares of a lesion's mean score.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage

from medcss.inference.closed_form import BORDER
from medcss.inference.member import Screen
from medcss.inference.slices import PlaneProbabilities, SliceInferer, SlicePredictor
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray

GENTLE = replace(BORDER, sharpness=6.0)
"""Under it, the search keeps every score that may lie within a border."""
OF_PEAK = 0.35
CALIBRATION = 0.5
"""These probabilities are less sure than a network's, for the same Dice."""


@dataclass(frozen=True)
class LesionInferer:
    """For closed-form predictors with the `GENTLE` link."""

    slices: SliceInferer

    def __call__(
        self, case: PreprocessedCase, models: Sequence[SlicePredictor], screen: Screen | None = None
    ) -> list[dict[str, PlaneProbabilities]]:
        return [
            {name: redrawn(own.probability()) for name, own in found.items()}
            for found in self.slices(case, models, screen)
        ]


def redrawn(gentle: CroppedArray) -> PlaneProbabilities:
    """The pieces that pass the usual threshold somewhere, each continued down to a share of the scan's peak."""
    scores = GENTLE.scores(gentle.values.float()).numpy()
    border = replace(BORDER, threshold=min(OF_PEAK * float(scores.max(initial=0)), BORDER.threshold))
    inside = scores > border.threshold
    pieces, _ = ndimage.label(inside, np.ones((3, 3, 3)))
    kept = ndimage.binary_dilation(np.isin(pieces, pieces[scores > BORDER.threshold]), np.ones((3, 3, 3)))
    probability = border.probabilities(torch.from_numpy(scores)) * torch.from_numpy(kept)
    return PlaneProbabilities([[CroppedArray(gentle.box, probability.half())]])
