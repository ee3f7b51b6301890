"""CUDA against the CPU. On a machine with a GPU, the other tests run there too."""

import copy

import pytest
import torch

from medcss.data.batch import Batch
from medcss.engine import launching
from medcss.engine.loop import Budget, train
from medcss.methods.base import Lesson
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.settings import load_experiment

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {"weights": "random", "training": {"precision": "fp32"}, "model": {"stages": 3, "decoder_widths": [32, 16]}}


def batches(device, channel):
    """The class is where one channel's smooth pattern is high."""
    noise = torch.randn(8, 4, 3, 4, 4, generator=torch.Generator().manual_seed(channel))
    images = [torch.nn.functional.interpolate(each, (32, 32), mode="bilinear").to(device) for each in noise]
    ones = torch.ones(4, 1, 1, 1, device=device), torch.ones(4, 1, 32, 32, device=device)
    return [Batch(x, (x[:, channel, None] > 0.4).float(), *ones) for x in images]


def begin(name, device, network, step, memory=None):
    config = load_experiment("medical", name, "small", None, None, SETTINGS | {"device": device})
    hardware, data = Hardware.of(config), batches(device, step)
    torch.manual_seed(step)
    if network is None or not METHODS[name].trains_encoder:
        encoder, memory = load_encoder(config.model, "random"), None
        network = Network(encoder, config.model, Inputs(3, (0, 1, 2), 1, (32, 32)))
    earlier = {"old": ["0"], "memory": memory} if memory else {}
    method = METHODS[name](copy.deepcopy(network), Lesson(config, hardware, [str(step)], lambda: iter(data), **earlier))
    for each in filter(None, (method.network, method.teacher)):
        hardware.place(each).eval()
    method.prepare()
    return method, data


def second_step(name, *devices):
    """After the same first step, which is learned on the CPU."""
    first, data = begin(name, "cpu", None, 0)
    train(first, data * 5, Budget(40), lambda spent: None)
    memory = first.remember()
    return [begin(name, device, first.network, 1, memory) for device in devices]


@pytest.fixture(autouse=True)
def replay_without_chance(monkeypatch):
    """The devices draw different numbers from one seed."""
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"joint", "star-m"}))
def test_a_later_steps_loss_and_gradient_are_those_of_the_cpu(name):
    results = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for method, data in second_step(name, "cpu", "cuda"):
            method.start_training()
            (loss := method.loss(data[0])).backward()
            gradients = [p.grad.flatten() for p in method.network.parameters() if p.grad is not None]
            results.append((loss.item(), torch.cat(gradients).cpu()))
    (loss, gradient), (gpu_loss, gpu_gradient) = results
    assert gpu_loss == pytest.approx(loss, rel=1e-4)
    assert (gpu_gradient - gradient).norm() < 0.01 * gradient.norm()


@pytest.mark.parametrize("name", [name for name, kind in METHODS.items() if kind.recordable])
def test_a_recorded_update_learns_as_one_that_is_launched_piece_by_piece(name, monkeypatch):
    states = []
    for (method, data), rehearsals in zip(second_step(name, "cuda", "cuda"), (3, 16), strict=True):
        monkeypatch.setattr(launching, "REHEARSALS", rehearsals)
        train(method, data * 2, Budget(16), lambda spent: None)
        kept = {key: value for key, value in vars(method).items() if isinstance(value, torch.Tensor)}
        states.append(method.network.state_dict() | kept)
    torch.testing.assert_close(*states)


def test_compiled_blocks_compute_the_same_and_are_put_back():
    ((method, data),) = second_step("star", "cuda")
    encoder, images = method.network.encoder, data[0].images
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with launching.compiled([encoder]):
            fused = encoder(images)
        torch.testing.assert_close(fused, encoder(images), rtol=1e-3, atol=1e-3)
    assert encoder.blocks() and not any("forward" in vars(block) for block in encoder.blocks())
