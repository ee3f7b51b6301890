"""A structure's mean feature direction, spread and count."""

from dataclasses import dataclass
from typing import Self

import numpy as np

NORM_CLIP = 64.0
"""One patient adds no larger a feature norm than this. It is fixed in advance, as differential privacy requires."""

SCALARS = 4


@dataclass(frozen=True, eq=False)
class Prototype:
    """Sums over features f and their directions f̂ = f/‖f‖. Adding two prototypes pools what is behind them.

    `star` and `pmcd` sum over feature cells. `branch` and `moments` sum over patients (see `as_one_patient`).
    """

    sums: np.ndarray
    """[count, Σ‖f‖, Σ‖f‖², Σ‖m‖², Σf̂ (d numbers), Σf̂² (d numbers)], where m is one patient's mean f̂."""

    @classmethod
    def of(cls, features: np.ndarray) -> Self:
        """From (n, d) features."""
        features = features.astype(np.float64)
        norms = np.linalg.norm(features, axis=1)
        units = features / np.maximum(norms, 1e-12)[:, None]
        return cls(np.concatenate([[len(norms), norms.sum(), norms @ norms, 0], units.sum(0), (units**2).sum(0)]))

    def __add__(self, other: Self) -> Self:
        return type(self)(np.add(self.sums, other.sums, dtype=np.float64))

    def with_count(self, count: float) -> Self:
        """The same distribution, standing for `count` observations."""
        return type(self)(self.sums.astype(np.float64) * (count / self.count))

    def as_one_patient(self) -> Self:
        """One observation of bounded size: count 1, norms clipped, and ‖m‖², ‖Σf̂‖ and ‖Σf̂²‖ at most 1."""
        sums = self.with_count(1).sums
        sums[1:SCALARS] = min(sums[1], NORM_CLIP), min(sums[2], NORM_CLIP**2), self.mean @ self.mean
        return type(self)(sums)

    @property
    def count(self) -> float:
        return float(self.sums[0])

    @property
    def width(self) -> int:
        return (len(self.sums) - SCALARS) // 2

    @property
    def mean(self) -> np.ndarray:
        """The mean of f̂."""
        return self.sums[SCALARS : SCALARS + self.width].astype(np.float64) / self.count

    @property
    def direction(self) -> np.ndarray:
        """μ, the mean of f̂ brought to unit length."""
        return self.mean / max(float(np.linalg.norm(self.mean)), 1e-12)

    @property
    def spread(self) -> np.ndarray:
        """σ, each channel's root-mean-square deviation of f̂ from μ."""
        squares = self.sums[SCALARS + self.width :] / self.count
        return np.sqrt(np.maximum(squares - 2 * self.direction * self.mean + self.direction**2, 0))

    @property
    def norm_mean(self) -> float:
        return float(self.sums[1]) / self.count

    @property
    def norm_std(self) -> float:
        """The sample standard deviation of ‖f‖."""
        deviations = float(self.sums[2]) - self.count * self.norm_mean**2
        return float(np.sqrt(max(deviations, 0) / max(self.count - 1, 1)))

    @property
    def patient_variance(self) -> float:
        """The sample variance of patients' means, summed over channels."""
        deviations = float(self.sums[3]) - self.count * float(self.mean @ self.mean)
        return max(deviations, 0) / max(self.count - 1, 1)
