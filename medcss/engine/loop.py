"""The one training loop."""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from medcss.config import Training
from medcss.data.batch import Batch
from medcss.engine.distributed import Ranks
from medcss.errors import TrainingError
from medcss.methods.base import Method

POLY_POWER = 0.9
CHECK_EVERY = 20
"""Reading the loss makes the CPU wait for the GPU, so it is not done at every iteration."""


@dataclass(frozen=True)
class Budget:
    """A number of iterations, which repeats exactly, or else a moment on `time.monotonic`'s clock."""

    iterations: int | None = None
    deadline: float = 0.0

    def spent(self, iterations: int, started: float) -> float:
        if self.iterations is not None:
            return iterations / self.iterations
        return (time.monotonic() - started) / max(self.deadline - started, 1e-9)


def train(method: Method, batches: Iterable[Batch], budget: Budget, report: Callable[[float], None]) -> int:
    """Train until the budget is spent, reporting the share that is. Returns the number of iterations.

    An iteration is one update, from `training.accumulate` batches of each rank. All ranks start from the first one's
    weights, go by its clock, and end with its BatchNorm statistics.
    """
    training, hardware, ranks = method.config.training, method.lesson.hardware, Ranks.current()
    ranks.follow_first(method.network.state_dict().values())
    optimiser = _optimiser(method.start_training(), training)
    peaks = [group["lr"] for group in optimiser.param_groups]
    stream, started = iter(batches), time.monotonic()
    total = torch.zeros((), device=hardware.device)
    for iteration in itertools.count():
        if (spent := ranks.broadcast(budget.spent(iteration, started))) >= 1:
            break
        for group, peak in zip(optimiser.param_groups, peaks, strict=True):
            group["lr"] = peak * schedule(spent, training.warmup)
        for _ in range(training.accumulate):
            with hardware.autocast():
                loss = method.loss(next(stream)) / training.accumulate
            loss.backward()
            total += loss.detach()
        ranks.average([p.grad for group in optimiser.param_groups for p in group["params"] if p.grad is not None])
        optimiser.step()
        optimiser.zero_grad()
        if iteration % CHECK_EVERY == 0:
            _require_finite(ranks.sum(total.clone()))
        report(spent)
    _require_finite(ranks.sum(total), *method.network.parameters())
    ranks.follow_first(method.network.buffers())
    method.network.eval()
    return iteration


def schedule(spent: float, warmup: float) -> float:
    """A linear rise from a tenth, under polynomial decay."""
    rise = min(1, 0.1 + 0.9 * spent / warmup) if warmup else 1
    return float(rise * (1 - spent) ** POLY_POWER)


def _optimiser(groups: list[dict[str, Any]], training: Training) -> torch.optim.Optimizer:
    if training.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=training.weight_decay)
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=training.weight_decay, fused=True)


def _require_finite(*tensors: torch.Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise TrainingError(
            "the loss is no longer finite, so nothing was stored. In the site's config.toml, lower training.lr and"
            ' training.later_lr, or set training.precision = "fp32".'
        )
