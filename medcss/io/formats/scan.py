"""A scan that is kept in volume files or pictures."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.channels import stack_channels
from medcss.io.formats.files import is_picture, read_volume, with_data_files
from medcss.io.guards import finite, notice
from medcss.io.volume import Volume

MAX_UNDECLARED_CHANNELS = 8
IF_TIME_SERIES = "If it is a time series, export each labelled frame as a scan of its own."


@dataclass(frozen=True)
class FileScan:
    """One file with all of a scan's channels, or one file for each. The first file gives the grid."""

    paths: tuple[Path, ...]
    modality: str | None = None
    channels: int | None = None
    """How many its data set declares."""
    channel_names: tuple[str, ...] = ()
    allow_cine: bool = False
    """Whether one file may hold any number of volumes that nobody declared, as it may for prediction."""

    @cached_property
    def files(self) -> tuple[Path, ...]:
        return with_data_files(self.paths)

    def load(self) -> Volume:
        image = stack_channels([self._read(path) for path in self.paths], self.paths, self.modality)
        if self.channels is not None and is_picture(self.paths[0]) and len(self.paths) == 1:
            image = image.with_channels(self.channels)
        if not image.rgb or self.channels is not None:
            self._check_channels(len(image.array))
        return replace(image, channel_names=self.channel_names) if self.channel_names else image

    def _read(self, path: Path) -> Volume:
        stored = read_volume(path)
        array = finite(path, stored.array, self.modality)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        undeclared = len(array) > 1 and self.channels is None and not stored.rgb
        image = Volume(
            array, stored.affine, self.modality, has_spacing=stored.has_spacing, rgb=stored.rgb, may_be_cine=undeclared
        )
        return image.with_channels(1) if self.channels == len(self.paths) else image

    def _check_channels(self, found: int) -> None:
        path = self.paths[0]
        if self.channels is not None and found != self.channels:
            remedy = IF_TIME_SERIES if found > self.channels else "Give every channel, or correct the declaration."
            raise DataError(f"{path}: holds {found} volume(s), and its data set declares {self.channels}. {remedy}")
        if self.channels is None and found > len(self.paths) and not self.allow_cine:
            if found > MAX_UNDECLARED_CHANNELS:
                raise DataError(f"{path}: holds {found} volumes, too many for channels. {IF_TIME_SERIES}")
            notice(f"{path}: its {found} volumes are read as channels. {IF_TIME_SERIES}")
