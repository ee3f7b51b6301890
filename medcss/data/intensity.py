"""Intensities: where the body is, and one scale for the encoder."""

import numpy as np
import torch

from medcss.data.plan import View
from medcss.io.volume import Volume

AIR_HU = -1024.0
SKIN_HU = -500.0
FAT_HU = -50.0
SOFT_TISSUE_HU = 40.0
WINDOW_HU = 100.0
GLANCE_VOXELS = 200_000


def glance(channel: np.ndarray) -> np.ndarray:
    """A regular sample of a volume that is enough for its percentiles."""
    step = max(1, int((channel.size / GLANCE_VOXELS) ** (1 / 3)))
    return channel[::step, ::step, ::step].astype(np.float32)


def hounsfield_channels(image: Volume) -> tuple[int, ...]:
    """The channels in Hounsfield units: those that show air as CT does, or fat if the scan is known to be CT."""
    if image.modality not in ("CT", None) and len(image.array) == 1:
        return ()
    darkest = FAT_HU if image.modality == "CT" and len(image.array) == 1 else SKIN_HU
    return tuple(c for c, channel in enumerate(image.array) if np.percentile(glance(channel), 0.5) < darkest)


def mismatch(view: View, image: Volume) -> str | None:
    """Why a step with this view must not read the scan, if there is a reason."""
    if len(image.array) != view.channels:
        return f"it takes {view.channels} channel(s), and the scan has {len(image.array)}"
    if image.modality and "OT" not in (image.modality, view.modality) and image.modality != view.modality:
        return f"it takes {view.modality}, and the scan is {image.modality}"
    # A crop with no air in it shows no sign of being CT, other than its fat.
    if any(image.array[c].min() > FAT_HU for c in view.hounsfield):
        return "it takes CT, and the scan is not in Hounsfield units"
    if not view.hounsfield and view.modality != "CT" and hounsfield_channels(image):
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
