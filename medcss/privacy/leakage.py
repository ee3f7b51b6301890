"""Membership tests: how well someone who holds a scan, and what a step stored, tells that the scan was used."""

import math
from collections.abc import Sequence

import numpy as np

from medcss.kinds import Learned
from medcss.store.schema import Leakage

Z_95 = 1.96


def auc(members: np.ndarray, others: Sequence[float]) -> float:
    """From scores that are higher for likelier members. `members` may have a row of its own for each of `others`."""
    column = np.asarray(others)[:, None]
    return float(np.mean((members > column) + 0.5 * (members == column)))


def leakage(target: Learned, area: float, members: int, others: int) -> Leakage:
    """An AUC's variance is at most A(1 − A) over the smaller group's size, so Wilson's interval for that is safe."""
    spread = Z_95**2 / min(members, others)
    middle, half = area + spread / 2, math.sqrt(spread * area * (1 - area) + spread**2 / 4)
    low, high = (min(max((middle + sign * half) / (1 + spread), 0), 1) for sign in (-1, 1))
    return Leakage(
        target=target, auc=round(area, 2), low=round(low, 2), high=round(high, 2), members=members, others=others
    )


def prototype_auc(released: np.ndarray, members: np.ndarray, others: np.ndarray) -> float:
    """The attack asks whether a patient's mean feature leans the way that `released` leans from other people's.

    For each non-member, the remaining ones are the attacker's reference. It needs two at least.
    """
    reference = (others.sum(0) - others) / (len(others) - 1)
    # Channels that vary together would drown the rest, so the attacker whitens with what the reference shows.
    scores, own = [], []
    for n, middle in enumerate(reference):
        rest = np.delete(others, n, axis=0) - middle
        shrunk = rest.T @ rest / len(rest)
        shrunk += (np.trace(shrunk) / len(shrunk) + 1e-9) * np.eye(len(shrunk))
        lean = np.linalg.solve(shrunk, released - middle)
        scores.append(members @ lean)
        own.append(float(others[n] @ lean))
    return auc(np.array(scores), own)
