"""A frozen encoder's features of whole photographs, computed once and cached, and a network that reads them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from torch.nn import functional

from medcss.config import Architecture
from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.models.encoder import Encoder
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.models.network import Inputs, Network, Output
from medcss.models.resizing import resize
from medcss.protocols.layouts import Photo
from medcss.protocols.settings import Experiment

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CELL = 14
"""The side of a feature cell in pixels, which is that of DINOv2's patches."""
DETAIL = 4
"""Beside the features, colours and labels are kept at this many points along a cell's side."""


def standardise(image: Image.Image) -> torch.Tensor:
    """(3, H, W), on ImageNet's scale."""
    return ((torch.from_numpy(np.array(image)) / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).movedim(-1, 0)


@dataclass(frozen=True, eq=False)
class EncodedPhoto:
    cells: torch.Tensor
    """(row, column, channel), on the CPU: the encoder's stages side by side, and then the cell's own colours."""
    label: torch.Tensor
    """(DETAIL·row, DETAIL·column) label values."""


class PhotoEncoder:
    def __init__(self, experiment: Experiment) -> None:
        frozen = FrozenEncoder(experiment)
        self.encoder, self.hardware, self.widths = frozen.encoder, frozen.hardware, frozen.encoder.widths
        self.long_side, self.folder = experiment.closed_form.long_side, None
        if folder := experiment.photos.cache_folder:
            self.folder = Path(folder) / f"{len(self.widths)}-{str(self.hardware.dtype).removeprefix('torch.')}"

    @torch.no_grad()
    def encode(self, image: Image.Image, label: Image.Image) -> EncodedPhoto:
        columns, rows = (max(1, round(n * self.long_side / max(image.size) / CELL)) for n in image.size)
        seen = standardise(image.resize((CELL * columns, CELL * rows), Image.Resampling.BICUBIC))
        stages = [resize(stage, (rows, columns)) for stage in self._stages(seen[None].to(self.hardware.dtype))]
        detailed = (DETAIL * columns, DETAIL * rows)
        colours = functional.pixel_unshuffle(standardise(image.resize(detailed, Image.Resampling.BOX))[None], DETAIL)
        cells = torch.cat([maps[0].movedim(0, -1).to(self.hardware.dtype) for maps in (*stages, colours)], dim=-1)
        return EncodedPhoto(cells, torch.from_numpy(np.array(label.resize(detailed, Image.Resampling.NEAREST))))

    def _stages(self, images: torch.Tensor) -> list[torch.Tensor]:
        """On the CPU. In the cache folder, a file is named by the hash of the encoder and its input."""
        name = hashlib.sha256(self.encoder.digest.encode() + images.float().numpy().tobytes()).hexdigest()
        file = self.folder / name if self.folder else None
        if file and file.is_file():
            return _read_stages(file, len(self.widths))
        stages = [stage.cpu().contiguous() for stage in self.encoder(images.to(self.hardware.device))]
        if file:
            with atomic_path(file) as draft:
                draft.write_bytes(save({str(index): stage for index, stage in enumerate(stages)}))
        return stages


def _read_stages(file: Path, count: int) -> list[torch.Tensor]:
    try:
        stages = load_file(file)
        return [stages[str(index)] for index in range(count)]
    except (SafetensorError, KeyError):
        raise DataError(f"{file}: these cached features are damaged. Delete the file, and run again.") from None


class FeatureCache:
    """Holds encoded photographs in memory up to `gib`. Any further ones are encoded whenever they are asked for."""

    def __init__(
        self, encoder: PhotoEncoder, gib: float, read: Callable[[Photo], tuple[Image.Image, Image.Image]] = Photo.read
    ) -> None:
        self.encoder, self.read, self.free_bytes = encoder, read, gib * 2**30
        self.held: dict[Photo, EncodedPhoto] = {}

    def __getitem__(self, photo: Photo) -> EncodedPhoto:
        if photo in self.held:
            return self.held[photo]
        encoded = self.encoder.encode(*self.read(photo))
        size = encoded.cells.nbytes + encoded.label.nbytes
        if size <= self.free_bytes:
            self.held[photo] = encoded
            self.free_bytes -= size
        return encoded


class CachedEncoder(Encoder):
    """Stands in for the frozen encoder in a network. It has no weights, and takes its stages out of the input."""

    def __init__(self, widths: Sequence[int]) -> None:
        nn.Module.__init__(self)
        self.widths = list(widths)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        stages = images[:, : sum(self.widths)].split(self.widths, dim=1)
        return [stage.contiguous(memory_format=torch.channels_last) for stage in stages]


class CellNetwork(Network):
    """A network whose input is `EncodedPhoto.cells`, as (B, channel, row, column). Its logits have DETAIL's grid."""

    def __init__(self, widths: Sequence[int], model: Architecture, crop_cells: int) -> None:
        super().__init__(CachedEncoder(widths), model, Inputs(3, (0, 1, 2), 2, (DETAIL * crop_cells,) * 2))

    def encode(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.encoder(images)

    def forward(self, images: torch.Tensor, stages: list[torch.Tensor] | None = None) -> Output:
        colours = functional.pixel_shuffle(images[:, sum(self.encoder.widths) :], DETAIL)
        return super().forward(colours, stages or self.encode(images))
