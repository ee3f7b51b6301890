"""The optimisers that `training.optimiser` names."""

from typing import Any

import torch

from medcss.config import Training

MOMENTUM = 0.9
BETAS = (MOMENTUM, 0.99)
KERNEL_RATE = 8.0
"""Muon's step is this many times the rate, as a spectral norm, so that one rate suits it and AdamW."""
FEWEST_FILTERS = 16
"""A layer with fewer has too few directions to even out."""
QUINTIC = (3.4445, -4.775, 2.0315)
ROUNDS = 4


def make_optimiser(groups: list[dict[str, Any]], training: Training, dtype: torch.dtype) -> torch.optim.Optimizer:
    if training.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True, weight_decay=training.weight_decay)
    if training.optimiser == "muon":
        return Muon(groups, training.weight_decay, dtype)
    return torch.optim.AdamW(groups, betas=BETAS, weight_decay=training.weight_decay, fused=True)


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Bring the singular values near 1, by Newton-Schulz rounds of s ← a·s + b·s³ + c·s⁵."""
    (a, b, c), x = QUINTIC, matrix / (matrix.norm() + 1e-7)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for convolution kernels, and AdamW for the rest.

    A kernel moves equally far along every direction of its momentum, so rare features are learned as soon as common
    ones. The versions in torch and timm always compute in bf16, which a CPU without it emulates very slowly.
    """

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, betas=BETAS, weight_decay=weight_decay, fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.ndim == 4 and len(parameter) >= FEWEST_FILTERS:
                    self._move(parameter, parameter.grad, KERNEL_RATE * group["lr"], group["weight_decay"])
                    parameter.grad = None  # so that AdamW passes over it
        super().step()

    def _move(self, kernel: torch.Tensor, gradient: torch.Tensor, rate: float, weight_decay: float) -> None:
        if not (state := self.state[kernel]):
            state["momentum_buffer"] = torch.zeros_like(kernel)
        ahead = gradient.lerp_(state["momentum_buffer"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM).movedim(1, -1)
        update = orthogonalise(ahead.flatten(1).to(self.dtype)).view(ahead.shape).movedim(-1, 1)
        kernel.mul_(1 - rate * weight_decay).sub_(update, alpha=rate)
