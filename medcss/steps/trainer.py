"""Training one network on a cohort's cases, for the kinds of step that have one."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from medcss.evaluation.validator import Scores, Validator
from medcss.inference.ensemble import Ensemble
from medcss.io.dataset import Case
from medcss.memory.statistics import Statistics
from medcss.methods.base import Method, Task
from medcss.methods.batch import Batch
from medcss.methods.registry import METHODS
from medcss.models.network import Network
from medcss.preprocessing.case import PreprocessedCase, own_slice_channels
from medcss.preprocessing.plan import Plan
from medcss.steps.cohort import Cohort, LoadedCase
from medcss.steps.pseudo_labels import pseudo_labelled
from medcss.steps.step import Step
from medcss.store.schema import Leakage
from medcss.training.cache import CaseCache, Mixture
from medcss.training.checkpoint import Checkpoint, case_checksum
from medcss.training.distributed import Ranks
from medcss.training.loader import BatchLoader
from medcss.training.loop import Duration, Milestone, prepare, train
from medcss.training.merging import GRAM_BATCHES, ITERATIONS_A_GRAM_BATCH

DEFAULT_ITERATIONS = {"cpu": 3000, "cuda": 10000}
"""For one structure. It grows with the square root of their number."""
AGAIN_ITERATIONS = (300, 100)
"""A decoder that trains on needs fewer: so many, and so many more for each patient."""
EPOCH_BATCHES = (8, 24)
"""Patches have no natural epoch. One batch a patient, within these bounds, makes counts follow a cohort's size.
A step with many structures takes three batches for each, so that it meets them all."""
SCORED_AT = 0.8
"""After this share of the training, the held-out patients are scored, and then they join it."""
HELD_OUT_WEIGHT = 2.0
"""They are then drawn this many times as often as the others, to catch up."""
RELABELLED_AT = (0.16, 0.32, 0.48, 0.64)
"""In self-training, the network labels the unlabelled scans anew after these shares, and the schedule restarts.
A network in the middle of a schedule draws worse labels than one at the end of a short one."""
RELABELLING_SHARE = 0.08
"""Under --minutes, each such round takes at most this share of the time."""
MOST_UNLABELLED = 1.0
"""Their weight, beside all labelled patients."""
FEW_PATIENTS = 8
"""With fewer, a new decoder for organs trains with CutMix."""
SAFETY = 1.3
LEAST_TRAINING_SECONDS = 1.0
LEAST_ITERATIONS, LEAST_FOR_A_STRUCTURE = 100, 4
"""With fewer, in all or for each structure, a new head segments worse than the closed form, or finds nothing."""
CURVE_POINTS = 24

Snapshot = Callable[[bool], Ensemble]
"""Given True, it is the whole site's. Given False, it has only the steps that the weights derive from anyway."""


class Trainer:
    """Give it each case with `add`, and then `fit` a network. `outputs` are that network's, if it has more."""

    def __init__(self, cohort: Cohort, plan: Plan, names: Sequence[str], outputs: Sequence[str] | None = None) -> None:
        self.cohort, self.request, self.plan, self.names = cohort, cohort.request, plan, names
        self.validator = Validator(plan, names, outputs)
        self.hardware, self.ranks = cohort.models.hardware, Ranks.current()
        self.patients: dict[bool, set[str]] = {False: set(), True: set()}
        """By whether they are held out."""
        self.caches = {False: CaseCache(), True: CaseCache(share=0.25)}
        self.mixture = Mixture()
        self.iterations, self._losses = 0, list[float]()
        self.untrained = False
        """Whether --minutes ran out before a new head had learned anything of use."""
        self.scores: Scores = {}
        self.leakage: list[Leakage] = []
        self._count, self._checksum, self._scribbled = 0, 0.0, False

    def add(self, loaded: LoadedCase) -> None:
        case = loaded.on(self.plan.view).only(self.names)
        if case.targets:
            self._count += 1
            self._checksum += self._count * case_checksum(case, self.names)
            self.mixture.sparse |= bool(case.skipped)
            self._scribbled |= case.is_scribbled
            self.patients[loaded.held_out].add(loaded.case.patient)
            self.caches[loaded.held_out].add(case, partial(self._load, loaded.case))
            loaded.show_to(self.validator)

    def fit(
        self,
        network: Network,
        snapshot: Snapshot,
        *,
        sources: Sequence[Step] = (),
        again: bool = False,
        share: float = 1.0,
        resumable: bool = True,
    ) -> Method:
        """Train the network, and score it on the way.

        Args:
            network: It gets a new head, unless it trains `again` with the one that it has.
            snapshot: The ensemble with the network in its present state.
            sources: The steps whose classes the network has already, and must keep.
            share: Of the time that is left.
            resumable: Whether it may use the site's one checkpoint.
        """
        config, request, outputs = self.cohort.config, self.request, self.validator.outputs
        self.mixture.parts["labelled"] = self.caches[False], len(self.patients[False])
        epoch = max(int(np.clip(len(self.patients[False]), *EPOCH_BATCHES)), 3 * len(outputs))
        task = Task(
            config,
            self.hardware,
            outputs,
            epoch=partial(self.sample, epoch),
            old=[name for step in sources for name in step.record.names],
            memory=sources[-1].statistics() if sources else Statistics(),
            again=again,
            edge_inputs=own_slice_channels(self.plan.view) if self._scribbled else (),
        )
        method = prepare(METHODS[config.method](network, task))
        checkpoint = Checkpoint(request.checkpoint, self._identity()) if request.checkpoint and resumable else None
        duration, scoring, relabelling = self._schedule(method, epoch, share)

        def score() -> None:
            if checkpoint:  # A run that resumed from a later one would be scored on patients whom it has seen.
                checkpoint.stop()
            if self.ranks.first:
                request.progress("Scoring", 0)
                self._score(method, snapshot, scoring)
            self.mixture.parts["held out"] = self.caches[True], HELD_OUT_WEIGHT * len(self.patients[True])

        rounds = RELABELLED_AT if request.unlabelled else ()
        relabel = partial(self._relabel, snapshot, relabelling)
        milestones = [Milestone(at, relabel, relabelling, restarts=True) for at in rounds]
        milestones.append(Milestone(SCORED_AT if self.patients[True] else 1, score, scoring))
        done = checkpoint.iteration * config.training.accumulate if checkpoint else 0
        own_share = self.plan.model_copy(update={"batch": max(2, self.plan.batch // self.ranks.size)})
        few = sum(map(len, self.patients.values())) < FEW_PATIENTS
        mixed = few and not (again or config.kind.trains_encoder or self.plan.any_orientation)
        batches = self._batches(own_share, stream=1 + self.ranks.rank, start=done, mixed=mixed)
        report = partial(request.progress, "Training")
        self.iterations = train(method, batches, duration, report, checkpoint, milestones, self._losses.append)
        least = max(LEAST_ITERATIONS, LEAST_FOR_A_STRUCTURE * len(self.names))
        self.untrained = request.budget.minutes is not None and not again and self.iterations < least
        moments_suffice = not (config.kind.trains_encoder or request.model_labelled or request.unlabelled)
        if not self.iterations or (self.untrained and not moments_suffice):
            request.budget.require(math.inf)
        return method

    def sample(self, count: int) -> Iterator[Batch]:
        """So many batches, and the same ones each time."""
        return itertools.islice(self._batches(self.plan, stream=0), count)

    @property
    def loss_curve(self) -> tuple[float, ...]:
        stages = np.array_split(self._losses, min(len(self._losses), CURVE_POINTS)) if self._losses else []
        return tuple(round(float(stage.mean()), 3) for stage in stages)

    def _score(self, method: Method, snapshot: Snapshot, seconds: float) -> None:
        modes = {module: module.training for module in method.network.modules()}
        method.network.eval()
        self.leakage = self.validator.weight_leakage(method)
        self.scores = self.validator.score(partial(snapshot, True), seconds, agreement=method.teacher is not None)
        for module, training in modes.items():
            module.training = training

    def _relabel(self, snapshot: Snapshot, seconds: float) -> None:
        """If time is short, each round labels other scans."""
        cases, random = list(self.request.unlabelled), np.random.default_rng([self.request.seed, len(self._losses)])
        shuffled = [cases[number] for number in random.permutation(len(cases))]
        report, cache = partial(self.request.progress, "Labelling"), CaseCache()
        labelled = pseudo_labelled(snapshot(False), shuffled, self.names, seconds / SAFETY, report)
        for case in labelled:
            cache.add(self._load(case), partial(self._load, case))
        self.mixture.parts["unlabelled"] = cache, min(len(labelled), MOST_UNLABELLED * len(self.patients[False]))

    def _load(self, case: Case) -> PreprocessedCase:
        return self.cohort.load(case, self.plan.view).on(self.plan.view).only(self.names)

    def _batches(self, plan: Plan, stream: int, start: int = 0, *, mixed: bool = False) -> Iterator[Batch]:
        loader = BatchLoader(
            self.mixture,
            self.validator.outputs,
            plan,
            seed=[self.request.seed, stream],
            device=self.hardware.device,
            transforms=self.cohort.config.training.transforms,
            mixed=mixed,
        )
        return loader.batches(start)

    def _identity(self) -> str:
        """What makes two adds the same. Of the cohort, it takes only one sum over all cases."""
        request, budget = self.request, self.request.budget
        earlier = [step.record.id for step in request.earlier]
        run = (budget.minutes, budget.iterations, request.seed, self.ranks.size)
        cases = (len(self.cohort.patients), self._checksum, sum(case.size_bytes for case in request.unlabelled))
        return repr((request.config, self.plan, self.names, earlier, run, cases))

    def _schedule(self, method: Method, epoch: int, share: float) -> tuple[Duration, float, float]:
        """How long to train, and the seconds for scoring and for each round of labelling."""
        budget, validator, again = self.request.budget, self.validator, method.task.again
        if budget.minutes is None:
            iterations = DEFAULT_ITERATIONS[self.hardware.device.type]
            if again and not self.request.unlabelled:
                iterations = min(iterations, AGAIN_ITERATIONS[0] + AGAIN_ITERATIONS[1] * len(self.cohort.patients))
            return Duration(budget.iterations or round(iterations * len(self.names) ** 0.5)), math.inf, math.inf
        seconds, patch = share * budget.left, validator.patch_seconds(method)
        scoring = SAFETY * validator.forecast(patch, seconds, twice=again or method.teacher is not None)
        each = validator.prediction_seconds(next(iter(validator.spare.values())), patch)
        relabelling = min(SAFETY * each * len(self.request.unlabelled), RELABELLING_SHARE * seconds)
        # Afterwards, a method makes one more pass for what it remembers.
        batch = 3 * self.plan.batch * patch
        if method.config.kind.trains_encoder:
            closing = SAFETY * (epoch * batch + 0.5)
        else:
            closing = SAFETY * min(GRAM_BATCHES * batch, batch + seconds / ITERATIONS_A_GRAM_BATCH)
        budget.require((scoring + len(RELABELLED_AT) * relabelling + closing + LEAST_TRAINING_SECONDS) / share)
        return Duration(deadline=time.monotonic() + seconds - closing), scoring, relabelling
