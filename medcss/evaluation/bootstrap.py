"""Confidence intervals of mean scores. Patients are resampled, since one patient's scans are not independent."""

from collections.abc import Iterable

import numpy as np
from scipy import special

RESAMPLES = 2000
LEVEL = 0.95
FEWEST_PATIENTS = 3

Interval = tuple[float, float]


def interval(scores: Iterable[tuple[str, str, float | None]]) -> Interval | None:
    """Of the mean over cases and then over structures, from (patient, structure, score). None if patients are too few.

    It is Hesterberg's expanded percentile interval, since the plain one is too narrow for few patients.
    """
    defined = [row for row in scores if row[2] is not None]
    if len({patient for patient, _, _ in defined}) < FEWEST_PATIENTS:
        return None
    patient_names, structure_names, values = zip(*defined, strict=True)
    patients, structures = (np.unique(names, return_inverse=True)[1] for names in (patient_names, structure_names))
    n = patients.max() + 1
    sums, counts = np.zeros((2, n, structures.max() + 1))
    np.add.at(sums, (patients, structures), values)
    np.add.at(counts, (patients, structures), 1)
    drawn = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES).astype(float)
    with np.errstate(invalid="ignore"):  # A resample may lack a structure.
        means = np.nanmean((drawn @ sums) / (drawn @ counts), axis=1)
    tail = special.ndtr(np.sqrt(n / (n - 1)) * special.stdtrit(n - 1, (1 - LEVEL) / 2))
    low, high = np.quantile(means, [tail, 1 - tail])
    return float(low), float(high)
