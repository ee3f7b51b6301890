"""Summed feature products, from which a classifier is solved in closed form."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Moments:
    """G = Σ w φφᵀ and Q = Σ w φyᵀ over one cohort, in which all of `structures` were annotated."""

    structures: tuple[str, ...]
    gram: np.ndarray
    """G's upper triangle, row by row: D(D + 1)/2 numbers."""
    targets: np.ndarray
    """Q: (D, structure)."""

    def __add__(self, other: Self) -> Self:
        if self.structures != other.structures:
            raise ValueError("only moments of the same structures add")
        gram, targets = np.add(self.gram, other.gram, dtype=float), np.add(self.targets, other.targets, dtype=float)
        return type(self)(self.structures, gram, targets)
