"""Moving coarse scores' borders onto a photograph's edges, after Araslanov and Roth's pixel-adaptive refinement."""

import itertools

import torch
from torch.nn import functional

REACHES = (1, 2, 4, 8)
SOFTNESS = 0.12
"""A neighbour's weight falls by e for each such share of the mean difference in colour around the pixel."""
SATURATION = 3.0
"""The guide's colours are made this many times as strong, since shadows change the brightness within an object."""


def follow_edges(scores: torch.Tensor, guide: torch.Tensor, rounds: int) -> torch.Tensor:
    """Each round, a pixel takes the mean score of its neighbours, weighted by how alike they are in `guide`."""
    guide = torch.lerp(guide.mean(1, keepdim=True), guide, SATURATION)
    differences = torch.stack([(guide - other).abs().mean(1, keepdim=True) for other in _neighbours(guide)])
    weights = (-differences / (SOFTNESS * differences.mean(0) + 4e-3)).softmax(0)
    for _ in range(rounds):
        scores, others = torch.zeros_like(scores), _neighbours(scores)
        for weight, other in zip(weights, others, strict=True):
            scores.addcmul_(weight, other)
    return scores


def _neighbours(maps: torch.Tensor) -> list[torch.Tensor]:
    """The maps, shifted in eight directions by each reach."""
    margin, (rows, columns) = max(REACHES), maps.shape[2:]
    padded = functional.pad(maps, (margin,) * 4, "replicate")
    shifts = [(r * down, r * right) for r, down, right in itertools.product(REACHES, (-1, 0, 1), (-1, 0, 1))]
    return [padded.narrow(2, margin + y, rows).narrow(3, margin + x, columns) for y, x in shifts if y or x]
