"""Augmentation, as MONAI transforms that work on a whole batch at once, on its device."""

import math

import numpy as np
import torch
from monai.transforms import Compose, Randomizable, Transform
from torch.nn import functional

from medcss.methods.batch import sent
from medcss.preprocessing.case import POSITIONS

MAX_DEGREES = 15.0
MAX_SCALE = 1.25
MAX_STRETCH = 1.1
BEND = 0.025
"""The deviation of a smooth displacement, as a share of the patch."""
ABSOLUTE_STRENGTH, RELATIVE_STRENGTH = 0.25, 0.7
REACH = 1.6
"""How much larger than a patch the window must be from which it is warped."""


class RandWarp(Randomizable, Transform):
    """Rotate, scale and bend each window, and cut the patch from its middle. It never mirrors: organs have sides."""

    def __init__(self, patch: tuple[int, int]) -> None:
        self.patch = patch

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        count = len(windows)
        angle = np.radians(self.R.uniform(-MAX_DEGREES, MAX_DEGREES, count))
        scale = MAX_SCALE ** self.R.uniform(-1, 1, (count, 1, 1)) * MAX_STRETCH ** self.R.uniform(-1, 1, (count, 1, 2))
        warp = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1) * scale
        bend = self.R.normal(0, BEND * min(self.patch), (count, 2, 4, 4))
        # Some patches stay as sharp as the scans that will be segmented.
        plain = self.R.uniform(size=count) < 0.25
        warp[plain], bend[plain] = np.eye(2), 0
        rows, columns = (torch.arange(n, device=windows.device) - (n - 1) / 2 for n in self.patch)
        points = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
        grid = points @ sent(warp, windows.device)[:, None].mT
        grid += functional.interpolate(sent(bend, windows.device), self.patch, mode="bicubic").movedim(1, -1)
        grid /= sent(np.array(windows.shape[:1:-1]) / 2, windows.device)
        return functional.grid_sample(windows, grid, padding_mode="border", align_corners=False)


class RandAppearance(Randomizable, Transform):
    """Another scanner's contrast, shading and noise, and another guess at the body's middle."""

    def __init__(self, inputs: int, channels: int, *, strength: float) -> None:
        self.inputs, self.channels, self.strength = inputs, channels, strength

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        count, size = len(patches), patches.shape[2:]

        def draw(deviation: float, *shape: int) -> torch.Tensor:
            return sent(self.R.normal(0, deviation, (count, *shape)), patches.device)

        image = patches[:, : self.inputs - POSITIONS].unflatten(1, (self.channels, -1))
        shading = functional.interpolate(draw(0.2 * self.strength, self.channels, 3, 3), size, mode="bilinear")
        image += draw(0.3 * self.strength, self.channels, 1, 1, 1) * torch.sin(2 * image + draw(math.pi, 1, 1, 1, 1))
        image *= (draw(0.15 * self.strength, self.channels, 1, 1, 1) + shading[:, :, None]).exp()
        image += draw(0.15 * self.strength, self.channels, 1, 1, 1) + shading[:, :, None]
        noise = torch.Generator(patches.device).manual_seed(int(self.R.randint(1 << 31)))
        image += draw(0.08, 1, 1, 1, 1) * torch.randn(image.shape, generator=noise, device=patches.device)
        patches[:, self.inputs - POSITIONS : self.inputs] += draw(0.08, POSITIONS, 1, 1)
        return patches


def augmentation(patch: tuple[int, int], inputs: int, channels: int, *, absolute: bool) -> Compose:
    """For stacks of `inputs` input channels followed by labels. An `absolute` scale, as CT's, varies much less."""
    appearance = RandAppearance(inputs, channels, strength=ABSOLUTE_STRENGTH if absolute else RELATIVE_STRENGTH)
    return Compose([RandWarp(patch), appearance], map_items=False)
