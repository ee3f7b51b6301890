"""The optimisers that `training.optimiser` names."""

from typing import Any

import torch

from medcss.config import Training
from medcss.models.device import Hardware

MOMENTUM = 0.9
BETAS = (MOMENTUM, 0.99)
KERNEL_RATE = 8.0
"""Muon's step is this many times the rate, as a spectral norm, so that one rate suits it and AdamW."""
FEWEST_FILTERS = 16
"""A layer with fewer has too few directions to even out."""
QUINTIC = (3.4445, -4.775, 2.0315)
ROUNDS = 4


def make_optimiser(groups: list[dict[str, Any]], training: Training, hardware: Hardware) -> torch.optim.Optimizer:
    """Each group's rate becomes a tensor on the device, so that a recorded update follows the schedule."""
    groups = [group | {"lr": torch.tensor(group["lr"], device=hardware.device)} for group in groups]
    shared: dict[str, Any] = {"weight_decay": training.weight_decay, "fused": True}
    if training.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True, **shared)
    shared |= {"betas": BETAS, "capturable": hardware.device.type == "cuda"}
    if training.optimiser == "muon":
        return Muon(groups, hardware.dtype, **shared)
    return torch.optim.AdamW(groups, **shared)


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

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **adamw: Any) -> None:
        super().__init__(groups, **adamw)
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate = KERNEL_RATE * group["lr"]
            kept = 1 - rate * group["weight_decay"]
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.ndim == 4 and len(parameter) >= FEWEST_FILTERS:
                    parameter.mul_(kept).addcmul_(self._direction(parameter, parameter.grad), rate, value=-1)
                    parameter.grad = None  # so that AdamW passes over it
        super().step()

    def _direction(self, kernel: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        if not (state := self.state[kernel]):
            state["momentum_buffer"] = torch.zeros_like(kernel)
        ahead = gradient.lerp_(state["momentum_buffer"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM).movedim(1, -1)
        return orthogonalise(ahead.flatten(1).to(self.dtype)).view(ahead.shape).movedim(-1, 1)
