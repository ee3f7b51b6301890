"""One step, from a data set to what is kept of it."""

import itertools
import secrets
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from medcss.config import FROZEN_METHODS, Config
from medcss.data.cohort import Cohort
from medcss.data.grid import Patch
from medcss.data.intensity import mismatch
from medcss.data.interpolation import interpolate_labels
from medcss.data.plan import Plan
from medcss.data.sampler import Sampler
from medcss.data.scan import Scan
from medcss.data.split import hold_out
from medcss.data.survey import Survey, has_fixed_place, is_single, make_plan
from medcss.engine.allowance import Allowance, Progress, silent
from medcss.engine.backbone import Backbone
from medcss.engine.checkpoint import Checkpoint
from medcss.engine.distributed import Ranks
from medcss.engine.inference import network_inputs
from medcss.engine.loop import Budget, train
from medcss.engine.mixups import refuse_mixups
from medcss.engine.recording import Recorder, outside_the_body, same_cohort
from medcss.engine.review import Review
from medcss.engine.segmenter import Segmenter
from medcss.engine.sources import require_encoder
from medcss.engine.steps import Learned, Step, shared_network, weights_of
from medcss.errors import DataError, TrainingError, out_of_memory_as
from medcss.io.ahead import read_ahead
from medcss.io.boxes import whole
from medcss.io.check import check_dataset
from medcss.io.dataset import Case, Dataset
from medcss.io.names import mirrored
from medcss.io.volume import Labels, Volume
from medcss.memory.statistics import Statistics
from medcss.methods.base import Lesson, Method
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import Encoder, load_encoder
from medcss.models.network import Network
from medcss.privacy.schema import Leakage, StepRecord, Structure

DEFAULT_ITERATIONS = {"cpu": 3000, "cuda": 10000}
"""For one structure. It grows with the square root of their number."""
EPOCH_BATCHES = (8, 24)
"""Patches have no natural epoch. One batch a patient, within these bounds, makes counts follow a cohort's size.
A step with many structures takes three batches for each, so that it meets them all."""
LEAST_TRAINING_SECONDS = 1.0


def learn(
    config: Config,
    dataset: Dataset,
    earlier: Sequence[Step],
    allowance: Allowance,
    *,
    seed: int = 0,
    progress: Progress = silent,
    checkpoint: Path | None = None,
    check_labels: bool = False,
) -> Learned | None:
    """Learn the data set's structures. Under `torchrun`, ranks other than the first only train, and return None."""
    too_large = TrainingError(
        "out of memory, so nothing was stored. In the config, lower plan.batch or plan.patch, or raise plan.pixel_mm."
    )
    with out_of_memory_as(too_large), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Learner(config, dataset, earlier, allowance, seed, progress, checkpoint, check_labels).run()


class Loaded(NamedTuple):
    image: Volume
    labels: Labels
    scan: Scan
    seconds: float


class Learner:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        earlier: Sequence[Step],
        allowance: Allowance,
        seed: int,
        progress: Progress,
        checkpoint: Path | None,
        check_labels: bool,
    ) -> None:
        self.config, self.dataset, self.earlier = config, dataset, earlier
        self.allowance, self.seed, self.progress, self.checkpoint = allowance, seed, progress, checkpoint
        self.ranks, self.names = Ranks.current(), dataset.structures
        self.hardware, self.check_labels = Hardware.of(config), check_labels
        self.on_body: dict[str, set[str]] = {name: set() for name in self.names}
        """The patients in whom each structure is labelled, and on the body."""
        self.checksum = 0.0
        self.shared = earlier if config.method not in FROZEN_METHODS else ()
        """The steps whose network this one goes on training."""
        self.surveys = self._check()
        self.plan = self._plan()
        self.labelled: dict[str, set[str]] = {}
        for case, survey in self.surveys.items():
            self.labelled.setdefault(case.patient, set()).update(survey.shapes)
        self.held_out = hold_out(self.labelled, config.training.held_out, seed)
        self.cohort, self.review = Cohort(), Review(config, self.plan, self.names, allowance)

    def run(self) -> Learned | None:
        return self._independent_step() if self.config.method in FROZEN_METHODS else self._cumulative_step()

    def _independent_step(self) -> Learned | None:
        """Statistics on the frozen encoder, and for `branch` a decoder too."""
        backbone = Backbone(self.config)
        for step in self.earlier:
            require_encoder(step, backbone)
        self._refuse_mixups(backbone)
        recorder = Recorder(self.dataset, self.plan.view, backbone)
        self._read(recorder)
        statistics, leakage = self._new_statistics(recorder), recorder.leakage()
        method, iterations = self._train(backbone.encoder) if self.config.method in METHODS else (None, 0)
        if not self.ranks.first:
            return None
        trained = weights_of(method.network, with_encoder=False) if method else {}
        leakage += self.review.weight_leakage(method) if method else []
        record = self._record(backbone.encoder.digest, iterations, leakage)
        unseen = Learned(record, recorder.statistics(with_held_out=False), trained)
        return Learned(self._scored(unseen, backbone), statistics, trained)

    def _cumulative_step(self) -> Learned | None:
        """The site's one network trains on."""
        encoder = None if self.shared else load_encoder(self.config.model, self.config.weights)
        self._refuse_mixups(None)
        self._read(None)
        method, iterations = self._train(encoder)
        if not self.ranks.first:
            return None
        with self.hardware.autocast():
            statistics = method.remember()
        trained = weights_of(method.network, with_encoder=True)
        digest = encoder.digest if encoder else self.shared[0].record.encoder_hash
        record = self._record(digest, iterations, self.review.weight_leakage(method))
        return Learned(self._scored(Learned(record, statistics, trained), None), statistics, trained)

    def _scored(self, step: Learned, backbone: Backbone | None) -> StepRecord:
        self.progress("Scoring", 0)
        scores = self.review.score(step, self.shared or self._knowing(), backbone)
        return step.record.model_copy(update=scores | {"seconds": round(self.allowance.elapsed, 1)})

    def _knowing(self) -> list[Step]:
        """The earlier steps that know one of these structures. No other step has a part in their masks."""
        return [step for step in self.earlier if set(self.names) & set(step.record.names)]

    def _refuse_mixups(self, backbone: Backbone | None) -> None:
        known = list(dict.fromkeys(name for step in self.earlier for name in step.record.names))
        if self.check_labels and any(name == other or mirrored(name, other) for name in self.names for other in known):
            self.progress("Comparing with the site", 0)
            refuse_mixups(Segmenter(self.config, self.earlier, backbone), known, self.surveys)

    def _check(self) -> dict[Case, Survey]:
        surveys = {}

        def visit(case: Case, image: Volume, labels: Labels) -> None:
            surveys[case] = Survey.of(image, labels)
            self.progress("Checking", len(surveys) / len(self.dataset.cases))
            self.allowance.require()

        check_dataset(self.dataset, visit=visit).raise_problems()
        return surveys

    def _plan(self) -> Plan:
        first = self.shared[0].record.plan if self.shared else None
        view = first.view if first else None
        plan = make_plan(list(self.surveys.values()), self.config.plan, self.hardware.device.type, view)
        return first.model_copy(update=plan.model_dump(include={"sparse_search", "sparse_stride"})) if first else plan

    def _read(self, recorder: Recorder | None) -> None:
        unseen = set(self.names)
        for done, (case, loading) in enumerate(read_ahead(self.dataset.cases, self._load)):
            self.progress("Reading", done / len(self.dataset.cases))
            self.allowance.require()
            (image, labels, scan, seconds), held_out = loading.result(), case.patient in self.held_out
            self.review.add(case, scan, seconds, held_out=held_out)
            self.checksum += (done + 1) * _checksum(scan, self.names)
            shown = set(filter(scan.shows, self.names))
            for name in shown:
                self.on_body[name].add(case.patient)
            if recorder:
                recorder.add(case, image, labels, scan, held_out=held_out)
            if not held_out:
                unseen -= shown
                if self.config.method in METHODS:
                    self.cohort.add(scan, partial(lambda again: self._load(again).scan, case))
        if unseen:
            raise outside_the_body(min(unseen))

    def _load(self, case: Case) -> Loaded:
        started, image = time.monotonic(), case.load_image()
        if reason := mismatch(self.plan.view, image):
            remedy = "A branch site can learn from several kinds of scan." if self.shared else "Leave the scan out."
            raise DataError(f"{case.name}: the step cannot read it, since {reason}. {remedy}")
        labels = interpolate_labels(case.load_labels(image, self.names), image.spacing)
        return Loaded(image, labels, Scan.of(image, self.plan.view).with_labels(labels), time.monotonic() - started)

    def _new_statistics(self, recorder: Recorder) -> Statistics:
        statistics = recorder.statistics(with_held_out=True)
        for step in self.earlier:
            if set(self.names) & set(step.record.names) and (twice := same_cohort(statistics, step.statistics())):
                known = ", ".join(dict.fromkeys(name for step in self.earlier for name in step.record.names))
                raise DataError(
                    f"'{twice[0]}' is already learned from these very patients. The site has: {known}. Give new"
                    " patients to improve it, or remove its step to learn it afresh."
                )
        return statistics

    def _train(self, encoder: Encoder | None) -> tuple[Method, int]:
        """A new network on `encoder`, or without one, the network of the earlier steps."""
        sampler = partial(Sampler, self.cohort, self.names, device=self.hardware.device)
        length = max(int(np.clip(len(self.labelled) - len(self.held_out), *EPOCH_BATCHES)), 3 * len(self.names))
        lesson = Lesson(
            self.config,
            self.hardware,
            self.names,
            epoch=lambda: itertools.islice(sampler(self.plan, seed=[self.seed, 0]).batches(), length),
            old=[name for step in self.shared for name in step.record.names],
            memory=self.shared[-1].statistics() if self.shared else Statistics(),
        )
        if encoder:
            network = self.hardware.place(Network(encoder, self.config.model, network_inputs(self.plan)))
        else:
            network = shared_network(self.shared, self.hardware)
        method = METHODS[self.config.method](network, lesson)
        self.hardware.place(network).eval()
        with self.hardware.autocast():
            method.prepare()
        checkpoint = Checkpoint(self.checkpoint, self._task()) if self.checkpoint else None
        done = checkpoint.iteration * self.config.training.accumulate if checkpoint else 0
        own_share = self.plan.model_copy(update={"batch": max(2, self.plan.batch // self.ranks.size)})
        batches = sampler(own_share, seed=[self.seed, 1 + self.ranks.rank]).batches(done)
        budget = self._budget(method, length)
        return method, train(method, batches, budget, partial(self.progress, "Training"), checkpoint)

    def _task(self) -> str:
        """What makes two adds the same. Of the cohort, it takes only one sum over all cases."""
        earlier = [step.record.id for step in self.shared]
        budget = (self.allowance.minutes, self.allowance.iterations, self.seed, self.ranks.size)
        return repr((self.config, self.plan, self.names, earlier, budget, len(self.labelled), self.checksum))

    def _budget(self, method: Method, epoch: int) -> Budget:
        if self.allowance.minutes is None:
            default = round(DEFAULT_ITERATIONS[self.hardware.device.type] * len(self.names) ** 0.5)
            return Budget(self.allowance.iterations or default)
        afterwards = self.review.forecast(method, epoch if method.trains_encoder else 0)
        self.allowance.require(afterwards + LEAST_TRAINING_SECONDS)
        return Budget(deadline=time.monotonic() + self.allowance.left - afterwards)

    def _record(self, encoder_hash: str, iterations: int, leakage: Sequence[Leakage]) -> StepRecord:
        first = self.shared[0].record if self.shared else None
        surveys = list(self.surveys.values())
        structures = tuple(
            Structure(
                name=n, patients=len(patients), single=is_single(surveys, n), fixed_place=has_fixed_place(surveys, n)
            )
            for n, patients in self.on_body.items()
        )
        return StepRecord(
            id=secrets.token_hex(16),
            method=self.config.method,
            structures=structures,
            plan=self.plan,
            model=first.model if first else self.config.model,
            encoder_hash=encoder_hash,
            patients=len(self.labelled),
            held_out=len(self.held_out),
            scan_bytes=int(float(f"{sum(case.size_bytes for case in self.dataset.cases):.2g}")),
            seed=self.seed,
            iterations=iterations,
            seconds=0,
            device=str(self.hardware),
            leakage=tuple(leakage),
        )


def _checksum(scan: Scan, names: Sequence[str]) -> float:
    """A sum that changes with the scan, with any label, and with which name a label has."""
    image = Patch(whole(scan.shape), scan.image[:, ::3, ::3, ::3].flatten(0, 1))
    parts = [image, scan.ignored, *map(scan.targets.get, names)]
    return sum(number * (1 + _weighted_sum(part)) for number, part in enumerate(parts, start=1) if part)


def _weighted_sum(patch: Patch) -> float:
    """Each value counts by its place."""
    total = 0.0
    for axis, side in enumerate(patch.box):
        profile = patch.values.numpy().sum(tuple({0, 1, 2} - {axis}), dtype=float)
        total += float(profile @ np.sqrt(1 + axis + side.start + np.arange(len(profile))))
    return total
