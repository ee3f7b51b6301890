"""Membership AUC and prototype error against ε, on the brainstem's features in head_neck's 99 training patients."""

import argparse
import operator
from functools import reduce
from pathlib import Path

import numpy as np
from common import print_table

from medcss.config import load_config
from medcss.inference.embedding import MaskEmbedder
from medcss.io.dataset import read_dataset
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.privacy.leakage import prototype_auc
from medcss.privacy.noise import add_noise

NAME, OTHERS, TRIALS = "brainstem", 33, 30

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("data", type=Path, help="the folder that holds head_neck")
data = arguments.parse_args().data / "head_neck"

frozen, patients = FrozenEncoder(load_config()), []
for case in (case for n in range(3) for case in read_dataset(data / f"step{n}.json", NAME).cases):
    image = case.load_image()
    patients.append(MaskEmbedder(image, frozen).embed(case.load_labels(image, [NAME]).masks[NAME]))
means, random = np.array([patient.mean for patient in patients]), np.random.default_rng(0)


def trial(size: int, epsilon: float | None) -> tuple[float, float]:
    members, others, _ = np.split(random.permutation(len(patients)), [size, size + OTHERS])
    exact = reduce(operator.add, (patients[n] for n in members))
    released = add_noise({NAME: exact}, epsilon)[NAME] if epsilon else exact
    # A noisy count would only rescale the mean, so the attacker is granted the true length.
    auc = prototype_auc(released.direction * np.linalg.norm(exact.mean), means[members], means[others])
    return auc, np.degrees(np.arccos(min(released.direction @ exact.direction, 1)))


def cells(size: int, epsilon: float | None) -> tuple[str, str]:
    auc, degrees = np.mean([trial(size, epsilon) for _ in range(TRIALS)], axis=0)
    return f"{auc:.2f}", f"{degrees:.0f}°"


sizes = (11, 33, 66)
print_table(
    ("ε", *(f"{size} patients: {column}" for size in sizes for column in ("AUC", "error"))),
    [
        (epsilon or "exact", *(cell for size in sizes for cell in cells(size, epsilon)))
        for epsilon in (None, 32, 8, 2, 1)
    ],
)
