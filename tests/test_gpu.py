"""What training on CUDA relies on. On a machine with a GPU, the other tests run there too."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from medcss.methods.base import Task
from medcss.methods.batch import Batch
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.settings import load_experiment
from medcss.training import cuda, loop
from medcss.training.loop import Duration, train

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DISTINCT = sorted(METHODS.keys() - {"joint", "star-m"})
RECORDABLE = [name for name in DISTINCT if METHODS[name].recordable]
SETTINGS = {
    "weights": "random",
    "training": {"precision": "fp32", "cuda_graph": True},
    "model": {"stages": 2, "decoder_widths": [16]},
}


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
    if network is None or not config.kind.trains_encoder:
        encoder, memory = load_encoder(config.model, "random"), None
        network = Network(encoder, config.model, Inputs(3, (0, 1, 2), 1, (32, 32)))
    earlier = {"old": ["0"], "memory": memory} if memory else {}
    method = METHODS[name](copy.deepcopy(network), Task(config, hardware, [str(step)], lambda: iter(data), **earlier))
    for each in filter(None, (method.network, method.teacher)):
        hardware.place(each).eval()
    method.prepare()
    return method, data


def second_step(name, *devices):
    """After the same first step, which is learned on the CPU."""
    first, data = begin(name, "cpu", None, 0)
    train(first, data * 5, Duration(40), lambda spent: None)
    memory = first.remember()
    return [begin(name, device, first.network, 1, memory) for device in devices]


@pytest.fixture(autouse=True)
def replay_without_chance(monkeypatch):
    """The devices draw different numbers from one seed."""
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)


@needs_gpu
@pytest.mark.parametrize("name", DISTINCT)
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


def trained_state(method, data):
    train(method, data, Duration(len(data)), lambda spent: None)
    kept = {key: value for key, value in vars(method).items() if isinstance(value, torch.Tensor)}
    return method.network.state_dict() | kept


class Traced:
    """A CUDA graph's rules, on a CPU: after a rehearsal, Python runs once more, and from then on only its operators."""

    def __init__(self, update):
        self.update, self.rehearsed, self.graph = update, False, None

    def __call__(self, batch):
        if not self.rehearsed:
            self.update(batch)
            self.rehearsed = True
        elif self.graph is None:
            self.graph = make_fx(lambda tensors: self.update(Batch(*tensors)))(list(batch))
            assert not [word for word in ("lift_fresh", "nonzero", "_local_scalar") if word in self.graph.code]
        else:
            with torch.no_grad():
                self.graph(list(batch))


@pytest.mark.parametrize("name", RECORDABLE)
def test_a_recordable_update_needs_no_python_after_its_first_runs(name, monkeypatch):
    eager, traced = second_step(name, "cpu", "cpu")
    expected = trained_state(*eager)
    monkeypatch.setattr(loop, "launcher", lambda update, *_: nullcontext(Traced(update)))
    torch.testing.assert_close(trained_state(*traced), expected)


@needs_gpu
@pytest.mark.parametrize("name", RECORDABLE)
def test_a_recorded_update_learns_as_one_that_is_launched_piece_by_piece(name, monkeypatch):
    recorded, eager = second_step(name, "cuda", "cuda")
    state = trained_state(*recorded)
    monkeypatch.setattr(loop, "launcher", lambda update, *_: nullcontext(update))
    torch.testing.assert_close(state, trained_state(*eager))


@needs_gpu
def test_compiled_blocks_compute_the_same_and_are_put_back():
    ((method, data),) = second_step("star", "cuda")
    encoder, images = method.network.encoder, data[0].images
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with cuda.compiled([encoder]):
            fused = encoder(images)
        torch.testing.assert_close(fused, encoder(images), rtol=1e-3, atol=1e-3)
    assert encoder.blocks() and not any("forward" in vars(block) for block in encoder.blocks())
