"""Augmented batches of photographs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from medcss.errors import ConfigError
from medcss.methods.batch import Batch
from medcss.protocols.features import CELL, DETAIL, FeatureCache, standardise
from medcss.protocols.layouts import VOID, Photo
from medcss.protocols.settings import Experiment, Photos
from medcss.training.distributed import Ranks

SCALES = (0.5, 2.0)
ASPECT = 4 / 3
TRIES = 10

Draw = tuple[int, int]
"""An epoch, and an index into the step's photographs."""


class Crops(Dataset):
    """Augmented (H, W, channel) crops, with (1, H, W) labels. They depend on the seed and the draw alone."""

    def __init__(self, photos: Sequence[Photo], settings: Photos, seed: tuple[int, int]) -> None:
        self.photos, self.settings, self.seed, self.workers = photos, settings, seed, settings.workers

    def __getitem__(self, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
        random, side = np.random.default_rng([*self.seed, *draw]), self.settings.crop
        image, label = self.photos[draw[1]].read()
        if self.settings.augmentation == "resized-crop":
            width, height = _resized_crop(*image.size, random)
        else:
            width = height = round(side / random.uniform(*SCALES))
        left, top = (
            int(random.uniform() * (whole - part)) for whole, part in zip(image.size, (width, height), strict=True)
        )
        box = (left, top, left + width, top + height)
        image = image.crop(box).resize((side, side), Image.Resampling.BILINEAR)
        label = label.transform((side, side), Image.Transform.EXTENT, box, fillcolor=VOID)
        pixels, values = standardise(image).movedim(0, -1), torch.from_numpy(np.array(label))[None]
        return (pixels.flip(1), values.flip(2)) if random.uniform() < 0.5 else (pixels, values)


class FeatureCrops(Crops):
    """Squares of a frozen encoder's cells. Features cannot be scaled or mirrored as pixels can."""

    def __init__(
        self, photos: Sequence[Photo], settings: Photos, seed: tuple[int, int], cache: FeatureCache, new: range
    ) -> None:
        super().__init__(photos, settings, seed)
        self.cache, self.workers = cache, 0  # A worker would have neither the GPU nor this process's cache.
        self.holders: dict[int, list[Photo]] = {}
        for photo in photos if settings.foreground_share else ():
            for value in sorted(photo.classes().intersection(new)):
                self.holders.setdefault(value, []).append(photo)

    def __getitem__(self, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
        random, side = np.random.default_rng([*self.seed, *draw]), self.settings.crop // CELL
        if self.holders and random.uniform() < self.settings.foreground_share:
            value = int(random.choice(list(self.holders)))
            encoded = self.cache[self.holders[value][random.integers(len(self.holders[value]))]]
            inside = np.argwhere(encoded.label.numpy() == value) // DETAIL
        else:
            encoded, inside = self.cache[self.photos[draw[1]]], np.zeros((0, 2), int)
        last = np.maximum(np.array(encoded.cells.shape[:2]) - side, 0)
        corner = random.choice(inside) - random.integers(side, size=2) if len(inside) else random.integers(last + 1)
        top, left = np.clip(corner, 0, last).tolist()
        cells = encoded.cells[top : top + side, left : left + side]
        label = encoded.label[DETAIL * top : DETAIL * (top + side), DETAIL * left : DETAIL * (left + side)]
        below, right = (side - n for n in cells.shape[:2])
        if below or right:
            cells = functional.pad(cells, (0, 0, 0, right, 0, below))
            label = functional.pad(label, (0, DETAIL * right, 0, DETAIL * below), value=VOID)
        return cells, label[None]


class Loader:
    """Batches of one step's crops, in which only the `new` classes are labelled."""

    def __init__(self, crops: Crops, new: range, experiment: Experiment, device: torch.device) -> None:
        self.crops = crops
        self.new, self.settings, self.device, self.ranks = new, experiment.photos, device, Ranks.current()
        parts = self.ranks.size * experiment.training.accumulate
        self.size, left_over = divmod(self.settings.batch, parts)
        if left_over:
            raise ConfigError(
                f"photos.batch: {self.settings.batch} images cannot be split over {self.ranks.size} processes and"
                f" {experiment.training.accumulate} accumulated batches. Choose a multiple of {parts}."
            )

    def __iter__(self) -> Iterator[Batch]:
        """This rank's part of an endless run of shuffled epochs."""
        draws = itertools.chain.from_iterable(map(self._shuffled, itertools.count(1)))
        return self._batches(itertools.islice(draws, self.ranks.rank, None, self.ranks.size))

    def epoch(self) -> Iterator[Batch]:
        """Every photograph once, alike on every rank, so that statistics do not depend on the number of ranks."""
        return self._batches(iter(self._shuffled(0)))

    def _shuffled(self, epoch: int) -> list[Draw]:
        order = np.random.default_rng([epoch, *self.crops.seed]).permutation(len(self.crops.photos))
        return [(epoch, index) for index in order.tolist()]

    def _batches(self, draws: Iterator[Draw]) -> Iterator[Batch]:
        groups: Iterable = iter(lambda: list(itertools.islice(draws, self.size)), [])
        loader = DataLoader(
            self.crops, batch_sampler=groups, num_workers=self.crops.workers, pin_memory=self.device.type == "cuda"
        )
        values = torch.tensor(self.new, device=self.device)[:, None, None]
        for pair in loader:
            images, labels = (tensor.to(self.device, non_blocking=True) for tensor in pair)
            valid = (labels != VOID) | (self.settings.void == "background")
            annotated = torch.ones(len(images), len(values), 1, 1, device=self.device)
            yield Batch(images.movedim(-1, 1), (labels == values).float(), annotated, valid.float())


def _resized_crop(width: int, height: int, random: np.random.Generator) -> tuple[int, int]:
    """A window of a random area and aspect. One that does not fit is drawn again, so it never zooms out."""
    for _ in range(TRIES):
        area, aspect = width * height * random.uniform(*SCALES), ASPECT ** random.uniform(-1, 1)
        window = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if window[0] <= width and window[1] <= height:
            return window
    return min(width, round(height * ASPECT)), min(height, round(width * ASPECT))
