"""φ, the fixed features on which the closed form is solved.

Sums of φφᵀ from any site and any year must add, so every constant of φ belongs to the bundle format.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from medcss.memory.moments import RIDGE, Moments
from medcss.models.device import Hardware
from medcss.models.resizing import box_mean
from medcss.preprocessing.plan import Preprocessing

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

ROWS_IN_CACHE = 1024
"""φ of so many samples stays in the processor's cache."""
GRAM_ROWS = 320
"""G is computed so many rows at a time, from the diagonal on."""


@dataclass(frozen=True, eq=False)
class Maps:
    """What f is read from, as (slice, row, column, channel). The encoder's stages keep their own resolutions."""

    units: list[torch.Tensor]
    means: list[torch.Tensor]
    positions: torch.Tensor

    @property
    def shape(self) -> torch.Size:
        return self.positions.shape[:3]


class RandomLayer:
    """φ = [1, ReLU(Pf + b)] for any f, given the (input, unit) matrix P. The bias is drawn from `random`."""

    def __init__(self, projection: np.ndarray, random: np.random.RandomState, hardware: Hardware) -> None:
        projection, bias = LEVELS * projection, LEVELS * 0.5 * random.randn(projection.shape[1])
        projection[:, 0], bias[0] = 0, LEVELS
        self.projection, self.bias = (
            torch.from_numpy(array).to(hardware.device, hardware.dtype) for array in (projection, bias)
        )

    def levels(self, inputs: torch.Tensor) -> torch.Tensor:
        """LEVELS·φ of (sample, input) features, as (sample, unit) whole numbers."""
        return torch.addmm(self.bias, inputs, self.projection).clamp_(0, 127).round_()


class RandomFeatures(RandomLayer):
    """φ for scans, where f joins the encoder's stages, intensity patches at three scales, and position."""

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
        super().__init__(np.concatenate(blocks), random, hardware)

    def maps(self, images: torch.Tensor, stages: Sequence[torch.Tensor]) -> Maps:
        intensities, positions = images.tensor_split([self.intensities], dim=1)

        def cells(part: torch.Tensor) -> torch.Tensor:
            return part.to(self.hardware.dtype).movedim(1, -1).contiguous()

        units = [cells(functional.normalize(stage, dim=1)) for stage in stages]
        return Maps(units, [cells(box_mean(intensities, n)) for n in SCALES], cells(positions))

    def at(self, maps: Maps, points: torch.Tensor) -> torch.Tensor:
        """LEVELS·φ, as (point, SIZE) whole numbers, at (point, 3) cells."""
        index, row, column = points.T[:, :, None, None]
        around = torch.arange(-1, 2, device=points.device)

        def read(part: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
            _, height, width, _ = part.shape
            flat = (index * height + rows.clamp(0, height - 1)) * width + columns.clamp(0, width - 1)
            return part.flatten(0, 2).index_select(0, flat.flatten()).unflatten(0, (len(points), -1))

        def enlarged(part: torch.Tensor) -> torch.Tensor:
            """What bilinear enlargement of the whole map would give at these few cells."""
            if part.shape[1:3] == maps.shape[1:]:
                return read(part, row, column)
            y, x = ((at + 0.5) * part.shape[n] / maps.shape[n] - 0.5 for n, at in ((1, row), (2, column)))
            rows, columns = y.floor().long() + around[1:, None], x.floor().long() + around[1:]
            shares = (1 - (rows - y).abs()) * (1 - (columns - x).abs())
            return (read(part, rows, columns) * shares.view(-1, 4, 1).to(part.dtype)).sum(1)

        scales = zip(maps.means, SCALES, strict=True)
        patches = [read(part, row + n * around[:, None], column + n * around) for part, n in scales]
        parts = [*map(enlarged, maps.units), *patches, read(maps.positions, row, column)]
        return self.levels(torch.cat([part.flatten(1) for part in parts], dim=1))


def gram(levels: torch.Tensor) -> np.ndarray:
    """The upper triangle of levelsᵀ·levels, row by row, for whole numbers from 0 to 127.

    Byte arithmetic is nine times as fast, where a CPU has it.
    """
    in_bytes = levels.device.type == "cpu" and torch.cpu._is_vnni_supported()
    levels, multiply = (levels.to(torch.int8), torch._int_mm) if in_bytes else (levels.float(), torch.mm)
    rows = []
    for start in range(0, levels.shape[1], GRAM_ROWS):
        block = multiply(levels[:, start : start + GRAM_ROWS].T, levels[:, start:]).cpu().numpy()
        rows += [row[number:] for number, row in enumerate(block)]
    return np.concatenate(rows, dtype=np.float64)


def moments_of(names: Sequence[str], levels: torch.Tensor, targets: torch.Tensor) -> Moments:
    """G, in float64, and Q of samples with these (sample, unit) levels and (sample, column) targets."""
    sums = targets.new_zeros(targets.shape[1], levels.shape[1])
    for phi, y in zip(levels.split(ROWS_IN_CACHE), targets.split(ROWS_IN_CACHE), strict=True):
        present = y.any(0)  # Of many structures, neighbouring samples lie in few.
        sums[present] += y[:, present].T @ phi.float()
    products = gram(levels)
    products /= LEVELS**2
    return Moments(tuple(names), products, sums.T.cpu().numpy() / LEVELS)


def solution(moments: Moments, device: torch.device, ridge: float = RIDGE) -> torch.Tensor:
    """The (unit, column) weights that turn levels into scores."""
    return torch.from_numpy(moments.solve(ridge) / LEVELS).to(device, torch.float32)


def on_cells(maps: torch.Tensor, view: Preprocessing) -> torch.Tensor:
    return maps if view.zoom == 2 else functional.avg_pool2d(maps, 2)
