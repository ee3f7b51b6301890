"""Finding labels that show another structure than the one that they name: swapped sides, or a wrong value."""

from collections.abc import Mapping, Sequence

import numpy as np

from medcss.errors import LabelMixUpError
from medcss.evaluation.metrics import dice
from medcss.inference.ensemble import Ensemble
from medcss.io.dataset import Case
from medcss.io.names import listed, mirrored
from medcss.io.volume import Labels, Mask
from medcss.preprocessing.fingerprint import Fingerprint

LEAST_MATCH = 0.5
MARGIN = 0.2
"""A label shows another structure if its Dice with that passes LEAST_MATCH, and that with its own by MARGIN."""
OUTLIER = 3.0
MOST_OUTLIERS = 3
"""Besides one typical case, so many are segmented whose labels lie OUTLIER times as far out as the median's."""


def refuse_mixups(ensemble: Ensemble, known: Sequence[str], fingerprints: Mapping[Case, Fingerprint]) -> None:
    """Raises LabelMixUpError if a label matches another known structure better than its own.

    A new structure has no mask of its own to match, so it is compared only with its twin on the other side.
    """
    names = dict.fromkeys(name for fingerprint in fingerprints.values() for name in fingerprint.shapes)
    rivals = {name: [k for k in known if k != name and (name in known or mirrored(name, k))] for name in names}
    rivals = {name: others for name, others in rivals.items() if others}
    for case in _suspects(fingerprints, list(rivals)):
        image = case.load_image()
        found = {name: finding.mask for name, finding in ensemble.predict(image).structures.items()}
        if problems := _mixups(case.load_labels(image, list(names)), found, rivals):
            raise LabelMixUpError(f"{case.name}: {listed(problems)}. Are sides or values swapped?")


def _suspects(fingerprints: Mapping[Case, Fingerprint], names: Sequence[str]) -> list[Case]:
    """A typical case for each name shows a mix-up in the whole cohort, and an outlier shows one of its own."""
    typical: list[Case] = []
    outliers: dict[Case, float] = {}
    for name in names:
        cases = [case for case, fingerprint in fingerprints.items() if name in fingerprint.shapes]
        offsets = np.array([fingerprints[case].shapes[name].offset_mm for case in cases])
        distances = np.linalg.norm(offsets - np.median(offsets, axis=0), axis=1)
        distances /= np.median(distances) + 1e-6
        if not any(name in fingerprints[case].shapes for case in typical):
            typical.append(cases[distances.argmin()])
        for case, distance in zip(cases, distances, strict=True):
            if distance > OUTLIER or len(cases) <= MOST_OUTLIERS:
                outliers[case] = max(distance, outliers.get(case, 0))
    farthest = sorted(outliers, key=lambda case: -outliers[case])[:MOST_OUTLIERS]
    return list(dict.fromkeys([*typical, *farthest]))


def _mixups(labels: Labels, found: Mapping[str, Mask], rivals: Mapping[str, Sequence[str]]) -> list[str]:
    def match(label: str, structure: str) -> float:
        if label not in labels.masks or structure not in found:
            return 0.0
        return dice(found[structure], labels.masks[label], labels.unknown(label)) or 0.0

    problems = []
    for name, others in rivals.items():
        own = match(name, name)
        other = max(others, key=lambda other: match(name, other))
        if match(name, other) > max(LEAST_MATCH, own + MARGIN, match(other, other)):
            problems.append(
                f"the label '{name}' matches the site's '{other}' (Dice {match(name, other):.2f}) better than its own"
                f" structure ({own:.2f})"
            )
    return problems
