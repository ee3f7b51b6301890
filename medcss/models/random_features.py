"""φ, the fixed features on which the closed form is solved.

Sums of φφᵀ from any site and any year must add, so every constant here belongs to the bundle format.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from medcss.models.deeplab import resize
from medcss.models.device import Hardware

SIZE = 2176
"""D. The upper triangle of G then takes 9.5 MB."""
LEVELS = 32
"""φ is rounded to whole multiples of 1/LEVELS, up to 127 of them, which makes G an exact product of bytes."""
SCALES = (1, 3, 7)
"""Intensities are averaged over squares of this many cells, and read from a 3 x 3 block of such squares."""
GROUP_SHARE = 0.25
"""Each unit reads about this share of the groups of inputs. Units that read everything all say much the same."""
STAGE_GAIN = 2.0
INTENSITY_GAIN = 0.75
POSITION_GAIN = 4.5


class RandomFeatures:
    """φ = [1, ReLU(Pf + b)], where f joins the encoder's stages, intensity patches at three scales, and position."""

    def __init__(self, stages: Sequence[int], intensities: int, positions: int, hardware: Hardware) -> None:
        self.intensities, self.hardware = intensities, hardware
        groups = [(width, STAGE_GAIN) for width in stages]
        groups += [(9 * intensities, INTENSITY_GAIN / math.sqrt(9 * intensities))] * len(SCALES)
        groups += [(positions, POSITION_GAIN)]
        random = np.random.RandomState(0)  # Unlike Generator, its stream is frozen across NumPy's releases.
        reads = random.random_sample((len(groups), SIZE)) < GROUP_SHARE
        reads[random.randint(len(groups), size=SIZE), np.arange(SIZE)] = True
        shares = reads / np.sqrt(reads.sum(0))
        blocks = [random.randn(width, SIZE) * gain * share for (width, gain), share in zip(groups, shares, strict=True)]
        projection, bias = np.concatenate(blocks), 0.5 * random.randn(SIZE)
        projection[:, 0], bias[0] = 0, 1
        self.projection, self.bias = (
            torch.from_numpy(LEVELS * array).to(hardware.device, hardware.dtype) for array in (projection, bias)
        )

    def maps(self, images: torch.Tensor, stages: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What f is read from: (slice, row, column, channel) maps on the grid of `images`."""
        intensities, positions = images.tensor_split([self.intensities], dim=1)
        units = [resize(functional.normalize(stage, dim=1), images.shape[2:]) for stage in stages]
        means = [functional.avg_pool2d(intensities, n, 1, n // 2, count_include_pad=False) for n in SCALES]
        return [part.to(self.hardware.dtype).movedim(1, -1).contiguous() for part in (*units, *means, positions)]

    def at(self, maps: Sequence[torch.Tensor], points: torch.Tensor) -> torch.Tensor:
        """LEVELS·φ, as (point, SIZE) whole numbers, at (point, 3) indices into the maps."""
        *units, positions = (*maps[: -1 - len(SCALES)], maps[-1])
        _, rows, columns, _ = positions.shape
        index, row, column = points.T[:, :, None, None]

        def read(part: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            near_rows, near_columns = (
                (row + offsets[:, None]).clamp(0, rows - 1),
                (column + offsets).clamp(0, columns - 1),
            )
            flat = ((index * rows + near_rows) * columns + near_columns).flatten()
            return part.flatten(0, 2).index_select(0, flat).view(len(points), -1)

        here, around = points.new_zeros(1), points.new_tensor([-1, 0, 1])
        patches = [read(part, around * n) for part, n in zip(maps[len(units) : -1], SCALES, strict=True)]
        inputs = torch.cat([*(read(part, here) for part in units), *patches, read(positions, here)], dim=1)
        return torch.addmm(self.bias, inputs, self.projection).clamp_(0, 127).round_()


def gram(levels: torch.Tensor) -> torch.Tensor:
    """levelsᵀ·levels for whole numbers from 0 to 127. Byte arithmetic is nine times as fast, where a CPU has it."""
    if levels.device.type == "cpu" and torch.cpu._is_vnni_supported():
        levels = levels.to(torch.int8)
        return torch._int_mm(levels.T, levels)
    levels = levels.float()
    return levels.T @ levels
