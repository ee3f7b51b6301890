"""Whether a scan is in Hounsfield units, told from its values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from medcss.io.volume import Volume

AIR_HU = -1000
SKIN_HU = -500.0
FAT_HU = -50.0
GLANCE_VOXELS = 200_000


def glance(channel: np.ndarray) -> np.ndarray:
    """A regular sample of a volume that is enough for its percentiles."""
    step = max(1, int((channel.size / GLANCE_VOXELS) ** (1 / 3)))
    return channel[::step, ::step, ::step].astype(np.float32)


def hounsfield_channels(image: "Volume") -> tuple[int, ...]:
    """The channels in Hounsfield units: those that show air as CT does, or fat if the scan is known to be CT."""
    if image.modality not in ("CT", None) and len(image.array) == 1:
        return ()
    darkest = FAT_HU if image.modality == "CT" and len(image.array) == 1 else SKIN_HU
    return tuple(c for c, channel in enumerate(image.array) if np.percentile(glance(channel), 0.5) < darkest)


def may_be_hounsfield(channel: np.ndarray) -> bool:
    """A crop with no air in it shows no sign of being CT, other than its fat."""
    return bool(channel.min() <= FAT_HU)


@dataclass(frozen=True)
class Units:
    """What a scan's values say of its channels."""

    hounsfield: tuple[int, ...]
    """The channels that are in Hounsfield units."""
    possible: tuple[int, ...]
    """Those that may be."""

    @classmethod
    def of(cls, image: "Volume") -> Self:
        possible = tuple(c for c, channel in enumerate(image.array) if may_be_hounsfield(channel))
        return cls(hounsfield_channels(image), possible)

    def lacks(self, hounsfield: tuple[int, ...]) -> bool:
        """Whether one of these channels is clearly not in Hounsfield units."""
        return not set(hounsfield) <= set(self.possible)

    def is_unexpected_ct(self, hounsfield: tuple[int, ...], modality: str | None) -> bool:
        """Whether the scan is CT, where scans of this modality and with these Hounsfield channels are not."""
        return bool(self.hounsfield) and not hounsfield and modality != "CT"
