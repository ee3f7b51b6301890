"""Labels that a model draws on unlabelled scans, for self-training and for distilling bundles into a decoder."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medcss.inference.ensemble import Ensemble
from medcss.io.ahead import read_ahead
from medcss.io.dataset import Case
from medcss.io.volume import Labels, Mask, Volume

KEPT = 0.75
"""Of each structure's masks, this share is learned from: those with the highest confidence."""


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """An annotation that is held in memory."""

    path: Path
    masks: Mapping[str, Mask]

    @property
    def names(self) -> Sequence[str]:
        return list(self.masks)

    def read(self, image: Volume, names: Sequence[str]) -> Labels:
        return Labels({name: self.masks[name] for name in names})

    def is_unreviewed(self) -> bool:
        return True


def pseudo_labelled(
    ensemble: Ensemble, cases: Sequence[Case], names: Sequence[str], seconds: float, report: Callable[[float], None]
) -> list[Case]:
    """As many of the cases as the time allows. A structure that was not found, or was doubtful, is left unknown."""
    deadline = time.monotonic() + seconds
    found: dict[str, dict[Case, tuple[float, Mask]]] = {name: {} for name in names}
    for done, (case, loading) in enumerate(read_ahead(cases, Case.load_image)):
        if done and time.monotonic() > deadline:
            break
        report(done / len(cases))
        for name, structure in ensemble.predict(loading.result(), names).structures.items():
            if structure.mask.voxels:
                found[name][case] = structure.confidence or 0.0, structure.mask
    masks: dict[Case, dict[str, Mask]] = {case: {} for case in cases}
    for name, own in found.items():
        ranked = sorted(own.items(), key=lambda item: -item[1][0])
        for case, (_, mask) in ranked[: int(np.ceil(KEPT * len(ranked)))]:
            masks[case][name] = mask
    return [
        replace(case, annotations=(PseudoLabels(Path(case.name), own),), spell=str)
        for case, own in masks.items()
        if own
    ]
