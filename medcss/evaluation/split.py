"""Which patients are held out of training, to score it."""

import math
from collections import Counter
from collections.abc import Mapping, Set

import numpy as np

FEWEST_PATIENTS = 5
"""A smaller cohort cannot spare one."""
MOST_HELD_OUT = 12


def hold_out(structures: Mapping[str, Set[str]], share: float, seed: int) -> set[str]:
    """Given each patient's labelled structures. No structure loses more than a third of its patients, or `share`."""
    patients = list(structures)
    wanted = min(math.ceil(share * len(patients)), MOST_HELD_OUT) if len(patients) >= FEWEST_PATIENTS else 0
    counts = Counter(name for names in structures.values() for name in names)
    spare = {name: int(count * max(share, 1 / 3)) for name, count in counts.items()}
    shuffled = [patients[n] for n in np.random.default_rng(seed).permutation(len(patients))]
    held: set[str] = set()
    # A patient with more structures labelled scores more of them.
    for patient in sorted(shuffled, key=lambda patient: -len(structures[patient])):
        if len(held) < wanted and all(spare[name] for name in structures[patient]):
            held.add(patient)
            spare |= {name: spare[name] - 1 for name in structures[patient]}
    return held
