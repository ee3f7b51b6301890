"""What to review: an estimate of each mask's Dice, and notes on what is odd about it."""

from dataclasses import replace

import numpy as np

from medcss.inference.member import KnownStructure
from medcss.inference.postprocessing import StructurePrediction
from medcss.io.volume import Volume

EMPTY, DROPPED, ODD_VOLUME, CUT = "empty", "pieces dropped", "volume unlike training", "cut by the scan's edge"
EXPONENT = 2.5
"""Networks are too sure. On validation patients, Dice was their own expectation to a power of 1.9 to 2.9."""
PRIOR_PATIENTS = 6
"""That experience counts as so many held-out patients."""
CALIBRATIONS = (0.25, 4.0)
VOLUME_DEVIATIONS = 3.0


def assessed(found: StructurePrediction, known: KnownStructure, image: Volume, *, dropped: bool) -> StructurePrediction:
    """The same prediction, with its confidence and notes."""
    if not found.mask.voxels:
        return replace(found, confidence=0.0, notes=(EMPTY,))
    notes = {
        DROPPED: dropped,
        ODD_VOLUME: abs(known.volume_deviations(found.mask.voxels * image.voxel_ml)) > VOLUME_DEVIATIONS,
        CUT: any(
            n > 1 and (side.start == 0 or side.stop == n) for side, n in zip(found.mask.box, image.shape, strict=True)
        ),
    }
    confidence = expected_dice(found) ** (EXPONENT * known.calibration)
    return replace(found, confidence=round(confidence, 3), notes=tuple(n for n in notes if notes[n]))


def expected_dice(found: StructurePrediction) -> float:
    """The Dice between the mask and its own probabilities."""
    values = found.probability.values.float().numpy()
    return float(2 * values.sum(where=values > 0.5) / (np.count_nonzero(values > 0.5) + values.sum()))


def recalibrated(calibration: float, confidence: float, dice: float, patients: int) -> float:
    """From the mean confidence under `calibration`, and the mean Dice, of so many held-out patients."""
    factor = np.log(np.clip(dice, 0.05, 0.995)) / np.log(np.clip(confidence, 0.05, 0.995))
    return round(float(np.clip(calibration * factor ** (patients / (patients + PRIOR_PATIENTS)), *CALIBRATIONS)), 2)
