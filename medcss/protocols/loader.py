"""Augmented batches of photographs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from medcss.errors import ConfigError
from medcss.methods.batch import Batch
from medcss.protocols.layouts import VOID, Photo
from medcss.protocols.settings import Experiment, Photos
from medcss.training.distributed import Ranks

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SCALES = (0.5, 2.0)
ASPECT = 4 / 3
TRIES = 10

Draw = tuple[int, int]
"""An epoch, and an index into the step's photographs."""


def standardise(image: Image.Image) -> torch.Tensor:
    """(3, H, W), on ImageNet's scale."""
    return ((torch.from_numpy(np.array(image)) / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).movedim(-1, 0)


class Crops(Dataset):
    """A crop depends on the seed and the draw alone, not on the rank or the worker that makes it."""

    def __init__(self, photos: Sequence[Photo], settings: Photos, seed: tuple[int, int]) -> None:
        self.photos, self.settings, self.seed = photos, settings, seed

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
        pair = standardise(image), torch.from_numpy(np.array(label))[None]
        return (pair[0].flip(-1), pair[1].flip(-1)) if random.uniform() < 0.5 else pair


class Loader:
    """One step's photographs, in which only the `new` classes are labelled."""

    def __init__(
        self, photos: Sequence[Photo], new: range, experiment: Experiment, step: int, device: torch.device
    ) -> None:
        self.crops = Crops(photos, experiment.photos, (experiment.seed, step))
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
            self.crops, batch_sampler=groups, num_workers=self.settings.workers, pin_memory=self.device.type == "cuda"
        )
        values = torch.tensor(self.new, device=self.device)[:, None, None]
        for pair in loader:
            images, labels = (tensor.to(self.device, non_blocking=True) for tensor in pair)
            valid = (labels != VOID) | (self.settings.void == "background")
            yield Batch(
                images, (labels == values).float(), images.new_ones(len(images), len(values), 1, 1), valid.float()
            )


def _resized_crop(width: int, height: int, random: np.random.Generator) -> tuple[int, int]:
    """A window of a random area and aspect. One that does not fit is drawn again, so it never zooms out."""
    for _ in range(TRIES):
        area, aspect = width * height * random.uniform(*SCALES), ASPECT ** random.uniform(-1, 1)
        window = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if window[0] <= width and window[1] <= height:
            return window
    return min(width, round(height * ASPECT)), min(height, round(width * ASPECT))
