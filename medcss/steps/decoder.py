"""Steps that train a DeepLabv3+ decoder on the frozen encoder. They keep the moments too, which is what they share."""

from collections.abc import Sequence
from functools import partial

import torch

from medcss.evaluation.validator import Validator
from medcss.inference.member import EnsembleMember
from medcss.inference.slices import SliceInferer, SlicePredictor
from medcss.methods.registry import METHODS
from medcss.models.encoder import fold_norms
from medcss.models.frozen_encoder import network_inputs
from medcss.models.network import Network, weights_of
from medcss.steps.cohort import Cohort
from medcss.steps.models import ModelCache, pooled_structure
from medcss.steps.moments import sum_statistics
from medcss.steps.step import FittedStep, Step
from medcss.steps.trainer import Trainer


def fit(cohort: Cohort) -> FittedStep | None:
    plan, encoder = cohort.plan(), cohort.models.frozen.encoder
    validator = Validator(plan, cohort.names, cohort.request.budget)
    trainer = Trainer(cohort, validator)
    sums = sum_statistics(cohort, validator, trainer.add)
    method = trainer.fit(Network(encoder, cohort.config.model, network_inputs(plan)))
    if not trainer.ranks.first:
        return None
    weights = weights_of(method.network, with_encoder=False)
    leakage = (*sums.leakage(), *validator.weight_leakage(method))
    record = cohort.record(plan, encoder.digest, iterations=trainer.iterations, leakage=leakage)
    unseen = FittedStep(record, sums.statistics(with_held_out=False), weights)
    return FittedStep(cohort.scored(unseen, cohort.knowing, validator), sums.statistics(with_held_out=True), weights)


def load(models: ModelCache, steps: Sequence[Step], site: Sequence[Step]) -> list[EnsembleMember]:
    models.require_encoder(steps)
    steps = sorted(steps, key=lambda step: step.record.id)  # so that not even rounding depends on their order
    return [member for step in steps for member in models.once(_member, [step])]


def _member(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    [step] = steps
    record, prototypes = step.record, step.statistics().prototypes
    network = _network(models, step)
    fold_norms(network.decoder)
    read = partial(METHODS[record.method].predict, models.hardware.place(network).eval())
    predictor = SlicePredictor(record.names, read, record.plan.stride, record.plan.planes)
    known = {s.name: pooled_structure(s.patients, [s], [prototypes[s.name]]) for s in record.structures}
    view = record.plan.view
    return [EnsembleMember(view, SliceInferer(view, models.frozen.encode, models.hardware), predictor, known)]


def _network(models: ModelCache, step: Step) -> Network:
    record, encoder = step.record, models.frozen.encoder
    with torch.random.fork_rng(devices=[]):
        network = Network(encoder, record.model, network_inputs(record.plan), [len(record.structures)])
    weights = {name: torch.tensor(array) for name, array in step.weights().items()}
    network.load_state_dict(encoder.state_dict(prefix="encoder.") | weights)
    return network
