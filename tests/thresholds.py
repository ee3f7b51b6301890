"""An ensemble with no network: each structure is whatever is brighter than its step's number.

A mask's confidence is a hundredth of its voxels.
"""

from pathlib import Path

import numpy as np
import torch

from medcss.inference import ensemble
from medcss.inference.postprocessing import StructurePrediction
from medcss.io.volume import Mask
from medcss.preprocessing.grid import CroppedArray
from tests.io.phantom import save

MILLILITRE = np.diag([10.0, 10, 10, 1])


class Thresholds:
    seen = None

    def __init__(self, config, steps):
        self.levels = {name: step.number for step in steps for name in step.record.names}

    def predict(self, image, names=None):
        if self.seen is not None:
            self.seen.append(image)
        findings = {}
        for name in names or self.levels:
            mask = Mask.of(image.array[0] > self.levels[name])
            probability = CroppedArray(mask.box, torch.tensor(mask.inside).float())
            findings[name] = StructurePrediction(mask, probability, confidence=min(mask.voxels / 100, 1))
        return ensemble.CasePrediction(findings, {}, (), {})

    def predict_after(self, image, counts, names=None):
        return [self.predict(image, names) for _ in counts]


def bright(ml):
    return 9 * (np.arange(120).reshape(4, 5, 6) < ml).astype(np.int16)


def scan(path, ml):
    return save(Path(path), bright(ml), MILLILITRE)
