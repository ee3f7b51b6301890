"""Steps that train DeepLabv3+ decoders on the frozen encoder. They keep the moments too, which is what they share.

New structures get a new decoder. For a known one, a copy of its decoder trains on, and is then merged with the old.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from medcss.evaluation.validator import Scores
from medcss.inference.confidence import recalibrated
from medcss.inference.ensemble import Ensemble
from medcss.inference.member import EnsembleMember
from medcss.inference.slices import SliceInferer
from medcss.io.names import listed
from medcss.memory.statistics import Statistics
from medcss.models.network import Weights, weights_of
from medcss.steps.absence import learn_absence, with_corrections
from medcss.steps.assignments import Assignment, assign_decoders
from medcss.steps.cohort import Cohort, LoadedCase
from medcss.steps.lineage import current_decoders
from medcss.steps.loading import load_ensemble
from medcss.steps.models import ModelCache, pooled_structure
from medcss.steps.moments import sum_statistics
from medcss.steps.networks import output_names, slice_predictor, trained_network, untrained_network
from medcss.steps.step import FittedStep, Step
from medcss.steps.trainer import Trainer
from medcss.store.schema import DecoderRecord, StepRecord
from medcss.store.tensors import numbered
from medcss.training.distributed import Ranks
from medcss.training.merging import GRAM_BATCHES, ITERATIONS_A_GRAM_BATCH, LEAST_SHARE, grams_in, input_grams, merge

LEAST_SHARE_WITHOUT_GRAMS = 0.3
"""A decoder of format 1 has no Gram matrices. The merge is then a plain mean, which needs more to take effect."""
MOMENTS_SHARE = 0.1
"""Of --minutes. Moments from 12 scans' samples are nearly as good as those from all, and training needs the time."""

log = logging.getLogger(__name__)


def fit(cohort: Cohort) -> FittedStep | None:
    corrections = learn_absence(cohort)  # It is short, so the drawn structures get all the time that is left.
    if cohort.names:
        step = _fit_drawn(cohort)
    else:
        record = cohort.record(corrections[0].record.plan, cohort.models.frozen.encoder.digest)
        step = FittedStep(cohort.finished(record, {}), Statistics(), {}) if Ranks.current().first else None
    return step and with_corrections(step, corrections, cohort)


def _fit_drawn(cohort: Cohort) -> FittedStep | None:
    plan = cohort.moments_plan()
    assignments = assign_decoders(cohort, plan.view)
    trainers = [Trainer(cohort, a.record.plan, a.record.taught, output_names(a.record)) for a in assignments]

    def visit(loaded: LoadedCase) -> None:
        for trainer in trainers:
            trainer.add(loaded)

    if cohort.request.model_labelled:
        for loaded in cohort.read(plan.view):
            visit(loaded)
        unseen, statistics, leakage = Statistics(), Statistics(), []
    else:
        sums = sum_statistics(cohort, plan, visit, MOMENTS_SHARE)
        unseen, statistics = (sums.statistics(with_held_out=held_out) for held_out in (False, True))
        leakage = sums.leakage()
    record = partial(cohort.record, plan, cohort.models.frozen.encoder.digest, held_out_joined=True)
    efforts = [math.sqrt(len(trainer.names)) for trainer in trainers]
    weights: Weights = {}
    scores: Scores = {}
    kept: dict[Assignment, Trainer] = {}
    for number, (assignment, trainer) in enumerate(zip(assignments, trainers, strict=True)):
        own = _train(assignment, trainer, record(), unseen, share=efforts[number] / sum(efforts[number:]))
        if trainer.untrained:
            log.warning(
                "--minutes was too short to train a decoder, so statistics alone segment %s. Score them with"
                " `evaluate`. For better masks, remove this step and allow more time",
                listed(trainer.names),
            )
            continue
        kept[assignment] = trainer
        weights |= numbered(own, number)
        for field, values in trainer.scores.items():
            scores[field] = scores.get(field, {}) | values
    if not trainers[0].ranks.first:
        return None
    done = record(
        decoders=tuple(_calibrated(a.record, trainer) for a, trainer in kept.items()),
        losses=tuple(trainer.loss_curve for trainer in kept.values()),
        iterations=sum(trainer.iterations for trainer in kept.values()),
        leakage=(*leakage, *next((trainer.leakage for trainer in kept.values()), ())),
    )
    return FittedStep(cohort.finished(done, scores), statistics, weights)


def load(models: ModelCache, steps: Sequence[Step]) -> list[EnsembleMember]:
    members = []
    for current in current_decoders(steps):
        sources = [step for step in steps if step.record.id in current.record.sources]
        if len(sources) < len(current.record.sources):  # Only the steps of other structures were asked for.
            continue
        [member] = models.once(_member, [*sources, current.step], current.record.number)
        members.append(member.only(current.names))
    return members


def _train(assignment: Assignment, trainer: Trainer, step: StepRecord, unseen: Statistics, share: float) -> Weights:
    """One decoder's weights, with its Gram matrices. `step` and `unseen` stand in for the step while it is scored."""
    cohort, decoder, parent = trainer.cohort, assignment.record, assignment.parent
    models, old = cohort.models, parent.step.weights(parent.record.number) if parent else {}
    network = trained_network(models, decoder, old) if parent else untrained_network(models, decoder, heads=())

    def current(batches: int) -> Weights:
        new = weights_of(network, with_encoder=False)
        if batches:
            new |= input_grams(trained_network(models, decoder, new), trainer.sample(batches), models.hardware)
        if not parent:
            return new
        least = LEAST_SHARE if grams_in(old) else LEAST_SHARE_WITHOUT_GRAMS
        return merge(grams_in(new) | old, new, max(1 - parent.record.patients / decoder.patients, least))

    def snapshot(whole_site: bool) -> Ensemble:
        weights = numbered(current(GRAM_BATCHES // 4 if parent else 0), decoder.number)
        own = step.renamed(lambda name: name if name in decoder.taught else None)
        fitted = FittedStep(own.model_copy(update={"decoders": (decoder,)}), unseen, weights)
        earlier = [s for s in cohort.behind(decoder) if whole_site or s.record.id in decoder.sources]
        return load_ensemble(cohort.config, [*earlier, fitted], models.branch())

    trainer.fit(network, snapshot, again=bool(parent), share=share, resumable=decoder.number == 0)
    return current(min(GRAM_BATCHES, 1 + trainer.iterations // ITERATIONS_A_GRAM_BATCH))


def _calibrated(decoder: DecoderRecord, trainer: Trainer) -> DecoderRecord:
    """With its confidence fitted to the held-out patients, unless other steps had a part in their masks."""
    if any(step.record.id not in decoder.sources for step in trainer.cohort.behind(decoder)):
        return decoder
    calibration, patients = dict(decoder.calibration), len(trainer.patients[True])
    for name, confidence in trainer.scores.get("confidence", {}).items():
        dice = trainer.scores["dice_if_found"][name]
        calibration[name] = recalibrated(calibration.get(name, 1), confidence, dice, patients)
    return decoder.model_copy(update={"calibration": calibration})


def _member(models: ModelCache, steps: Sequence[Step], number: int) -> list[EnsembleMember]:
    """The decoder is the last step's, and the others are its sources."""
    models.require_encoder(steps)
    [decoder] = (decoder for decoder in steps[-1].record.decoders if decoder.number == number)
    predictor, view = slice_predictor(models, decoder, steps[-1].weights(decoder.number)), decoder.plan.view
    prototypes = list(map(models.prototypes, steps))
    known = {
        name: replace(
            pooled_structure(name, decoder.patients, steps, [own[name] for own in prototypes if name in own]),
            calibration=decoder.calibration.get(name, 1.0),
        )
        for name in decoder.taught
    }
    return [EnsembleMember(view, SliceInferer(view, models.frozen.encode, models.hardware), predictor, known)]
