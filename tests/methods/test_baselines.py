"""Each baseline's loss against a slow and obvious version, and how its heads start."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from medcss.config import Architecture
from medcss.methods import dkd, finetune, lwf, mib, plop, ssul
from medcss.methods.batch import Batch
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network

OLD, ALL = 3, 5
"""Channels, with the background."""
PIXELS = list(itertools.product(range(2), range(4), range(4)))


@pytest.fixture
def example():
    torch.manual_seed(0)
    labels = torch.tensor([0, 0, 3, 4])[torch.randint(4, (2, 4, 4))]
    targets = torch.stack([labels == 3, labels == 4], dim=1).float()
    batch = Batch(torch.zeros(2, 3, 4, 4), targets, torch.ones(2, 2, 1, 1), torch.ones(2, 1, 4, 4))
    return batch, labels, torch.randn(2, ALL, 4, 4).log_softmax(1), 2 * torch.randn(2, OLD, 4, 4)


@pytest.fixture
def network():
    model = Architecture(encoder="resnet10t", stages=2, decoder_widths=(), stem_widths=())
    return Network(load_encoder(model, "random"), model, Inputs(3, (0, 1, 2), 1, (16, 16)))


def test_cross_entropy(example):
    batch, labels, log_p, _ = example
    assert_close(finetune.cross_entropy(log_p, batch)[:, 0], functional.nll_loss(log_p, labels, reduction="none"))


def test_lwf_distillation(example):
    _, _, log_p, teacher = example
    losses = lwf.knowledge_distillation(log_p, teacher)
    for b, y, x in PIXELS:
        p, q = log_p[b, :OLD, y, x].exp(), teacher[b, :, y, x].softmax(0)
        assert_close(losses[b, 0, y, x], -sum(q[k] * (p[k] / p.sum()).log() for k in range(OLD)) / OLD)


def test_unbiased_distillation(example):
    _, _, log_p, teacher = example
    losses = mib.unbiased_distillation(log_p, teacher)
    for b, y, x in PIXELS:
        p, q = log_p[b, :, y, x].exp(), teacher[b, :, y, x].softmax(0)
        total = q[0] * (p[0] + p[3] + p[4]).log() + q[1] * p[1].log() + q[2] * p[2].log()
        assert_close(losses[b, 0, y, x], -total / OLD)


def test_local_pod():
    def embed(maps):
        cells = [cell for n in (1, 2, 4) for band in maps.square().chunk(n, 1) for cell in band.chunk(n, 2)]
        return torch.cat([cell.mean(axis).flatten() for cell in cells for axis in (1, 2)])

    student, teacher = torch.randn(2, 2, 3, 8, 12, generator=torch.Generator().manual_seed(0))
    slow = sum((embed(a) - embed(b)).norm() for a, b in zip(student, teacher, strict=True)) / 2
    assert_close(plop.local_pod(student, teacher), slow)


def test_pseudo_labels(example):
    batch, labels, log_p, teacher = example
    said, sure = teacher.argmax(1, keepdim=True), torch.rand(2, 1, 4, 4) < 0.5
    losses = plop.pseudo_label_ce(log_p, batch, said, sure)
    for b, y, x in PIXELS:
        share = sure[b, 0][labels[b] == 0].float().mean()
        label = labels[b, y, x] or said[b, 0, y, x]
        counts = bool(labels[b, y, x] or sure[b, 0, y, x])
        assert_close(losses[b, 0, y, x], -share * counts * log_p[b, label, y, x])


def test_plop_thresholds():
    assert plop.uncertainty(torch.zeros(1, OLD, 1, 1), ALL).item() == pytest.approx(1 / (OLD * math.log(ALL)))
    assert plop.medians(torch.tensor([[8.0, 0, 0, 0], [1, 0, 2, 1], [0, 0, 0, 0]])).tolist() == [0.125, 0.625, 0]


def test_ssul_labels(example):
    batch, labels, _, teacher = example
    found = ssul.augmented_labels(batch, teacher)
    for b, y, x in PIXELS:
        scores = teacher[b, :, y, x].sigmoid()
        label = labels[b, y, x] or (scores.argmax() if scores.max() >= 0.7 else 0)
        assert found[b, :, y, x].tolist() == [k == label for k in range(ALL)]


def test_dkd_losses(example):
    _, _, student, teacher = example
    p, q = student[:, :OLD].sigmoid(), teacher.sigmoid()
    assert_close(dkd.soft_bce(student[:, :OLD], teacher), -(q * p.log() + (1 - q) * (1 - p).log()).sum(1).mean())
    head, features = torch.nn.Conv2d(6, 2, 1), torch.rand(1, 6, 1, 1)
    products = head.weight.flatten(1) * features.flatten()
    slow = torch.cat([products.clamp_min(0).sum(1), products.clamp_max(0).sum(1)])
    assert_close(dkd.reasoning_scores(features, [head]).flatten(), slow)


def grown(kind, network):
    """The logits after a first step of two classes, and after a second step's head is added."""
    images, logits = torch.randn(1, 3, 16, 16), []
    for _ in range(2):
        kind.grow(network, 2)
        logits.append(network.eval()(images))
    return logits


def test_mib_shares_out_the_background(network):
    before, after = (output.logits.softmax(1) for output in grown(mib.Mib, network))
    assert_close(after[:, [0, 3, 4]], before[:, [0, 0, 0]] / 3)


def test_fine_tuning_leaves_the_old_heads_alone(network):
    before, after = grown(finetune.FineTuning, network)
    assert_close(after.logits[:, :OLD], before.logits)
    assert not torch.allclose(after.logits[:, 3], after.logits[:, 4])


def test_ssul_starts_from_the_unknown(network):
    _, after = grown(ssul.Ssul, network)
    assert_close(after.logits[:, 3:], after.logits[:, [0, 0]])


def test_ssul_heads_read_the_aspp_itself(network):
    pooled = []
    network.decoder.aspp.register_forward_hook(lambda module, inputs, output: pooled.append(output))
    _, after = grown(ssul.Ssul, network)
    assert_close(after.coarse, torch.cat([head(pooled[-1]) for head in network.heads], dim=1))


def test_dkd_starts_from_its_auxiliary_head(network):
    _, after = grown(dkd.Dkd, network)
    assert_close(network.heads[-1](after.features), network.auxiliary(after.features).expand(-1, 2, -1, -1))
