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
from medcss.preprocessing.intensity import channels_for
from medcss.preprocessing.plan import Plan
from medcss.privacy.leakage import auc, leakage, prototype_auc
from medcss.store.schema import Leakage
from medcss.training.moments import case_moments
from medcss.training.thinning import Thinning

FOLDS = 4
"""The membership tests leave out each so-manyth patient in turn."""
ROUNDING = 0.025
"""bf16 moves a prototype by up to 0.014 from where fp32 puts it. Two patients lie 0.2 to 0.5 apart."""

Key = TypeVar("Key")
Sum = TypeVar("Sum", Moments, Prototype)


@dataclass
class Tally:
    """The training patients, or the held-out ones. What is kept by patient never leaves memory."""

    moments: dict[tuple[str, ...], Moments] = field(default_factory=dict)
    embeddings: dict[str, dict[str, Prototype]] = field(default_factory=dict)
    """By structure and patient."""

    def patients(self, name: str) -> list[Prototype]:
        return [embedding.as_one_patient() for embedding in self.embeddings.get(name, {}).values()]


class StatisticsAccumulator:
    def __init__(self, dataset: Dataset, plan: Plan, frozen: FrozenEncoder, seconds: float) -> None:
        """If the moments would take more than so many `seconds`, the scans are sampled more thinly."""
        self.names, self.plan, self.frozen = dataset.structures, plan, frozen
        self.members, self.others = Tally(), Tally()
        groups: dict[tuple[bool, ...], list[str]] = {}
        for name in self.names:
            groups.setdefault(tuple(name in case.annotated for case in dataset.cases), []).append(name)
        self.groups = [tuple(group) for group in groups.values()]
        self.thinning = Thinning(seconds, len(dataset.cases), rarest=min(map(sum, groups)))
        self._folds: dict[int, Moments] = {}
        self._probes: dict[str, np.ndarray] = {}
        """These two are of the first group of structures. The probes are by patient, in order."""

    def add(self, case: Case, image: Volume, labels: Labels, scan: PreprocessedCase, *, held_out: bool) -> None:
        tally = self.others if held_out else self.members
        embedder = MaskEmbedder(channels_for(self.plan.view, image), self.frozen)
        for name, mask in labels.masks.items():
            if scan.shows(name) and (embedding := embedder.embed(mask)):
                _accumulate(tally.embeddings.setdefault(name, {}), case.patient, embedding)
        with self.thinning.scan() as density:
            for group in (group for group in self.groups if group[0] in labels.masks):
                own = case_moments(scan, group, self.plan, self.frozen, density)
                _accumulate(tally.moments, group, own.moments)
                if group == self.groups[0]:
                    self._probes.setdefault(case.patient, own.probes.astype(np.float16))
                    _accumulate(self._folds, list(self._probes).index(case.patient) % FOLDS, own.moments)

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
        """Statistics are sums, so each fold of patients can be left out in turn, and every patient is tested."""
        found = []
        patients = max(([*self.members.patients(name), *self.others.patients(name)] for name in self.names), key=len)
        if len(patients) >= 2 * FOLDS:
            means, fold = np.array([patient.mean for patient in patients]), np.arange(len(patients)) % FOLDS
            aucs = [prototype_auc(means[fold != n].mean(0), means[fold != n], means[fold == n]) for n in range(FOLDS)]
            found.append(leakage("prototypes", float(np.mean(aucs)), len(patients), len(patients)))
        if len(self._folds) == FOLDS:
            aucs = list(map(self._moments_auc, self._folds))
            found.append(leakage("moments", float(np.mean(aucs)), len(self._probes), len(self._probes)))
        return found

    def _moments_auc(self, left_out: int) -> float:
        others = reduce(operator.add, (moments for fold, moments in self._folds.items() if fold != left_out))
        probes = list(self._probes.values())
        leverages = np.split(others.leverage(np.concatenate(probes)), np.cumsum(list(map(len, probes)))[:-1])
        scores, outside = -np.array(list(map(np.mean, leverages))), np.arange(len(probes)) % FOLDS == left_out
        return auc(scores[~outside], scores[outside].tolist())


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
