"""Labelling a site's own scans from its bundles' moments, so that a decoder can learn what they know."""

import logging
from dataclasses import replace
from functools import partial

from medcss.errors import DataError, SiteError
from medcss.io.dataset import Dataset
from medcss.io.names import listed
from medcss.preprocessing.intensity import mismatch
from medcss.steps.cohort import Request
from medcss.steps.loading import load_ensemble
from medcss.steps.pseudo_labels import pseudo_labelled

LABELLING_SHARE = 0.4
"""Under --minutes, labelling takes at most this share of the time."""

log = logging.getLogger(__name__)


def distillation(request: Request) -> Request:
    """For a request whose data set names structures and has no cases: the same, with the site's masks as labels."""
    image = request.unlabelled[0].load_image()
    # Steps of another modality have no part in the labels, so the decoder does not take their place.
    teachers = [step for step in request.earlier if not mismatch(step.record.plan.view, image)]
    taught = {name for step in teachers for decoder in step.record.decoders for name in decoder.taught}
    known = {name for step in teachers for name in step.record.names}
    names = [name for name in request.dataset.structures if name in known - taught]
    if not names:
        raise SiteError(
            "--unlabelled alone fits a decoder to what the site knows only from bundles, and for scans of this kind"
            " there is no such structure. Give a labelled data set too."
        )
    ensemble = load_ensemble(request.config, teachers)
    seconds, report = LABELLING_SHARE * request.budget.left, partial(request.progress, "Labelling")
    cases = pseudo_labelled(ensemble, request.unlabelled, names, seconds, report)
    found = tuple(name for name in names if any(name in case.annotated for case in cases))
    if not found:
        raise DataError(f"--unlabelled: the site finds no {listed(names)} in these scans. Give scans that show them.")
    if missing := [name for name in names if name not in found]:
        log.warning("no decoder is fitted to %s, which the site finds in none of these scans", listed(missing))
    return replace(
        request,
        dataset=Dataset(tuple(cases), found),
        earlier=teachers,
        unlabelled=(),
        model_labelled=True,
        check_labels=False,
    )
