"""Predicting slices from the solution of summed moments."""

import numpy as np
import torch
from torch.nn import functional

from medcss.inference.slices import SlicePredictor, Stages
from medcss.memory.moments import TARGETS, Moments
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.models.random_features import LEVELS, SIZE, on_cells
from medcss.models.resizing import resize
from medcss.preprocessing.plan import Preprocessing

THRESHOLD = 0.58
"""A structure's border, as a share of its own mean score."""

SURELY_NEAR = 0.85
"""Below this score for its surroundings, a structure's score is turned down. One linear model cannot ask for the right
look and the right place at once, but the product of two can."""

SHARPNESS = 10.0
"""How quickly a probability rises, as a score passes the threshold."""

ROWS_AT_ONCE = 1024


def closed_form_predictor(moments: Moments, view: Preprocessing, frozen: FrozenEncoder, stride: int) -> SlicePredictor:
    features = frozen.random_features(view)
    solution = np.pad(moments.solve(), ((0, SIZE - len(moments.targets)), (0, 0)))  # A leading block of G will do.
    weights = torch.from_numpy(solution / LEVELS).to(frozen.hardware.device, torch.float32)

    def read(images: torch.Tensor, stages: Stages) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            maps = features.maps(on_cells(images, view), stages)
            scores = images.new_zeros(*maps.shape, len(moments.structures))

            def fill(wanted: torch.Tensor) -> None:
                for points in wanted.nonzero().split(ROWS_AT_ONCE) if wanted.any() else ():
                    inside, near = (features.at(maps, points).float() @ weights).unflatten(1, (-1, TARGETS)).unbind(2)
                    scores[*points.T] = inside * (near / SURELY_NEAR).clamp(0, 1)

            # Every other row and column first, and then the cells between those that show something.
            lattice = torch.zeros_like(scores[..., 0], dtype=torch.bool)
            lattice[:, :: min(stride, 2), :: min(stride, 2)] = True
            fill(lattice)
            fill((functional.max_pool2d(scores.amax(-1), 3, 1, 1) > THRESHOLD / 2) & ~lattice)
            return (SHARPNESS * (resize(scores.movedim(-1, 1), images.shape[2:]) - THRESHOLD)).sigmoid()

    return SlicePredictor(moments.structures, read, stride, context_cells=frozen.encoder.reach_cells)
