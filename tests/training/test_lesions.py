"""Pasted and recontrasted lesions stay true to their labels."""

import pytest
import torch

from medcss.preprocessing.case import CONTEXT, input_channels
from medcss.preprocessing.plan import Preprocessing
from medcss.training.lesions import CONTRASTS, RandLesionContrast, RandLesionPaste

VIEW = Preprocessing(modality="CT", channels=1, hounsfield=(0,), slice_axis=2, slice_mm=1, pixel_mm=1)
OWN, TARGET = CONTEXT.index(0), input_channels(VIEW)


def batch(tissue):
    """The first patch has a lesion of 2 on tissue of 0. The others are all `tissue`, and each has its own place."""
    patches = torch.zeros(40, TARGET + 2, 32, 32)
    patches[1:, : len(CONTEXT)] = tissue
    patches[0, : len(CONTEXT), 8:20, 10:22], patches[0, TARGET, 8:20, 10:22] = 2, 1
    patches[:, len(CONTEXT) : TARGET] = torch.arange(40.0)[:, None, None, None]
    return patches


@pytest.mark.parametrize(("tissue", "pasted"), [(0.3, range(5, 20)), (-2.5, [0])])
def test_a_lesion_is_pasted_with_its_label_and_only_onto_like_tissue(tissue, pasted):
    before = batch(tissue)
    after = RandLesionPaste(VIEW, 1).set_random_state(0)(before.clone())
    assert after[1:, TARGET].any((1, 2)).sum() in pasted
    assert torch.equal(after[:, OWN] > 1.2, after[:, TARGET] > 0.5)
    assert torch.equal(after[:, len(CONTEXT) : TARGET], before[:, len(CONTEXT) : TARGET])


def test_only_the_lesion_changes_its_contrast_and_most_in_its_own_slice():
    before = batch(0)[[0] * 40]
    after = RandLesionContrast(VIEW, 1).set_random_state(0)(before.clone())
    change, shares = (after - before).abs(), after[:, OWN, 14, 16] / 2
    assert CONTRASTS[0] <= shares.min() < 0.6 and 1.1 < shares.max() <= CONTRASTS[1]
    assert not (change * (1 - before[:, TARGET, None])).any() and not change[:, len(CONTEXT) :].any()
    assert change[:, 0].sum() < change[:, OWN].sum() / 2
