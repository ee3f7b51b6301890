"""Intensities: where the body is, and one scale for the encoder."""

import numpy as np
import torch

from medcss.io.channel_names import for_step, missing_channels
from medcss.io.hounsfield import SKIN_HU, Units, glance
from medcss.io.volume import Volume
from medcss.preprocessing.plan import Preprocessing

AIR_HU = -1024.0
SOFT_TISSUE_HU = 40.0
WINDOW_HU = 100.0


def channels_for(view: Preprocessing, image: Volume) -> Volume:
    """The scan with the channels that the step takes, in its order, as far as it has them."""
    return for_step(image, view.channel_names, view.channels).with_channels(view.channels)


def mismatch(view: Preprocessing, image: Volume) -> str | None:
    """Why a step with this view must not read the scan, if there is a reason."""
    if lacking := missing_channels(image, view.channel_names):
        return lacking
    image = channels_for(view, image)
    if len(image.array) != view.channels:
        return f"it takes {view.channels} channel(s), and the scan has {len(image.array)}"
    if image.modality and "OT" not in (image.modality, view.modality) and image.modality != view.modality:
        return f"it takes {view.modality}, and the scan is {image.modality}"
    units = Units.of(image)
    if units.lacks(view.hounsfield):
        return "it takes CT, and the scan is not in Hounsfield units"
    if units.is_unexpected_ct(view.hounsfield, view.modality):
        return "the scan is CT, and it was not taught on CT"
    return None


def find_body(channel: np.ndarray, *, hounsfield: bool) -> np.ndarray:
    if hounsfield:
        return channel > SKIN_HU
    low, high = np.percentile(glance(channel), [0.1, 99])
    return channel > low + 0.05 * (high - low)


def normalise(channel: torch.Tensor, body: torch.Tensor, *, hounsfield: bool) -> torch.Tensor:
    """To about -3 to 3, in place. The arcsinh is linear in soft tissue, and compresses bone, air and hot spots.

    No number in it comes from the cohort, so that every site sees the same scan in the same way.
    """
    if hounsfield:
        return _asinh(channel.sub_(SOFT_TISSUE_HU).div_(WINDOW_HU))
    tissue = channel[body] if body.any() else channel.flatten()
    mean, deviation = tissue.mean(), tissue.std(correction=0).clamp_min(1e-30)
    return _asinh(channel.sub_(mean).div_(2 * deviation)).mul_(2)


def _asinh(values: torch.Tensor) -> torch.Tensor:
    """NumPy's is vectorised, and up to thirty times as fast as torch's."""
    np.arcsinh(values.numpy(), out=values.numpy())
    return values
