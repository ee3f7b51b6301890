"""Summed feature products, from which a classifier is solved in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

RIDGE = 0.003
"""λ, as a share of the features' mean variance."""
TARGETS = 2
"""y has two entries for a structure: whether a sample is in it, and whether it is in or near it."""


@dataclass(frozen=True, eq=False)
class Moments:
    """G = Σ φφᵀ and Q = Σ φyᵀ over one cohort, in which all of `structures` were annotated. φ₀ is always 1."""

    structures: tuple[str, ...]
    gram: np.ndarray
    """G's upper triangle, row by row: D(D + 1)/2 numbers."""
    targets: np.ndarray
    """Q: (D, TARGETS · structure), with each structure's columns side by side."""

    @classmethod
    def of(cls, structures: Sequence[str], gram: np.ndarray, targets: np.ndarray) -> Self:
        """From the whole of G."""
        return cls(tuple(structures), gram[_upper(len(gram))], targets)

    def __add__(self, other: Self) -> Self:
        if self.structures != other.structures:
            raise ValueError("only moments of the same structures add")
        gram, targets = np.add(self.gram, other.gram, dtype=float), np.add(self.targets, other.targets, dtype=float)
        return type(self)(self.structures, gram, targets)

    def divided(self, divisor: float) -> Self:
        return type(self)(self.structures, self.gram / divisor, self.targets / divisor)

    def only(self, structures: Sequence[str]) -> Self:
        columns = [TARGETS * self.structures.index(name) + n for name in structures for n in range(TARGETS)]
        return type(self)(tuple(structures), self.gram, self.targets[:, columns])

    def solve(self, ridge: float = RIDGE) -> np.ndarray:
        """W = (G + λI)⁻¹Q, with each column scaled so that its own samples score 1 on average.

        Least squares shrinks a rare class's scores. The sums alone tell by how much, so the calibration merges too.
        """
        from scipy import linalg

        weights = linalg.cho_solve((self._factor(ridge), False), self.targets.astype(float), check_finite=False)
        own_score = (weights * self.targets).sum(0) / np.maximum(self.targets[0], 1e-9)
        return weights / np.maximum(own_score, 0.05)

    def leverage(self, features: np.ndarray) -> np.ndarray:
        """φᵀ(G + λI)⁻¹φ for each row of `features`. It is lower for samples that are in G."""
        from scipy import linalg

        whitened = linalg.solve_triangular(self._factor(RIDGE), features.T, trans="T", check_finite=False)
        return np.asarray((whitened**2).sum(0))

    def _factor(self, ridge: float) -> np.ndarray:
        from scipy import linalg

        size = len(self.targets)
        gram = np.zeros((size, size))
        gram[_upper(size)] = self.gram
        variance = np.mean(gram.diagonal() - gram[0] ** 2 / max(gram[0, 0], 1))
        gram[np.diag_indices(size)] += ridge * variance + 1e-5 * gram.diagonal().mean() + 1e-9
        return linalg.cholesky(gram, overwrite_a=True, check_finite=False)


@cache
def _upper(size: int) -> np.ndarray:
    return ~np.tri(size, k=-1, dtype=bool)
