"""DeepLabv3+: ASPP on the encoder's deepest features, and a decoder that takes skips on its way up."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from medcss.config import Architecture
from medcss.models.resizing import resize

SKIP_WIDTH = 48
WAVES, WAVE_NUMBER = 32, 4.0
"""Random Fourier features of position, and the deviation of their radians for each unit of it."""


def conv_block(inputs: int, outputs: int, kernel: int = 3, *, stride: int = 1, rate: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=rate * (kernel // 2), dilation=rate, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling."""

    def __init__(self, inputs: int, width: int, rates: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [conv_block(inputs, width, 1), *(conv_block(inputs, width, rate=r) for r in rates)]
        )
        # No BatchNorm here: it would see one value a patch.
        self.pooled = nn.Sequential(nn.Conv2d(inputs, width, 1), nn.ReLU(inplace=True))
        self.project = nn.Sequential(conv_block(width * (len(rates) + 2), width, 1), nn.Dropout(dropout))

    def forward(self, features: torch.Tensor, share: Sequence[float]) -> torch.Tensor:
        """`share` is how much of each axis a training patch would cover. Pooling never takes in more than that."""
        rows, columns = features.shape[2:]
        height, width = (max(1, round(min(s, 1) * n)) for s, n in zip(share, (rows, columns), strict=True))
        pooled = self.pooled(functional.avg_pool2d(features, (height, width), stride=1))
        if (height, width) == (rows, columns):
            pooled = pooled.expand(-1, -1, rows, columns)
        else:
            pooled = functional.pad(pooled, (width // 2, (width - 1) // 2, height // 2, (height - 1) // 2), "replicate")
        merged = torch.cat([*(branch(features) for branch in self.branches), pooled], dim=1)
        return self.project(merged.contiguous(memory_format=torch.channels_last))


class Concatenate(nn.Module):
    """DeepLabv3+'s way up: thin the skip, set it beside the enlarged deep features, and convolve."""

    def __init__(self, deep: int, skip: int, stem: int, width: int) -> None:
        super().__init__()
        self.skip = conv_block(skip, SKIP_WIDTH, 1)
        self.block = conv_block(deep + SKIP_WIDTH + stem, width)

    def forward(self, deep: torch.Tensor, skip: torch.Tensor, *stem: torch.Tensor) -> torch.Tensor:
        size = (*stem, skip)[0].shape[2:]
        return self.block(torch.cat([resize(deep, size), resize(self.skip(skip), size), *stem], dim=1))


class Sum(nn.Module):
    """The cheaper way up: bring everything to one width first, and add it."""

    def __init__(self, deep: int, skip: int, stem: int, width: int) -> None:
        super().__init__()
        self.deep = nn.Conv2d(deep, width, 1, bias=False) if deep != width else nn.Identity()
        self.skip = conv_block(skip, width, 1)
        self.stem = nn.Conv2d(stem, width, 1, bias=False) if stem not in (0, width) else nn.Identity()
        self.block = conv_block(width, width)

    def forward(self, deep: torch.Tensor, skip: torch.Tensor, *stem: torch.Tensor) -> torch.Tensor:
        size = (*stem, skip)[0].shape[2:]
        merged = resize(self.deep(deep), size) + resize(self.skip(skip), size)
        return self.block(sum(map(self.stem, stem), merged))


class PositionEmbedding(nn.Module):
    """A learned function of the place in the body, which serves as a coarse atlas (Tancik et al., 2020)."""

    waves: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("waves", WAVE_NUMBER * torch.randn(3, WAVES))
        self.layers = nn.Sequential(conv_block(2 * WAVES, width, 1), nn.Conv2d(width, width, 1))

    def forward(self, positions: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
        with torch.autocast(positions.device.type, enabled=False):
            angles = (resize(positions, size).movedim(1, -1) @ self.waves).movedim(-1, 1)
        return self.layers(torch.cat([angles.sin(), angles.cos()], dim=1))


class Decoder(nn.Module):
    """With no `decoder_widths` it is DeepLabv3; with one, DeepLabv3+; with more, it climbs skip by skip.

    The stem is a small trainable pyramid beside the encoder. It sees all input channels, where the encoder sees three,
    and so brings in the farther slices and the position.
    """

    def __init__(
        self, model: Architecture, stages: Sequence[int], inputs: int, zoom: int, patch: Sequence[int], *, located: bool
    ) -> None:
        super().__init__()
        self.patch = patch
        stems = list(model.stem_widths)
        self.stem = nn.ModuleList(
            conv_block(before, width, stride=2 if level else 2 // zoom)
            for level, (before, width) in enumerate(itertools.pairwise([inputs, *stems]))
        )
        stems += [0] * len(stages)
        self.squeeze = conv_block(stages[-1], model.aspp_width, 1) if model.squeeze else nn.Identity()
        self.aspp = ASPP(
            model.aspp_width if model.squeeze else stages[-1], model.aspp_width, model.aspp_rates, model.dropout
        )
        self.levels = range(model.finest_skip, model.finest_skip + len(model.decoder_widths))[::-1]
        widths = [model.aspp_width, *model.decoder_widths]
        way_up = Sum if model.skips == "sum" else Concatenate
        self.ups = nn.ModuleList(
            way_up(deep, stages[level], stems[level], width)
            for level, (deep, width) in zip(self.levels, itertools.pairwise(widths), strict=True)
        )
        self.width = model.feature_width
        self.finish = conv_block(widths[-1], self.width)
        self.position = PositionEmbedding(widths[1]) if located and self.ups else None

    def forward(self, images: torch.Tensor, stages: Sequence[torch.Tensor]) -> torch.Tensor:
        share = [patch / size for patch, size in zip(self.patch, images.shape[2:], strict=True)]
        stems = list(itertools.accumulate(self.stem, lambda below, block: block(below), initial=images))[1:]
        features = self.aspp(self.squeeze(stages[-1]), share)
        for level, up in zip(self.levels, self.ups, strict=True):
            features = up(features, stages[level], *stems[level : level + 1])
            if self.position and level == self.levels[0]:
                features = features + self.position(images[:, -3:], features.shape[2:])
        return self.finish(features)
