"""Labels that are only strokes, with `ignore` between them."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import ndimage

from medcss import Site
from medcss.io.formats import nifti
from medcss.methods import branch
from medcss.phantom import patient
from tests.helpers import edited, masks_of, overlap
from tests.test_gpu import begin

IGNORE = 9


def scribbled(liver):
    """A stroke deep in the liver and one far around it, which say little of where its border is."""
    depth, distance = (ndimage.distance_transform_edt(side, (1, 1, 1.5)) for side in (liver, ~liver))
    labels = np.where((distance > 7) & (np.indices(liver.shape)[0] % 4 == 0), 0, IGNORE)
    labels[(depth > 2) & (depth <= 3)] = 1
    return labels


def with_a_hole(liver):
    labels = liver.astype(int)
    labels[:, :, :11] = IGNORE
    return labels


@pytest.fixture
def cohort(cohorts, tmp_path):
    def write(draw):
        def edit(listing):
            listing["labels"] = {"0": "background", "1": "liver", str(IGNORE): "ignore"}
            for seed, case in enumerate(listing["training"], start=40):
                image, masks = patient(seed)
                case["label"] = str(file := tmp_path / f"{seed}.nii.gz")
                nifti.write(file, draw(masks["liver"]).astype(np.uint8), image.affine)

        return edited(cohorts["c"], tmp_path, edit)

    return write


@pytest.fixture
def crf(monkeypatch):
    monkeypatch.setattr(branch, "gated_crf", spy := Mock(wraps=branch.gated_crf))
    return spy


def test_scribbles_teach_the_whole_organ(cohort, tmp_path, crf):
    site = Site.create(tmp_path / "site")
    site.add(cohort(scribbled), iterations=60)
    assert crf.called
    assert overlap(masks_of(site)["liver"], patient(0)[1]["liver"]) > 0.85


def test_the_cost_of_borders_does_not_push_an_untrained_network_to_find_nothing():
    method, (batch, *_) = begin("branch", "cpu", None, 0)
    small_organ = torch.zeros_like(batch.targets)
    small_organ[:, :, 12:18, 12:18] = 1
    strokes = (torch.arange(32) % 4 == 0).float().expand_as(batch.valid)
    batch, pulls = replace(batch, targets=small_organ, valid=strokes), []
    for edge_inputs in ((), (0,)):
        method.task = replace(method.task, edge_inputs=edge_inputs)
        pulls += torch.autograd.grad(method.loss(batch), method.network.heads[0].bias)
    assert pulls[1].item() == pytest.approx(pulls[0].item(), rel=0.01)


def test_a_small_ignored_region_is_not_taken_for_scribbles(cohort, tmp_path, crf):
    Site.create(tmp_path / "site").add(cohort(with_a_hole), iterations=2)
    assert not crf.called
