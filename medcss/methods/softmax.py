"""What the methods with one softmax over a background and all classes have in common."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch.nn import functional

from medcss.methods.base import Method
from medcss.methods.batch import Batch
from medcss.methods.losses import cells
from medcss.models.network import Network

NEVER = -1e4
NESTED = 0.8
"""A class lies inside a larger one if more than this share of it does."""


def pool_unknown(logits: torch.Tensor, annotated: torch.Tensor) -> torch.Tensor:
    """Count each new class that a case does not annotate as background there, so that it is neither right nor wrong."""
    background, old, new = logits.tensor_split([1, logits.shape[1] - annotated.shape[1]], dim=1)
    unknown = annotated < 0.25
    background = torch.cat([background, new.masked_fill(~unknown, NEVER)], dim=1).logsumexp(1, keepdim=True)
    return torch.cat([background, old, new.masked_fill(unknown, NEVER)], dim=1)


def new_class_ce(log_p: torch.Tensor, batch: Batch) -> torch.Tensor:
    """(B, 1, H, W): −log p_y on the pixels of new classes, and 0 elsewhere."""
    return -(batch.targets * log_p[:, -batch.targets.shape[1] :]).sum(1, keepdim=True) * batch.valid


def unbiased_background_ce(log_p: torch.Tensor, batch: Batch) -> torch.Tensor:
    """(B, 1, H, W): MiB's −log Σ p_old on the step's background. With no old class, it is the ordinary term."""
    return -log_p[:, : -batch.targets.shape[1]].logsumexp(1, keepdim=True) * batch.unlabelled


def against_rival(logits: torch.Tensor) -> torch.Tensor:
    """Each class but the background against its strongest rival. It passes a half just where it is the argmax."""
    first, second = logits.topk(2, dim=1).values.split(1, dim=1)
    return (logits - torch.where(logits == first, second, first)).sigmoid()[:, 1:]


def with_inner(probabilities: torch.Tensor, holds: torch.Tensor) -> torch.Tensor:
    """Give each class back what lies inside it."""
    return (probabilities + _inside(probabilities, holds)).clamp_max(1)


def _inside(maps: torch.Tensor, holds: torch.Tensor) -> torch.Tensor:
    with torch.autocast(maps.device.type, enabled=False):
        return torch.einsum("oi,bihw->bohw", holds, maps)


class SoftmaxMethod(Method):
    """Channel 0 is the background.

    A softmax gives each pixel one class. So where one structure lies inside another, the outer one is taught without
    it, and gets it back at prediction. The heads keep the matrix of who holds whom.
    """

    @classmethod
    @torch.no_grad()
    def grow(cls, network: Network, classes: int) -> None:
        """MiB's start: new classes take equal shares of the background's probability, and old ones keep theirs."""
        if network.heads:
            first, head = network.heads.at(0), network.add_head(classes)
            first.bias[0] -= math.log(classes + 1)
            head.weight.copy_(first.weight[:1])
            head.bias.fill_(first.bias[0])
            holds = functional.pad(network.heads.holds, (0, classes, 0, classes))
        else:
            head = network.add_head(1 + classes)
            head.bias[0] = 0
            holds = head.bias.new_zeros(classes, classes)
        network.heads.register_buffer("holds", holds)

    @classmethod
    def probabilities(cls, network: Network, logits: torch.Tensor) -> torch.Tensor:
        own, holds = against_rival(logits), network.heads.holds
        return with_inner(own, holds) if holds.any() else own

    @cached_property
    def nests(self) -> bool:
        """Whether a new class holds another. Asking makes a GPU wait, so it is done once."""
        return bool(self.network.heads.holds[len(self.task.old) :].any())

    @torch.no_grad()
    def learn_nesting(self) -> None:
        """Find the classes that lie inside others, taking the teacher's word for the old ones."""
        holds, old = self.network.heads.holds, len(self.task.old)
        shared, size = torch.zeros_like(holds), torch.zeros_like(holds)
        for batch in self.task.epoch():
            masks = self._masks(batch, self.teach(batch).logits if self.teacher else None) > 0.5
            known = functional.pad(batch.annotated.amax((2, 3)), (old, 0), value=1)
            with torch.autocast(holds.device.type, enabled=False):
                shared += cells(masks).float().T @ cells(masks).float()
                size += known.T @ masks.sum((2, 3)).float()
        nested = (shared > NESTED * size) & (size < size.T)
        nested[:old, :old] = False
        holds += nested

    def exclusive(self, batch: Batch, taught: torch.Tensor | None) -> Batch:
        """The batch with each new class's target less what lies inside it, and with shares that sum to at most 1."""
        holds = self.network.heads.holds[len(self.task.old) :]
        targets = batch.targets
        if self.nests:
            targets = (targets - _inside(self._masks(batch, taught), holds)).clamp_min(0)
        return replace(batch, targets=targets / targets.sum(1, keepdim=True).clamp_min(1))

    def _masks(self, batch: Batch, taught: torch.Tensor | None) -> torch.Tensor:
        if self.teacher is None or taught is None:
            return batch.targets
        return torch.cat([with_inner(against_rival(taught), self.teacher.heads.holds), batch.targets], dim=1)
