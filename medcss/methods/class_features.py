"""A trained network's features on each new class, from which STAR and PMCD make their prototypes."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.nn import functional

from medcss.methods.base import Method
from medcss.methods.losses import cells, on_grid
from medcss.models.network import Output

CellRule = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From (B, class, H, W) targets and (B, channel, h, w) features to a (B, class, h, w) mask of each class's cells."""


def by_area(targets: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """The cells that a class fills more than half as much as its fullest one. So even a tiny lesion has a cell."""
    share = functional.adaptive_avg_pool2d(targets, (features.shape[2], features.shape[3]))
    return share > share.amax((2, 3), keepdim=True) / 2


def by_centre(targets: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """The cells whose middle pixel is in the class: `[8::16]` at a stride of 16, as in STAR's released code."""
    return on_grid(targets, features) > 0.5


@torch.no_grad()
def class_features(
    method: Method, pick: Callable[[Output], torch.Tensor], rule: CellRule = by_area
) -> Iterator[tuple[float, list[np.ndarray]]]:
    """For each batch of an epoch, its number of background cells and each new class's (cell, channel) features."""
    for batch in method.task.epoch():
        with method.task.hardware.autocast():
            features = pick(method.network(batch.images))
        vectors, inside = cells(features), cells(rule(batch.targets, features))
        background = float(on_grid(batch.unlabelled, features).sum())
        yield background, [vectors[members].float().cpu().numpy() for members in inside.T]
