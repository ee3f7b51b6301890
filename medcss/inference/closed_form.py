"""Predicting slices from the solution of summed moments."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch.nn import functional

from medcss.inference.borders import THRESHOLD, provisional, with_border
from medcss.inference.slices import SlicePredictor, Stages
from medcss.memory.moments import TARGETS, Moments
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.models.random_features import on_cells, solution
from medcss.models.resizing import resize
from medcss.preprocessing.plan import Preprocessing

SURELY_NEAR = 0.85
"""Below this score for its surroundings, a structure's score is turned down. One linear model cannot ask for the right
look and the right place at once, but the product of two can."""
PERHAPS_NEAR = 0.45
ROWS_AT_ONCE = 1024


def closed_form_predictor(
    groups: Sequence[Moments], view: Preprocessing, frozen: FrozenEncoder, stride: int, lesions: Collection[str]
) -> SlicePredictor:
    """Each group of structures is solved on its own, and all share φ."""
    features, names = frozen.random_features(view), [name for moments in groups for name in moments.structures]
    weights = torch.hstack([solution(moments, frozen.hardware.device) for moments in groups])

    def predict(images: torch.Tensor, stages: Stages) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            maps = features.maps(on_cells(images, view), stages)
            scores, nearness = images.new_zeros(*maps.shape, len(names)), images.new_zeros(maps.shape)
            done = torch.zeros_like(nearness, dtype=torch.bool)

            def fill(spacing: int, wanted: torch.Tensor) -> None:
                lattice = torch.zeros_like(done)
                lattice[:, ::spacing, ::spacing] = True
                cells = (lattice & wanted & ~done).nonzero()
                for points in cells.split(ROWS_AT_ONCE) if len(cells) else ():
                    inside, near = (features.at(maps, points).float() @ weights).unflatten(1, (-1, TARGETS)).unbind(2)
                    scores[*points.T], nearness[*points.T] = inside * (near / SURELY_NEAR).clamp(0, 1), near.amax(1)
                done[*cells.T] = True

            # φ is costly. A structure's surroundings are at least five cells wide, so every fourth cell meets them.
            fill(4, ~done)
            fill(2, functional.max_pool2d(nearness, 5, 1, 2) > PERHAPS_NEAR)
            fill(1, functional.max_pool2d(scores.amax(-1), 3, 1, 1) > THRESHOLD / 2)
            return provisional(resize(scores.movedim(-1, 1), images.shape[2:]))

    finish = {name: partial(with_border, view=view, lesion=name in lesions) for name in names}
    return SlicePredictor(names, predict, stride, context_cells=frozen.encoder.reach_cells, finish=finish)
