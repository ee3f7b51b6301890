"""Steps that all train one network, encoder included, and add a head to it: STAR, PMCD and the papers' baselines."""

from collections.abc import Sequence
from functools import partial

import torch

from medcss.inference.ensemble import Ensemble
from medcss.inference.member import EnsembleMember
from medcss.inference.slices import SliceInferer, SlicePredictor
from medcss.memory.statistics import Statistics
from medcss.methods.registry import METHODS
from medcss.models.encoder import load_encoder
from medcss.models.frozen_encoder import network_inputs
from medcss.models.network import Network, weights_of
from medcss.preprocessing.plan import Plan
from medcss.preprocessing.planner import make_plan, with_finer_search
from medcss.steps.cohort import Cohort
from medcss.steps.loading import load_ensemble
from medcss.steps.models import ModelCache, finest_stride, pooled_structure
from medcss.steps.step import FittedStep, Step
from medcss.steps.trainer import Trainer


def fit(cohort: Cohort) -> FittedStep | None:
    config, earlier, plan = cohort.config, cohort.request.earlier, _plan(cohort)
    if earlier:
        network, model, digest = _network(earlier), earlier[0].record.model, earlier[0].record.encoder_hash
    else:
        encoder = load_encoder(config.model, config.weights)
        network, model, digest = Network(encoder, config.model, network_inputs(plan)), config.model, encoder.digest
    trainer = Trainer(cohort, plan, cohort.names)
    for loaded in cohort.read(plan.view):
        trainer.add(loaded)
    record = partial(cohort.record, plan, digest, model=model, held_out_joined=True)

    def snapshot(whole_site: bool) -> Ensemble:
        step = FittedStep(record(), Statistics(), weights_of(network, with_encoder=True))
        return load_ensemble(config, [*earlier, step], cohort.models.branch())

    method = trainer.fit(cohort.models.hardware.place(network).eval(), snapshot, sources=earlier)
    if not trainer.ranks.first:
        return None
    statistics = method.remember()
    done = record(iterations=trainer.iterations, leakage=tuple(trainer.leakage), losses=(trainer.loss_curve,))
    return FittedStep(cohort.finished(done, trainer.scores), statistics, weights_of(network, with_encoder=True))


def load(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    return models.once(_member, steps)


def _plan(cohort: Cohort) -> Plan:
    """The first step's, with the stride that these structures need."""
    earlier, fingerprints = cohort.request.earlier, list(cohort.fingerprints.values())
    first = earlier[0].record.plan if earlier else None
    own = make_plan(fingerprints, cohort.config.plan, cohort.models.hardware.device.type, first.view if first else None)
    return with_finer_search(first, own) if first else own


def _member(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    with torch.random.fork_rng(devices=[]):
        network = models.hardware.place(_network(steps)).eval()
    first = steps[0].record
    known = {s.name: pooled_structure(s.name, 1, [step], ()) for step in steps for s in step.record.structures}
    predict = partial(METHODS[first.method].predict, network)
    predictor = SlicePredictor(list(known), predict, finest_stride(steps), first.plan.planes)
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
