"""The statistics of a `branch` or `moments` step, summed patient by patient."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeVar

import numpy as np

from medcss.errors import DataError
from medcss.inference.embedding import MaskEmbedder
from medcss.io.dataset import Case, Dataset
from medcss.io.volume import Labels, Volume
from medcss.memory.moments import Moments
from medcss.memory.prototype import Prototype
from medcss.memory.statistics import Statistics
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.plan import Preprocessing
from medcss.privacy.leakage import leakage, prototype_leakage
from medcss.store.schema import Leakage
from medcss.training.moments import scan_moments

PROBES = 12
"""The most patients, on either side, whose own moments are held for the membership test."""
ROUNDING = 0.025
"""bf16 moves a prototype by up to 0.014 from where fp32 puts it. Two patients lie 0.2 to 0.5 apart."""

Key = TypeVar("Key")
Sum = TypeVar("Sum", Moments, Prototype)


@dataclass
class Tally:
    """The training patients, or the held-out ones. What is kept by patient never leaves memory."""

    moments: dict[tuple[str, ...], Moments] = field(default_factory=dict)
    looks: dict[str, dict[str, Prototype]] = field(default_factory=dict)
    """By structure and patient."""
    probes: dict[str, Moments] = field(default_factory=dict)
    """By patient, for the first group of structures."""

    def patients(self, name: str) -> list[Prototype]:
        return [look.as_one_patient() for look in self.looks.get(name, {}).values()]


class StatisticsAccumulator:
    def __init__(self, dataset: Dataset, view: Preprocessing, frozen: FrozenEncoder) -> None:
        self.names, self.view, self.frozen = dataset.structures, view, frozen
        self.members, self.others = Tally(), Tally()
        groups: dict[tuple[bool, ...], list[str]] = {}
        for name in self.names:
            groups.setdefault(tuple(name in case.annotated for case in dataset.cases), []).append(name)
        self.groups = [tuple(group) for group in groups.values()]

    def add(self, case: Case, image: Volume, labels: Labels, scan: PreprocessedCase, *, held_out: bool) -> None:
        tally, embedder = self.others if held_out else self.members, MaskEmbedder(image, self.frozen)
        for name, mask in labels.masks.items():
            if scan.shows(name) and (look := embedder.embed(mask)):
                _accumulate(tally.looks.setdefault(name, {}), case.patient, look)
        for group in self.groups:
            if group[0] in labels.masks:
                moments = scan_moments(scan, group, self.view, self.frozen)
                _accumulate(tally.moments, group, moments)
                if group == self.groups[0] and len(tally.probes) < PROBES:
                    tally.probes.setdefault(case.patient, moments)

    def statistics(self, *, with_held_out: bool) -> Statistics:
        tallies = [self.members, self.others] if with_held_out else [self.members]
        prototypes = {}
        for name in self.names:
            if not (patients := [patient for tally in tallies for patient in tally.patients(name)]):
                raise outside_the_body(name)
            prototypes[name] = reduce(operator.add, patients)
        moments = (reduce(operator.add, (t.moments[g] for t in tallies if g in t.moments)) for g in self.groups)
        return Statistics(prototypes, tuple(moments))

    def leakage(self) -> list[Leakage]:
        """Of the training patients' statistics, against the held-out patients."""
        found = []
        name = max(self.names, key=lambda name: len(self.others.looks.get(name, ())))
        members, others = (np.array([p.mean for p in tally.patients(name)]) for tally in (self.members, self.others))
        if len(others) > 1:
            found.append(prototype_leakage(members.mean(0), members, others))
        if count := len(self.others.probes):
            probes = [*self.others.probes.values(), *self.members.probes.values()]
            scores = -np.array(self.members.moments[self.groups[0]].leverage(probes))
            found.append(leakage("moments", scores[count:], scores[:count].tolist()))
        return found


def outside_the_body(name: str) -> DataError:
    return DataError(f"'{name}' lies outside the body in every scan. Check that labels and scans match.")


def _accumulate(sums: dict[Key, Sum], key: Key, part: Sum) -> None:
    sums[key] = sums[key] + part if key in sums else part


def same_cohort(first: Statistics, second: Statistics) -> Sequence[str]:
    """The structures whose prototypes are so alike in both that the same patients must be behind them."""
    return [
        name
        for name, a in first.prototypes.items()
        if name in second.prototypes and _is_same(a, second.prototypes[name])
    ]


def _is_same(a: Prototype, b: Prototype) -> bool:
    between_cohorts = np.sqrt(2 * a.patient_variance / a.count) if a.count > 1 else np.inf
    distance = float(np.linalg.norm(a.mean - b.mean))
    return a.count == b.count and distance < min(ROUNDING, between_cohorts / 2 + 2e-3)
