"""The one training loop."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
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


@dataclass(frozen=True)
class Milestone:
    """Something to do once a share of the training is over. Under a deadline, `seconds` are kept back for it."""

    share: float
    action: Callable[[], None]
    seconds: float = 0.0
    restarts: bool = False
    """Whether the learning rate has decayed to nothing by then, and starts anew."""


class Clock:
    """The share of a duration that is spent. It stands still at each milestone."""

    def __init__(self, duration: Duration, milestones: Sequence[Milestone], before: float) -> None:
        """`before` is the share that an interrupted run had spent."""
        self.duration, self.pending = duration, sorted(milestones, key=lambda milestone: milestone.share)
        self._restart(before, rest=1)

    def spent(self, iterations: int) -> float:
        if self.duration.iterations is not None:
            return iterations / self.duration.iterations
        return self._before + (time.monotonic() - self._started) * self._pace

    def pass_milestones(self, spent: float) -> None:
        while self.pending and self.pending[0].share <= spent:
            # Predictions have windows of many shapes, and tuning cuDNN to each would take far longer than they do.
            with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
                self.pending.pop(0).action()
            self._restart(spent, rest=1 - spent)

    def _restart(self, before: float, rest: float) -> None:
        self._before, self._started = before, time.monotonic()
        left = self.duration.deadline - self._started - sum(milestone.seconds for milestone in self.pending)
        self._pace = rest / max(left, 1e-9)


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
    milestones: Sequence[Milestone] = (),
    log_loss: Callable[[float], None] = lambda loss: None,
) -> int:
    """Train for the duration, reporting the share that is spent. Returns the number of iterations.

    An iteration is one update, from `training.accumulate` batches of each rank. All ranks start from the first one's
    weights, go by its clock, and end with its BatchNorm statistics. With a `checkpoint`, `batches` must start at its
    iteration. `log_loss` gets the mean loss of every few iterations.
    """
    training, hardware, ranks = method.config.training, method.task.hardware, Ranks.current()
    ranks.follow_first(method.network.state_dict().values())
    optimiser = make_optimiser(method.start_training(), training, hardware)
    peaks = [float(group["lr"]) for group in optimiser.param_groups]
    first, before = (checkpoint.iteration, checkpoint.spent) if checkpoint else (0, 0.0)
    if checkpoint:
        checkpoint.restore(method, optimiser)
    stream, clock = iter(batches), Clock(duration, milestones, before)
    restarts = [milestone.share for milestone in milestones if milestone.restarts]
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
            clock.pass_milestones(spent := ranks.broadcast(clock.spent(iteration)))
            if spent >= 1:
                break
            if checkpoint and ranks.first and checkpoint.due and total.isfinite():
                checkpoint.save(method, optimiser, iteration, spent)
            rate = schedule(share_of_cycle(spent, restarts), training.warmup, training.warmup_start)
            for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                group["lr"].fill_(peak * rate)
            launch(next(stream))
            if (iteration + 1 - first) % CHECK_EVERY == 0:
                _require_finite(ranks.sum(total))
                log_loss(float(total) / CHECK_EVERY / ranks.size)
                total.zero_()
            report(spent)
    _require_finite(ranks.sum(total), *method.network.parameters())
    ranks.follow_first(method.network.buffers())
    method.network.eval()
    return iteration


def schedule(spent: float, warmup: float, start: float) -> float:
    """A linear rise from the share `start`, under polynomial decay."""
    rise = min(1, start + (1 - start) * spent / warmup) if warmup else 1
    return float(rise * (1 - spent) ** POLY_POWER)


def share_of_cycle(spent: float, restarts: Sequence[float]) -> float:
    """How far `spent` lies between the restart before it and the next."""
    start = max((share for share in restarts if share <= spent), default=0)
    end = min((share for share in restarts if share > spent), default=1)
    return (spent - start) / (end - start)


def _require_finite(*tensors: torch.Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise TrainingError(
            "the loss is no longer finite, so nothing was stored. In the config, lower training.lr and"
            ' training.later_lr, or set training.precision = "fp32".'
        )
