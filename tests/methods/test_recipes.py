"""Whole methods, where a paper or its released code fixes a detail."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from medcss.config import load_config
from medcss.methods.base import Task
from medcss.methods.batch import Batch
from medcss.methods.class_features import by_centre
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.settings import load_experiment
from medcss.training.loop import Duration, prepare, train

SMALL = {
    "device": "cpu",
    "model": {"encoder": "resnet10t", "stages": 2, "aspp_width": 32, "decoder_widths": [], "feature_width": 32},
    "training": {"precision": "fp32", "accumulate": 1},
}


def stripes(*columns, copies=1):
    """Images in which each class is a stripe four pixels wide, that starts at its column."""
    images = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).repeat(copies, 1, 1, 1)
    targets = torch.zeros(len(images), len(columns), 16, 16)
    for index, column in enumerate(columns):
        targets[:, index, :, column : column + 4] = 1
    return Batch(images, targets, torch.ones(len(images), len(columns), 1, 1), torch.ones(len(images), 1, 16, 16))


def two_steps(name, batch, **settings):
    """The paper preset's method at its second step, after an untrained first one of two classes."""
    torch.manual_seed(0)
    config = load_experiment("voc", name, "paper", None, None, SMALL | ({name: settings} if settings else {}))
    network = Network(load_encoder(config.model, "random"), config.model, Inputs(3, (0, 1, 2), 1, (16, 16)))
    task = Task(config, Hardware.of(config), ["a", "b"], lambda: iter([stripes(0, 4)]))
    memory = prepare(METHODS[name](network, task)).remember()
    if name == "pmcd":
        with torch.no_grad():  # so that the teacher sees an old class in about half of the pixels
            logits = network(batch.images).logits
            network.heads[0].bias[1] += (logits[:, 0] - logits[:, 1]).median()
    task = replace(task, new=["c"], old=["a", "b"], memory=memory, epoch=lambda: iter([batch]))
    return prepare(METHODS[name](network, task))


def test_stars_replay_weighs_the_same_in_a_ranks_share_of_the_batch():
    method = two_steps("star", stripes(8, copies=3))
    losses = []
    for copies in (3, 1):
        torch.manual_seed(0)
        losses.append(method.loss(stripes(8, copies=copies)).item())
    assert method.replay.shares.sum() > 10
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_stars_prototype_cells_are_every_sixteenth_pixel_from_the_eighth():
    targets = (torch.rand(1, 2, 64, 48) > 0.5).float()
    assert torch.equal(by_centre(targets, torch.zeros(1, 1, 4, 3)), targets[..., 8::16, 8::16] > 0)


@pytest.mark.parametrize("name", ["star", "dkd"])
def test_the_decoder_and_heads_start_as_in_the_released_code(name):
    method = two_steps(name, stripes(8))
    kernel = method.network.decoder.finish[0].weight
    assert kernel.std().item() == pytest.approx(math.sqrt(2 / kernel[0].numel()), rel=0.05)
    assert all(head.bias.abs().max() < 0.2 for head in method.network.heads)
    assert torch.equal(kernel, method.teacher.decoder.finish[0].weight)


def test_pmcds_paper_preset_divides_by_the_pixels_outside_the_new_classes():
    def term(weight, **settings):
        weights = {"kd_weight": 0, "prototype_weight": 0}
        methods = [two_steps("pmcd", batch, **weights | settings | {weight: value}) for value in (1, 0)]
        return (methods[0].loss(batch) - methods[1].loss(batch)).item()

    batch = stripes(8)
    assert term("kd_weight") == pytest.approx(term("kd_weight", old_pixel_mean=False) / 0.75, rel=1e-3)
    said = two_steps("pmcd", batch).teach(batch).logits.argmax(1)[:, 2::4, 2::4]
    anchors = (said[..., [0, 1, 3]] > 0).float().mean().item()
    assert 0.1 < anchors < 0.9
    assert term("prototype_weight") == pytest.approx(anchors * term("prototype_weight", old_pixel_mean=False), rel=1e-3)


def test_pmcds_paper_preset_moves_prototypes_once_a_step():
    method = two_steps("pmcd", batch := stripes(8))
    before = method.prototypes.clone()
    method.loss(batch)
    assert torch.equal(method.prototypes, before)
    method.remember()
    assert not torch.equal(method.prototypes, before)


def test_ssul_trains_only_the_convolutions_of_the_unknown_and_the_new_head():
    method = two_steps("ssul", batch := stripes(8))
    before = {name: tensor.clone() for name, tensor in method.network.state_dict().items()}
    train(method, [batch] * 2, Duration(2), lambda spent: None)
    changed = {name for name, tensor in method.network.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {f"heads.{head}.{part}" for head in (0, 2) for part in ("0.0.weight", "1.weight", "1.bias")}


@pytest.mark.parametrize("method", ["star", "pmcd"])
def test_a_config_that_the_release_wrote_switches_on_nothing_newer(method):
    config = load_config(method, Path(__file__).parents[1] / "fixtures/v1/site/config.toml")
    assert not config.pmcd.old_pixel_mean and not config.star.kaiming_init and config.star.prototype_cells == "area"
