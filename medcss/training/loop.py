"""The one training loop."""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from medcss.errors import TrainingError
from medcss.methods.base import Method
from medcss.methods.batch import Batch
from medcss.training.checkpoint import Checkpoint
from medcss.training.cuda import launcher
from medcss.training.distributed import Ranks
from medcss.training.optimisers import make_optimiser

POLY_POWER = 0.9
CHECK_EVERY = 20
"""Reading the loss makes the CPU wait for the GPU, so it is not done at every iteration."""


@dataclass(frozen=True)
class Duration:
    """A number of iterations, which repeats exactly, or else a moment on `time.monotonic`'s clock."""

    iterations: int | None = None
    deadline: float = 0.0

    def spent(self, iterations: int, started: float, before: float = 0) -> float:
        """`before` is the share that an interrupted run had spent."""
        if self.iterations is not None:
            return iterations / self.iterations
        return before + (time.monotonic() - started) / max(self.deadline - started, 1e-9)


def prepare(method: Method) -> Method:
    """Put the method's network on its device, and let the method look at the data."""
    hardware = method.task.hardware
    hardware.place(method.network).eval()
    with hardware.autocast():
        method.prepare()
    return method


@torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True)  # every batch has the same shape
def train(
    method: Method,
    batches: Iterable[Batch],
    duration: Duration,
    report: Callable[[float], None],
    checkpoint: Checkpoint | None = None,
) -> int:
    """Train for the duration, reporting the share that is spent. Returns the number of iterations.

    An iteration is one update, from `training.accumulate` batches of each rank. All ranks start from the first one's
    weights, go by its clock, and end with its BatchNorm statistics. With a `checkpoint`, `batches` must start at its
    iteration.
    """
    training, hardware, ranks = method.config.training, method.task.hardware, Ranks.current()
    ranks.follow_first(method.network.state_dict().values())
    optimiser = make_optimiser(method.start_training(), training, hardware)
    peaks = [float(group["lr"]) for group in optimiser.param_groups]
    first, before = (checkpoint.iteration, checkpoint.spent) if checkpoint else (0, 0.0)
    if checkpoint:
        checkpoint.restore(method, optimiser)
    stream, started = iter(batches), time.monotonic()
    total = torch.zeros((), device=hardware.device)

    def update(first_batch: Batch) -> None:
        for batch in itertools.chain([first_batch], itertools.islice(stream, training.accumulate - 1)):
            with hardware.autocast():
                loss = method.loss(batch) / training.accumulate
            loss.backward()
            total.add_(loss.detach())
        ranks.average([p.grad for group in optimiser.param_groups for p in group["params"] if p.grad is not None])
        optimiser.step()
        optimiser.zero_grad()

    with launcher(update, method, duration.iterations) as launch:
        for iteration in itertools.count(first):
            if (spent := ranks.broadcast(duration.spent(iteration, started, before))) >= 1:
                break
            if checkpoint and ranks.first and checkpoint.due and total.isfinite():
                checkpoint.save(method, optimiser, iteration, spent)
            for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                group["lr"].fill_(peak * schedule(spent, training.warmup, training.warmup_start))
            launch(next(stream))
            if iteration % CHECK_EVERY == 0:
                _require_finite(ranks.sum(total.clone()))
            report(spent)
    _require_finite(ranks.sum(total), *method.network.parameters())
    ranks.follow_first(method.network.buffers())
    method.network.eval()
    return iteration


def schedule(spent: float, warmup: float, start: float) -> float:
    """A linear rise from the share `start`, under polynomial decay."""
    rise = min(1, start + (1 - start) * spent / warmup) if warmup else 1
    return float(rise * (1 - spent) ** POLY_POWER)


def _require_finite(*tensors: torch.Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise TrainingError(
            "the loss is no longer finite, so nothing was stored. In the config, lower training.lr and"
            ' training.later_lr, or set training.precision = "fp32".'
        )
