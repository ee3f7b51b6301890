"""What the training loop asks of a method."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from medcss.config import Config
from medcss.memory.statistics import Statistics
from medcss.methods.batch import Batch
from medcss.models.device import Hardware
from medcss.models.network import Network, Output

AGAIN_RATE = 0.4
"""A decoder that trains on does so at this share of the learning rate."""


@dataclass(frozen=True, eq=False)
class Task:
    """One step's task."""

    config: Config
    hardware: Hardware
    new: Sequence[str]
    epoch: Callable[[], Iterator[Batch]]
    """One pass over the step's augmented data."""
    old: Sequence[str] = ()
    memory: Statistics = field(default_factory=Statistics)
    """What the previous step remembered."""
    overlapped: bool = False
    """Whether earlier steps may have seen some of the same images."""
    again: bool = False
    """Whether the network has its head for the `new` classes already, and trains on from there."""
    edge_inputs: tuple[int, ...] = ()
    """If some labels are only scribbles: the input channels whose edges show where borders run between them."""


class Method:
    """A method grows the network that it is given by one head, and says how to train it."""

    checkpointed: ClassVar[tuple[str, ...]] = ()
    """Its tensor attributes that training changes, which a checkpoint must hold beside the network."""
    recordable: ClassVar[bool] = False
    """Whether a GPU may record one `loss` and replay it for every batch. Then no shape or branch in it may depend on a
    tensor's values, and what it keeps for the next batch must change in place."""

    def __init__(self, network: Network, task: Task) -> None:
        self.network, self.task, self.config = network, task, task.config
        self.teacher = copy.deepcopy(network).eval().requires_grad_(False) if task.old else None
        if not task.again:
            self.grow(network, len(task.new))

    @classmethod
    def grow(cls, network: Network, classes: int) -> None:
        """Add a step's head. Loading a stored network replays these calls."""
        network.add_head(classes)

    @classmethod
    def probabilities(cls, network: Network, logits: torch.Tensor) -> torch.Tensor:
        """(B, class, H, W), with no background channel. A pixel belongs to every class above a half."""
        return logits.sigmoid()

    @classmethod
    def predict(cls, network: Network, images: torch.Tensor, stages: list[torch.Tensor] | None = None) -> torch.Tensor:
        """The `probabilities` of a batch of images."""
        return cls.probabilities(network, network(images, stages).logits)

    @property
    def freezes_norms(self) -> bool:
        """What the old heads read must not shift merely because the new cohort has other statistics."""
        return self.teacher is not None or self.task.again

    @torch.no_grad()
    def teach(self, batch: Batch, stages: list[torch.Tensor] | None = None) -> Output:
        """What the previous step's network makes of the batch."""
        assert self.teacher
        return self.teacher(batch.images, stages)

    def prepare(self) -> None:
        """Look at the data before training."""

    def loss(self, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def remember(self) -> Statistics:
        """What the next step needs, once training is over."""
        return Statistics()

    def start_training(self) -> list[dict[str, Any]]:
        """Put the network in training mode, and return the optimiser's parameter groups."""
        network, training = self.network.train(), self.config.training
        if not self.config.kind.trains_encoder:
            network.encoder.eval()
        if self.freezes_norms:
            for module in network.modules():
                if isinstance(module, nn.BatchNorm2d | nn.Dropout):
                    module.eval().requires_grad_(False)
        lr = training.later_lr if self.teacher else training.lr * (AGAIN_RATE if self.task.again else 1)
        parts = [
            (network.encoder, training.encoder_lr_factor),
            (network.decoder, 1),
            (network.heads[:-1], 1),
            (network.heads[-1], training.new_head_lr_factor if self.teacher else 1),
        ]
        return [{"params": [p for p in part.parameters() if p.requires_grad], "lr": lr * k} for part, k in parts]
