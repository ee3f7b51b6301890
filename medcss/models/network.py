"""Encoder, decoder, and one head for each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import nn

from medcss.config import Architecture
from medcss.models.deeplab import Decoder
from medcss.models.encoder import Encoder
from medcss.models.resizing import resize

PRIOR_LOGIT = -3.0
"""A new head starts out believing that its classes are rare."""


@dataclass(frozen=True)
class Inputs:
    """What a network is fed."""

    channels: int
    colours: tuple[int, ...]
    """The three channels that the encoder sees."""
    zoom: int
    patch: tuple[int, int]
    located: bool = False
    """Whether the last three channels say where in the body each pixel lies."""


def encoder_input(images: torch.Tensor, colours: Sequence[int], zoom: int) -> torch.Tensor:
    # Indexing by a list would copy it to the GPU, and wait for that.
    chosen = torch.stack([images[:, colour] for colour in colours], dim=-1).movedim(-1, 1)
    return resize(chosen, [zoom * n for n in images.shape[2:]])


@dataclass(frozen=True, eq=False)
class Output:
    stages: list[torch.Tensor]
    features: torch.Tensor
    """What the heads read."""
    coarse: torch.Tensor
    """What they say, as (B, class, h, w) in fp32, oldest class first."""
    size: torch.Size

    @cached_property
    def logits(self) -> torch.Tensor:
        """`coarse` at the input's resolution."""
        return resize(self.coarse, self.size)


class Head(nn.Conv2d):
    """One step's classifier."""

    bias: nn.Parameter

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes, 1)
        nn.init.constant_(self.bias, PRIOR_LOGIT)


class Heads(nn.ModuleList):
    holds: torch.Tensor
    """(outer class, inner class): 1 where one lies inside the other. Only softmax methods have it."""

    def at(self, step: int) -> Head:
        return cast(Head, self[step])


class Network(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        model: Architecture,
        inputs: Inputs,
        heads: Sequence[int] = (),
        *,
        exclusive: bool = False,
    ) -> None:
        """With `exclusive`, its classes never overlap."""
        super().__init__()
        self.inputs, self.exclusive = inputs, exclusive
        self.encoder = encoder
        self.decoder = Decoder(
            model, encoder.widths, inputs.channels, inputs.zoom, inputs.patch, located=inputs.located
        )
        self.heads = Heads()
        for classes in heads:
            self.add_head(classes)

    def add_head(self, classes: int) -> Head:
        head = Head(self.decoder.width, classes).to(next(self.decoder.parameters()).device)
        self.heads.append(head)
        return head

    def encode(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.encoder(encoder_input(images, self.inputs.colours, self.inputs.zoom))

    def forward(self, images: torch.Tensor, stages: list[torch.Tensor] | None = None) -> Output:
        """`stages` may come from a pass of the same frozen encoder that other networks share."""
        stages = stages or self.encode(images)
        features = self.decoder(images.contiguous(memory_format=torch.channels_last), stages)
        logits = torch.cat([head(features) for head in self.heads], dim=1)
        return Output(stages, features, logits.float(), images.shape[2:])


Weights = dict[str, np.ndarray]


def weights_of(network: Network, *, with_encoder: bool) -> Weights:
    state = network.state_dict().items()
    return {k: v.detach().cpu().numpy().copy() for k, v in state if with_encoder or not k.startswith("encoder.")}
