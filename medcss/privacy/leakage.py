"""Membership tests: how well someone who holds a scan, and what a step stored, tells that the scan was used."""

import math
from collections.abc import Sequence

import numpy as np

from medcss.kinds import Learned
from medcss.store.schema import Leakage

Z_95 = 1.96


def leakage(target: Learned, members: np.ndarray, others: Sequence[float]) -> Leakage:
    """From scores that are higher for likelier members. `members` may have a row of its own for each of `others`.

    An AUC's variance is at most A(1 − A) over the smaller group's size, so Wilson's interval for that size is safe.
    """
    column = np.asarray(others)[:, None]
    auc = float(np.mean((members > column) + 0.5 * (members == column)))
    spread = Z_95**2 / min(members.shape[-1], len(others))
    middle, half = auc + spread / 2, math.sqrt(spread * auc * (1 - auc) + spread**2 / 4)
    low, high = (min(max((middle + sign * half) / (1 + spread), 0), 1) for sign in (-1, 1))
    return Leakage(
        target=target,
        auc=round(auc, 2),
        low=round(low, 2),
        high=round(high, 2),
        members=members.shape[-1],
        others=len(others),
    )


def prototype_leakage(released: np.ndarray, members: np.ndarray, others: np.ndarray) -> Leakage:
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
    return leakage("prototypes", np.array(scores), own)
