"""Resizing and smoothing of (B, C, H, W) maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional


def resize(maps: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    return Bilinear.apply(maps, size) if maps.is_cuda and maps.requires_grad else _interpolate(maps, size)


def box_mean(maps: torch.Tensor, side: int) -> torch.Tensor:
    """Over the part of each square that lies within the map. A convolution is many times as fast as average pooling."""
    if side == 1:
        return maps
    both = functional.pad(maps, (0, 0, 0, 0, 0, 1), value=1)
    sums = functional.conv2d(both, both.new_ones(both.shape[1], 1, side, side), padding="same", groups=both.shape[1])
    return sums[:, :-1] / sums[:, -1:]


class Bilinear(torch.autograd.Function):
    """Its gradient is two matrix products. CUDA's own adds atomically, which is slow and never repeats exactly."""

    @staticmethod
    def forward(context: Any, maps: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
        context.size = maps.shape[2:]
        return _interpolate(maps, size)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (height, width), (count, channels, rows, columns) = context.size, gradient.shape
        gradient = _shares(height, rows, gradient) @ gradient.movedim(1, -1).reshape(count, rows, -1)
        gradient = _shares(width, columns, gradient) @ gradient.reshape(-1, columns, channels)
        return gradient.reshape(count, height, width, channels).movedim(-1, 1), None


def _shares(old: int, new: int, like: torch.Tensor) -> torch.Tensor:
    """(old, new): what each old row gives to each new one."""
    return _interpolate(torch.eye(old, dtype=like.dtype, device=like.device)[None, None], (old, new))[0, 0]


def _interpolate(maps: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    # CUDA's autocast would widen the result to fp32.
    with torch.autocast(maps.device.type, enabled=False):
        return functional.interpolate(maps, tuple(size), mode="bilinear")
