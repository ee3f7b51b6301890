"""Steps that all train one network, encoder included, and add a head to it: STAR, PMCD and the papers' baselines."""

from collections.abc import Sequence
from functools import partial

import torch

from medcss.evaluation.validator import Validator
from medcss.inference.member import EnsembleMember, KnownStructure
from medcss.inference.slices import SliceInferer, SlicePredictor
from medcss.methods.registry import METHODS
from medcss.models.encoder import load_encoder
from medcss.models.frozen_encoder import network_inputs
from medcss.models.network import Network, weights_of
from medcss.preprocessing.plan import Plan
from medcss.steps.cohort import Cohort
from medcss.steps.models import ModelCache, finest_stride
from medcss.steps.step import FittedStep, Step
from medcss.steps.trainer import Trainer


def fit(cohort: Cohort) -> FittedStep | None:
    config, earlier, plan = cohort.config, cohort.request.earlier, _plan(cohort)
    if earlier:
        network, model, digest = _network(earlier), earlier[0].record.model, earlier[0].record.encoder_hash
    else:
        encoder = load_encoder(config.model, config.weights)
        network, model, digest = Network(encoder, config.model, network_inputs(plan)), config.model, encoder.digest
    validator = Validator(plan, cohort.names, cohort.request.budget)
    trainer = Trainer(cohort, validator)
    for loaded in cohort.read(validator):
        trainer.add(loaded)
    method = trainer.fit(cohort.models.hardware.place(network).eval(), earlier)
    if not trainer.ranks.first:
        return None
    with cohort.models.hardware.autocast():
        statistics = method.remember()
    weights, leakage = weights_of(network, with_encoder=True), tuple(validator.weight_leakage(method))
    record = cohort.record(plan, digest, model=model, iterations=trainer.iterations, leakage=leakage)
    return FittedStep(cohort.scored(FittedStep(record, statistics, weights), earlier, validator), statistics, weights)


def load(models: ModelCache, steps: Sequence[Step], site: Sequence[Step]) -> list[EnsembleMember]:
    return models.once(_member, steps)


def _plan(cohort: Cohort) -> Plan:
    """The first step's, with the stride that these structures need."""
    if not cohort.request.earlier:
        return cohort.plan()
    first = cohort.request.earlier[0].record.plan
    return first.model_copy(update=cohort.plan(first.view).model_dump(include={"sparse_search", "sparse_stride"}))


def _member(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    with torch.random.fork_rng(devices=[]):
        network = models.hardware.place(_network(steps)).eval()
    first = steps[0].record
    known = {s.name: KnownStructure(1, s.single, s.fixed_place, None) for step in steps for s in step.record.structures}
    read = partial(METHODS[first.method].predict, network)
    predictor = SlicePredictor(list(known), read, finest_stride(steps), first.plan.planes)
    inferer = SliceInferer(first.plan.view, lambda images, view: network.encode(images), models.hardware)
    return [EnsembleMember(first.plan.view, inferer, predictor, known)]


def _network(steps: Sequence[Step]) -> Network:
    """As the last of `steps` left it."""
    first = steps[0].record
    network = Network(load_encoder(first.model, "random"), first.model, network_inputs(first.plan))
    for step in steps:
        METHODS[first.method].grow(network, len(step.record.structures))
    network.load_state_dict({name: torch.tensor(array) for name, array in steps[-1].weights().items()})
    return network
