"""Augmentation, as MONAI transforms that work on a whole batch at once, on its device."""

import math
from collections.abc import Sequence
from functools import cache, partial

import monai.transforms
import numpy as np
import torch
from monai.transforms import Compose, Randomizable, Transform
from torch.nn import functional

from medcss.config import NamedTransform
from medcss.errors import ConfigError
from medcss.methods.batch import sent
from medcss.preprocessing.case import CONTEXT, input_channels
from medcss.preprocessing.plan import Plan
from medcss.training.lesions import RandLesionContrast, RandLesionPaste
from medcss.training.patches import MAX_SCALE

MAX_DEGREES, LESION_DEGREES = 15.0, 30.0
MAX_STRETCH = 1.1
BEND = 0.025
"""The deviation of a smooth displacement, as a share of the patch."""
KNOTS = 4
"""It is drawn at so many points along each side."""
ABSOLUTE_STRENGTH, RELATIVE_STRENGTH = 0.25, 0.7
LESION_STRENGTH = 0.4
"""A lesion is known by its contrast more than by its shape or place."""
CHANNEL_DROPOUT = 0.3
ALSO_INTENSITY = ("RandSimulateLowResolution",)


class RandWarp(Randomizable, Transform):
    """Rotate, scale and bend each window, and cut the patch from its middle."""

    def __init__(self, patch: tuple[int, int], degrees: float) -> None:
        self.patch, self.degrees = patch, degrees

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        count = len(windows)
        angle = np.radians(self.R.uniform(-self.degrees, self.degrees, count))
        scale = MAX_SCALE ** self.R.uniform(-1, 1, (count, 1, 1)) * MAX_STRETCH ** self.R.uniform(-1, 1, (count, 1, 2))
        warp = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1) * scale
        bend = self.R.normal(0, BEND * min(self.patch), (count, 2, KNOTS, KNOTS))
        # Some patches stay as sharp as the scans that will be segmented.
        plain = self.R.uniform(size=count) < 0.25
        warp[plain], bend[plain] = np.eye(2), 0
        rows, columns = (torch.arange(n, device=windows.device) - (n - 1) / 2 for n in self.patch)
        points = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
        grid = points @ sent(warp, windows.device)[:, None].mT
        down, across = (_bicubic(size, windows.device) for size in self.patch)
        grid += (down.T @ sent(bend, windows.device) @ across).movedim(1, -1)
        grid /= sent(np.array(windows.shape[:1:-1]) / 2, windows.device)
        # In single precision, a whole batch of windows would not fit in a CPU's cache.
        parts = (whole.split(count if windows.is_cuda else 1) for whole in (windows, grid))
        sample = partial(functional.grid_sample, padding_mode="border", align_corners=False)
        return torch.cat([sample(part.float(), points) for part, points in zip(*parts, strict=True)])


@cache
def _bicubic(size: int, device: torch.device) -> torch.Tensor:
    """(knot, pixel) weights. Two products with them are quicker than bicubic interpolation."""
    return functional.interpolate(torch.eye(KNOTS, device=device)[None, None], (KNOTS, size), mode="bicubic")[0, 0]


class RandAppearance(Randomizable, Transform):
    """Another scanner's contrast, shading and noise, and another guess at the body's middle."""

    def __init__(self, inputs: int, channels: int, *, strength: float) -> None:
        self.inputs, self.channels, self.strength = inputs, channels, strength

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        count, size = len(patches), patches.shape[2:]

        def draw(deviation: float, *shape: int) -> torch.Tensor:
            return sent(self.R.normal(0, deviation, (count, *shape)), patches.device)

        intensities = self.channels * len(CONTEXT)
        image = patches[:, :intensities].unflatten(1, (self.channels, -1))
        shading = functional.interpolate(draw(0.2 * self.strength, self.channels, 3, 3), size, mode="bilinear")
        wave = draw(math.pi, 1, 1, 1, 1).add(image, alpha=2).sin_()
        image.addcmul_(wave, draw(0.3 * self.strength, self.channels, 1, 1, 1))
        image *= (draw(0.15 * self.strength, self.channels, 1, 1, 1) + shading[:, :, None]).exp()
        image += draw(0.15 * self.strength, self.channels, 1, 1, 1) + shading[:, :, None]
        noise = torch.Generator(patches.device).manual_seed(int(self.R.randint(1 << 31)))
        # Drawing noise is slow, so the patches share one field of it.
        image.addcmul_(torch.randn(image.shape[1:], generator=noise, device=patches.device), draw(0.08, 1, 1, 1, 1))
        patches[:, intensities : self.inputs] += draw(0.08, self.inputs - intensities, 1, 1)
        return patches


class RandChannelDropout(Randomizable, Transform):
    """A sequence that was not acquired: it is blank, or another one stands in for it."""

    def __init__(self, channels: Sequence[int]) -> None:
        self.layers = [slice(channel * len(CONTEXT), (channel + 1) * len(CONTEXT)) for channel in channels]

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        for number in np.flatnonzero(self.R.uniform(size=len(patches)) < CHANNEL_DROPOUT).tolist():
            lost, other = (self.layers[n] for n in self.R.permutation(len(self.layers))[:2])
            patches[number, lost] = patches[number, other] if self.R.uniform() < 0.5 else 0
        return patches


class OnEachImage(Randomizable, Transform):
    """Runs MONAI's intensity transforms on each patch, as (channel, neighbouring slice, row, column)."""

    def __init__(self, transforms: Sequence[Transform], channels: int) -> None:
        self.transform, self.channels = Compose(transforms), channels

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        self.transform.set_random_state(int(self.R.randint(1 << 31)))
        for image in patches[:, : self.channels * len(CONTEXT)].unflatten(1, (self.channels, -1)):
            image.copy_(torch.as_tensor(self.transform(image)))
        return patches


def monai_transform(named: NamedTransform, channels: int) -> Transform:
    """Raises ConfigError unless it changes intensities alone, and runs with these arguments."""
    kind = getattr(monai.transforms, named.name, None)
    if getattr(kind, "__module__", "") != "monai.transforms.intensity.array" and named.name not in ALSO_INTENSITY:
        raise ConfigError(
            f"training.transforms: '{named.name}' is none of MONAI's array transforms of intensity, such as"
            " RandGibbsNoise. Others would move the image away from its labels."
        )
    trial = torch.rand(channels, len(CONTEXT), 16, 16, generator=torch.Generator().manual_seed(0))
    always = named.arguments | ({"prob": 1.0} if "prob" in named.arguments or named.name.startswith("Rand") else {})
    try:
        trial.copy_(getattr(monai.transforms, named.name)(**always)(trial))
        return getattr(monai.transforms, named.name)(**named.arguments)
    except Exception as error:  # MONAI checks its arguments late, and raises whatever they lead to.
        raise ConfigError(f"training.transforms: {named.name} cannot run ({error}). Correct its arguments.") from None


def augmentation(plan: Plan, further: Sequence[NamedTransform] = ()) -> Compose:
    """For stacks of a plan's input channels followed by labels."""
    view = plan.view
    relative = [channel for channel in range(view.channels) if channel not in view.hounsfield]
    strength = (LESION_STRENGTH if plan.any_orientation else RELATIVE_STRENGTH) if relative else ABSOLUTE_STRENGTH
    transforms: list[Transform] = [RandWarp(plan.patch, LESION_DEGREES if plan.any_orientation else MAX_DEGREES)]
    if plan.any_orientation:
        transforms += [RandLesionPaste(view, len(plan.mirror)), RandLesionContrast(view, len(plan.mirror))]
    if len(relative) > 1:
        transforms.append(RandChannelDropout(relative))
    transforms.append(RandAppearance(input_channels(view), view.channels, strength=strength))
    if further:
        transforms.append(OnEachImage([monai_transform(named, view.channels) for named in further], view.channels))
    return Compose(transforms, map_items=False)
