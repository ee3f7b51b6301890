"""Training a network on a cohort's cases, for the kinds of step that have one."""

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from medcss.evaluation.validator import Validator
from medcss.memory.statistics import Statistics
from medcss.methods.base import Method, Task
from medcss.methods.batch import Batch
from medcss.methods.registry import METHODS
from medcss.models.network import Network
from medcss.preprocessing.plan import Plan
from medcss.steps.cohort import Cohort, LoadedCase
from medcss.steps.step import Step
from medcss.training.cache import CaseCache
from medcss.training.checkpoint import Checkpoint, case_checksum
from medcss.training.distributed import Ranks
from medcss.training.loader import BatchLoader
from medcss.training.loop import Duration, prepare, train

DEFAULT_ITERATIONS = {"cpu": 3000, "cuda": 10000}
"""For one structure. It grows with the square root of their number."""
EPOCH_BATCHES = (8, 24)
"""Patches have no natural epoch. One batch a patient, within these bounds, makes counts follow a cohort's size.
A step with many structures takes three batches for each, so that it meets them all."""
LEAST_TRAINING_SECONDS = 1.0


class Trainer:
    """Give it each case with `add`, and then `fit` a network."""

    def __init__(self, cohort: Cohort, validator: Validator) -> None:
        self.cohort, self.request, self.validator, self.plan = cohort, cohort.request, validator, validator.plan
        self.hardware, self.ranks = cohort.models.hardware, Ranks.current()
        self.cases = CaseCache()
        self.iterations = 0
        self._count, self._checksum = 0, 0.0

    def add(self, loaded: LoadedCase) -> None:
        case = loaded.case
        self._count += 1
        self._checksum += self._count * case_checksum(loaded.preprocessed, self.cohort.names)
        if not loaded.held_out:
            self.cases.add(loaded.preprocessed, lambda: self.cohort.load(case, self.plan.view).preprocessed)

    def fit(self, network: Network, sources: Sequence[Step] = ()) -> Method:
        """Add a head to the network, and train it. `sources` are the steps that have trained it so far."""
        config, names, request = self.cohort.config, self.cohort.names, self.request
        patients = len(self.cohort.patients) - len(self.cohort.held_out)
        epoch = max(int(np.clip(patients, *EPOCH_BATCHES)), 3 * len(names))
        task = Task(
            config,
            self.hardware,
            names,
            epoch=lambda: itertools.islice(self._batches(self.plan, stream=0), epoch),
            old=[name for step in sources for name in step.record.names],
            memory=sources[-1].statistics() if sources else Statistics(),
        )
        method = prepare(METHODS[config.method](network, task))
        checkpoint = Checkpoint(request.checkpoint, self._identity(sources)) if request.checkpoint else None
        done = checkpoint.iteration * config.training.accumulate if checkpoint else 0
        own_share = self.plan.model_copy(update={"batch": max(2, self.plan.batch // self.ranks.size)})
        batches = self._batches(own_share, stream=1 + self.ranks.rank, start=done)
        duration = self._duration(method, epoch)
        self.iterations = train(method, batches, duration, partial(request.progress, "Training"), checkpoint)
        return method

    def _batches(self, plan: Plan, stream: int, start: int = 0) -> Iterator[Batch]:
        seed = [self.request.seed, stream]
        return BatchLoader(self.cases, self.cohort.names, plan, seed=seed, device=self.hardware.device).batches(start)

    def _identity(self, sources: Sequence[Step]) -> str:
        """What makes two adds the same. Of the cohort, it takes only one sum over all cases."""
        cohort, budget = self.cohort, self.request.budget
        earlier = [step.record.id for step in sources]
        run = (budget.minutes, budget.iterations, self.request.seed, self.ranks.size)
        return repr((cohort.config, self.plan, cohort.names, earlier, run, len(cohort.patients), self._checksum))

    def _duration(self, method: Method, epoch: int) -> Duration:
        budget = self.request.budget
        if budget.minutes is None:
            default = round(DEFAULT_ITERATIONS[self.hardware.device.type] * len(self.cohort.names) ** 0.5)
            return Duration(budget.iterations or default)
        afterwards = self.validator.forecast(method, epoch if method.config.kind.trains_encoder else 0)
        budget.require(afterwards + LEAST_TRAINING_SECONDS)
        return Duration(deadline=time.monotonic() + budget.left - afterwards)
