"""What every method trains on, whether it comes from scans or from photographs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch


def sent(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """As fp32 on the device. An ordinary copy would make the CPU wait for all of a GPU's queued work."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True).float()


@dataclass(frozen=True, eq=False)
class Batch:
    images: torch.Tensor
    """(B, channel, H, W)."""
    targets: torch.Tensor
    """(B, new class, H, W), from 0 to 1. Classes may overlap."""
    annotated: torch.Tensor
    """(B, new class, 1, 1): 0 where a case says nothing of a class. It may vary by pixel: (B, new class, H, W)."""
    valid: torch.Tensor
    """(B, 1, H, W): 0 on ignored pixels."""

    @property
    def known(self) -> torch.Tensor:
        """Where each class's target means something."""
        return self.annotated * self.valid

    @property
    def unlabelled(self) -> torch.Tensor:
        """(B, 1, H, W): how far a pixel's label is the step's background, which may hide older classes."""
        return (1 - self.targets.sum(1, keepdim=True)).clamp_min(0) * self.valid

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(vars(self).values())
