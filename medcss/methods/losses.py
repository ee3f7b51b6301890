"""Losses that several methods share."""

import torch
from torch.nn import functional

NEIGHBOURS = ((0, 1), (1, 0), (2, 2), (2, -2), (0, 3), (3, 0))
"""A few offsets stand for all within three pixels."""
EDGE_CONTRAST = 0.3
"""In normalised intensities. On CT, it is about 30 HU."""


def bce(logits: torch.Tensor, targets: torch.Tensor, known: torch.Tensor, positive_weight: float = 1) -> torch.Tensor:
    """Each class's binary cross-entropy, averaged over all pixels. Unknown pixels add nothing."""
    weight = logits.new_full((), positive_weight) if positive_weight != 1 else None
    losses = functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weight, reduction="none")
    return (losses * known).mean((0, 2, 3))


def soft_dice(probabilities: torch.Tensor, targets: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Each class's 1 − Dice, pooled over the batch, so that a patch without the class does no harm."""
    overlap = (probabilities * targets * known).sum((0, 2, 3))
    total = ((probabilities + targets) * known).sum((0, 2, 3))
    return 1 - (2 * overlap + 1) / (total + 1)


def gated_crf(probabilities: torch.Tensor, intensities: torch.Tensor, unknown: torch.Tensor) -> torch.Tensor:
    """Each class's cost for borders that follow no edge: Potts' term, as Obukhov et al. (2019) use it for scribbles.

    `intensities` are (B, channel, H, W). It is summed over the `unknown` pixels, and averaged over NEIGHBOURS.
    """
    reach = max(max(offset) for offset in NEIGHBOURS)

    def inner(maps: torch.Tensor, down: int = 0, right: int = 0) -> torch.Tensor:
        rows, columns = maps.shape[2:]
        return maps[:, :, reach + down : rows - reach + down, reach + right : columns - reach + right]

    costs, here = [], inner(probabilities)
    for offset in NEIGHBOURS:
        contrast = (inner(intensities) - inner(intensities, *offset)).square().mean(1, keepdim=True)
        alike, there = (-contrast / (2 * EDGE_CONTRAST**2)).exp(), inner(probabilities, *offset)
        costs.append((alike * inner(unknown) * (here + there - 2 * here * there)).sum((0, 2, 3)))
    return torch.stack(costs).mean(0)


def on_grid(maps: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """The value at the middle of each feature cell."""
    return functional.interpolate(maps, features.shape[2:], mode="nearest-exact")


def cells(maps: torch.Tensor) -> torch.Tensor:
    """(B, C, H, W) as (B·H·W, C)."""
    return maps.movedim(1, -1).flatten(0, 2)


def marginal_cross_entropy(log_p: torch.Tensor, targets: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Cross-entropy in which the classes that are unknown at a pixel count as background (Shi et al., 2021).

    `log_p` is (B, 1 + class, H, W), background first. A pixel at which no class is known adds nothing.
    """
    labelled = targets * known
    rest = log_p[:, 0].exp() + (log_p[:, 1:].exp() * (1 - known)).sum(1)
    return -((labelled * log_p[:, 1:]).sum(1) + (1 - labelled.sum(1)).clamp_min(0) * rest.clamp_min(1e-12).log()).mean()
