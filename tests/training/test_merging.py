"""Merging by Gram matrices, against least squares on the inputs themselves."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from medcss.training import merging
from medcss.training.merging import merge


def weights(kernel, inputs):
    gram = inputs.T @ inputs / len(inputs)
    return {"conv.weight": kernel, "conv.bias": kernel[:, 0, 0, 0], "gram.conv": gram[np.triu_indices(len(gram))]}


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_the_merged_kernel_fits_both_cohorts_outputs_by_least_squares(share, monkeypatch):
    monkeypatch.setattr(merging, "RIDGE", 0)
    random = np.random.default_rng(0)
    (old, new), (before, after) = random.normal(size=(2, 3, 2, 3, 3)), random.normal(size=(2, 50, 18))
    merged = merge(weights(old, before), weights(new, after), share)
    before, after = before * (1 - share) ** 0.5, after * share**0.5
    outputs = np.vstack([before @ old.reshape(3, -1).T, after @ new.reshape(3, -1).T])
    expected = np.linalg.lstsq(np.vstack([before, after]), outputs)[0].T
    np.testing.assert_allclose(merged["conv.weight"].reshape(3, -1), expected, atol=1e-5)
    np.testing.assert_allclose(merged["conv.bias"], (1 - share) * old[:, 0, 0, 0] + share * new[:, 0, 0, 0])


@pytest.mark.parametrize(("side", "stride", "rate"), [(1, 1, 1), (3, 2, 1), (3, 1, 4)])
def test_receptive_fields_are_what_the_convolution_reads(side, stride, rate):
    conv = torch.nn.Conv2d(2, 3, side, stride, padding=rate * (side // 2), dilation=rate)
    inputs = torch.randn(2, 2, 7, 6, generator=torch.Generator().manual_seed(0))
    cells = torch.ones_like(conv(inputs)[:, 0]).nonzero().unbind(1)
    expected = functional.unfold(inputs, side, rate, conv.padding, stride).mT.flatten(0, 1)
    assert torch.equal(merging._receptive_fields(conv, inputs, cells), expected)
