"""Corrections that only erase: a known structure is absent from all of a cohort's scans, and a decoder finds it there.

With no true example to hold it back, training would soon have the decoder find nothing anywhere. So a copy trains
briefly on patches at the false positives, and is merged as in any correction. That gives the direction of the change.
The decoder moves along it until the false positives are gone, or until its answers to the old cohorts would drift.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from medcss.errors import DataError, LabelMixUpError
from medcss.inference.slices import SliceInferer
from medcss.io.boxes import bounding_box, shifted
from medcss.io.dataset import Case
from medcss.io.names import listed
from medcss.methods.base import Task
from medcss.methods.batch import Batch
from medcss.methods.branch import Branch
from medcss.models.network import Weights, weights_of
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.intensity import mismatch
from medcss.steps.cohort import Cohort
from medcss.steps.lineage import CurrentDecoder, current_decoders, most_taught
from medcss.steps.networks import output_names, slice_predictor, trained_network
from medcss.steps.step import FittedStep
from medcss.store.schema import DecoderRecord, Structure
from medcss.store.tensors import numbered
from medcss.training.cache import CaseCache, Mixture
from medcss.training.loader import BatchLoader
from medcss.training.loop import Duration, prepare, train
from medcss.training.merging import LEAST_SHARE, blend, drift, grams_in, input_grams, merge

ITERATIONS = 10
"""A budget may lower this, but not raise it."""
SAMPLE_BATCHES = 3
"""The Gram matrices, and what is left of the false positives, are measured on so many."""
MOST_DRIFT, MOST_DRIFT_OF_ORGANS = 0.005, 0.015
"""See `merging.drift`. A decoder is surer of organs than of lesions, so they stand a larger change."""
BISECTIONS = 4
GONE = 0.05
"""The false positives count as gone at this share of their pixels."""
LIKE_THE_TRUE = 0.75
"""If the largest change leaves more than this share, the decoder cannot tell them from the structure itself."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Correction:
    """A decoder that has learned where its `taught` structures are not."""

    record: DecoderRecord
    weights: Weights
    iterations: int


def learn_absence(cohort: Cohort) -> list[Correction]:
    """One for each decoder that finds any of the cohort's absent structures.

    Raises:
        DataError: There is none, and nothing else to learn.
        LabelMixUpError: The scans seem to show a structure whose labels are empty.
    """
    if not cohort.absent:
        return []
    if cohort.request.unlabelled and not cohort.names:
        raise DataError(f"--unlabelled: self-training needs a label that shows {listed(cohort.absent)}. Leave it out.")
    cohort.models.require_encoder(cohort.request.earlier)
    attempts = (_correct(cohort, parent, names) for parent, names in _parents(cohort).items())
    corrections = [correction for correction in attempts if correction]
    taught = {name for correction in corrections for name in correction.record.taught}
    if idle := [f"'{name}'" for name in cohort.absent if name not in taught]:
        reason = f"no decoder of the site finds {listed(idle)} in these scans, so there is no false positive to correct"
        if not corrections and not cohort.names:
            raise DataError(f"{reason}. Nothing was stored. Add them together with scans that show it.")
        log.warning("%s", reason)
    return corrections


def with_corrections(step: FittedStep, corrections: Sequence[Correction], cohort: Cohort) -> FittedStep:
    """The step of the cohort's drawn structures, with these decoders after its own."""
    record, weights, decoders = step.record, dict(step.trained), list(step.record.decoders)
    for number, correction in enumerate(corrections, start=1 + max((d.number for d in decoders), default=-1)):
        weights |= numbered(correction.weights, number)
        decoders.append(correction.record.model_copy(update={"number": number}))
    names = [name for correction in corrections for name in correction.record.taught]
    absent = [Structure(name=name, patients=0, single=False, absent=len(_patients(cohort, [name]))) for name in names]
    changes = {
        "structures": (*record.structures, *absent),
        "decoders": tuple(decoders),
        "negative": len(_patients(cohort, names).difference(cohort.patients)),
        "iterations": record.iterations + sum(correction.iterations for correction in corrections),
    }
    return replace(step, record=record.model_copy(update=changes), trained=weights)


def _patients(cohort: Cohort, names: Sequence[str]) -> set[str]:
    return {case.patient for name in names for case in cohort.absent[name]}


def _parents(cohort: Cohort) -> dict[CurrentDecoder, list[str]]:
    """The decoders that predict the absent structures in this kind of scan."""
    image = next(iter(cohort.absent.values()))[0].load_image()
    able = [c for c in current_decoders(cohort.request.earlier) if not mismatch(c.record.plan.view, image)]
    groups: dict[CurrentDecoder, list[str]] = {}
    for name in cohort.absent:
        if parent := most_taught(able, name):
            groups.setdefault(parent, []).append(name)
    return groups


def _correct(cohort: Cohort, parent: CurrentDecoder, names: Sequence[str]) -> Correction | None:
    request, models, decoder = cohort.request, cohort.models, parent.record
    old, outputs = parent.step.weights(decoder.number), output_names(decoder)
    scans, taught = _false_positives(cohort, decoder, old, names)
    if not taught:
        return None
    # A mirrored patch would be a lesson for the structure's twin.
    plan = decoder.plan if decoder.plan.any_orientation else decoder.plan.model_copy(update={"mirror": ()})
    loader = BatchLoader(scans, outputs, plan, seed=[request.seed], device=models.hardware.device)
    batches = loader.batches()
    sample = list(itertools.islice(batches, SAMPLE_BATCHES))

    def report(done: float) -> None:
        request.progress("Training", done)
        request.budget.require()

    network = trained_network(models, decoder, old)
    grams = input_grams(network, sample, models.hardware)  # Before training, its doubt lies at the false positives.
    erased = (replace(batch, targets=torch.zeros_like(batch.targets)) for batch in batches)
    method = prepare(Branch(network, Task(cohort.config, models.hardware, outputs, partial(iter, sample), again=True)))
    iterations = train(method, erased, Duration(min(request.budget.iterations or ITERATIONS, ITERATIONS)), report)
    old = grams | old
    merged = merge(old, weights_of(network, with_encoder=False) | grams, LEAST_SHARE)
    most_drift = MOST_DRIFT_OF_ORGANS if plan.organs else MOST_DRIFT
    weights, left = least_change(old, merged, most_drift, partial(_found_pixels, cohort, decoder, sample))
    _report_what_is_left(left, taught, check_labels=request.check_labels)
    changes = {
        "taught": taught,
        "sources": parent.lineage,
        "patients": decoder.patients + len(_patients(cohort, taught)),
    }
    return Correction(decoder.model_copy(update=changes), weights, iterations)


def _false_positives(
    cohort: Cohort, decoder: DecoderRecord, weights: Weights, names: Sequence[str]
) -> tuple[Mixture, tuple[str, ...]]:
    """The scans with the decoder's own masks as their targets, on which patches centre, and the names that it found.

    No other member of the ensemble is asked, since the weights would then depend on its step.
    """
    models, view = cohort.models, decoder.plan.view
    infer = SliceInferer(view, models.frozen.encode, models.hardware)
    predictor = slice_predictor(models, decoder, weights)

    def marked(case: Case, own: Sequence[str]) -> PreprocessedCase:
        image = case.load_image()
        cohort.require_readable(case, image, view)
        scan = PreprocessedCase.of(image, view).with_labels(case.load_labels(image, own))
        [found] = infer(scan, [predictor])
        return replace(scan, targets={name: _mask_of(found[name].probability()) for name in scan.targets})

    cases = list(dict.fromkeys(case for name in names for case in cohort.absent[name]))
    cache, mixture, seen = CaseCache(), Mixture(), set[str]()
    for done, case in enumerate(cases):
        cohort.request.progress("Reading", done / len(cases))
        cohort.request.budget.require()
        scan = marked(case, names)
        if own := [name for name, target in scan.targets.items() if target.values.numel()]:
            seen.update(own)
            cache.add(scan.only(own), partial(marked, case, own))
    mixture.parts["negative"] = cache, 1
    return mixture, tuple(name for name in names if name in seen)


def _mask_of(probability: CroppedArray) -> CroppedArray:
    above = probability.values > 0.5
    inner = bounding_box(above.numpy())
    return CroppedArray(shifted(inner, probability.box), above[inner].half())


@torch.no_grad()
def _found_pixels(cohort: Cohort, decoder: DecoderRecord, sample: Sequence[Batch], weights: Weights) -> float:
    """How many pixels of the false positives in these patches the weights find."""
    network = trained_network(cohort.models, decoder, weights)
    with cohort.models.hardware.autocast():
        return sum(float((b.targets * b.known)[Branch.predict(network, b.images) > 0.5].sum()) for b in sample)


def least_change(
    old: Weights, merged: Weights, most_drift: float, found: Callable[[Weights], float]
) -> tuple[Weights, float]:
    """The weights nearest to `old`, in the direction of `merged`, in which the false positives are gone.

    They drift no farther than `most_drift`. With them comes the share of the false positives left at that drift.
    """
    before = max(found(old), 1)
    too_little, enough = 0.0, most_drift / max(drift(old, merged), 1e-9)
    left = found(blend(old, merged, enough)) / before
    for _ in range(BISECTIONS if left <= GONE else 0):
        middle = (too_little + enough) / 2
        is_gone = found(blend(old, merged, middle)) <= GONE * before
        too_little, enough = (too_little, middle) if is_gone else (middle, enough)
    return blend(old, merged, enough) | grams_in(merged), left


def _report_what_is_left(share: float, names: Sequence[str], *, check_labels: bool) -> None:
    quoted = listed(f"'{name}'" for name in names)
    if share > LIKE_THE_TRUE and check_labels:
        raise LabelMixUpError(
            f"the labels of {quoted} are empty, but what the site finds in these scans looks like the true structure,"
            " and can hardly be erased. Was it not drawn, or is its value wrong?"
        )
    if share > GONE:
        log.warning(
            "about %.0f%% of the false %s is left, since a larger change would risk the true ones. To erase more,"
            " teach these scans together with some that show it",
            100 * share,
            quoted,
        )
