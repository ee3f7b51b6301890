"""Patient-level differential privacy for a step's prototypes: OpenDP's Gaussian mechanism on their sums."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from medcss.memory.prototype import NORM_CLIP, SCALARS, Prototype
from medcss.store.privacy_budget import DELTA, MIN_EPSILON

SIDE_WEIGHT = 0.25
"""The size of each other field next to the mean direction, which matters most and so gets the least noise."""
PATIENT_NORM = math.sqrt(1 + (SCALARS + 1) * SIDE_WEIGHT**2)
"""The largest L2 norm of one patient's weighted sums, for one structure."""
ROUNDING_MARGIN = 1.01
"""Stored sums are float32, so two cohorts' sums can differ by a little more than the patient between them."""


def add_noise(prototypes: Mapping[str, Prototype], epsilon: float) -> dict[str, Prototype]:
    """An (ε, DELTA)-private release of all `prototypes`, each a sum of `as_one_patient()` over distinct patients.

    The noise comes from the operating system, so it never repeats, and each call spends ε anew.
    """
    mechanism = _gaussian(noise_scale(epsilon, len(prototypes)))
    noisy = {}
    for name, prototype in sorted(prototypes.items()):  # their order may come from the data
        weights = field_weights(prototype.width)
        noisy[name] = _plausible(np.array(mechanism((prototype.sums * weights).tolist())) / weights)
    return noisy


def field_weights(width: int) -> np.ndarray:
    """Factors that bring one patient's Σf̂ to at most 1 in norm, and each other field to at most SIDE_WEIGHT."""
    bounds = np.array([1, NORM_CLIP, NORM_CLIP**2, 1])
    return np.concatenate([SIDE_WEIGHT / bounds, np.ones(width), np.full(width, SIDE_WEIGHT)])


@cache
def noise_scale(epsilon: float, structures: int) -> float:
    """The smallest standard deviation that OpenDP accepts for a patient who adds to every structure."""
    import opendp.prelude as dp

    sensitivity = ROUNDING_MARGIN * PATIENT_NORM * math.sqrt(structures)

    def suffices(scale: float) -> bool:
        return dp.c.make_zCDP_to_approxDP(_gaussian(scale)).map(sensitivity).epsilon(DELTA) <= epsilon

    return dp.binary_search(suffices, bounds=(sensitivity / 100, sensitivity * 10 / MIN_EPSILON))


def _gaussian(scale: float) -> Any:
    import opendp.prelude as dp

    dp.enable_features("contrib")
    return dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T=float, nan=False)), dp.l2_distance(T=float), scale)


def _plausible(sums: np.ndarray) -> Prototype:
    """Bring noisy scalars back into their range. It uses no data, so it costs no privacy."""
    count = max(sums[0], 1.0)
    sums[:SCALARS] = np.clip(sums[:SCALARS], [1, 0, 0, 0], count * np.array([1, NORM_CLIP, NORM_CLIP**2, 1]))
    return Prototype(sums)
