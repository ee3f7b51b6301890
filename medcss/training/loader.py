"""Endless batches of augmented patches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from medcss.config import NamedTransform
from medcss.io.ahead import read_ahead
from medcss.methods.batch import Batch, sent
from medcss.preprocessing.case import PreprocessedCase, input_channels
from medcss.preprocessing.plan import Plan
from medcss.training.cache import Mixture
from medcss.training.cutmix import cutmix
from medcss.training.patches import PatchSampler

SWAP_EVERY = 50
"""In a cohort that does not fit in memory, one scan makes way for the next after this many batches."""
INTERPOLATED = 0.5
"""What a label that was interpolated between drawn slices counts for in the loss."""
CUTTERS = 4
"""Threads that cut windows while a GPU trains."""

Draw = tuple[int, Sequence[PreprocessedCase]]
"""A batch's number, and the scans that were at hand for it."""


class BatchLoader:
    def __init__(
        self,
        cohort: Mixture,
        names: Sequence[str],
        plan: Plan,
        *,
        seed: Sequence[int],
        device: torch.device,
        transforms: Sequence[NamedTransform] = (),
        mixed: bool = False,
    ) -> None:
        """If `mixed`, batches pass through CutMix."""
        from medcss.training.transforms import augmentation  # MONAI is slow to load, and prediction needs none of it.

        self.cohort, self.names, self.plan, self.seed, self.device = cohort, names, plan, seed, device
        self.inputs, self.on_gpu = input_channels(plan.view), device.type == "cuda"
        self.augment, self.mixed = augmentation(plan, transforms), mixed

    def batches(self, start: int = 0) -> Iterator[Batch]:
        """From the `start`th on. Each has a seed of its own, so the ones before need not be drawn."""
        draws = self._draws(start)
        ahead = (cutting.result() for _, cutting in read_ahead(draws, self._cut, threads=CUTTERS))
        for seed, windows, annotated in ahead if self.on_gpu else map(self._cut, draws):
            with torch.autocast(self.device.type, enabled=False):  # In bf16, a warp is off by a pixel.
                patches = self.augment.set_random_state(seed)(windows.to(self.device, non_blocking=True))
            layers = [self.inputs, len(self.names), 1, self.cohort.sparse * len(self.names)]
            images, targets, ignored, skipped = patches.split(layers, dim=1)
            drawn = sent(annotated, self.device)[:, :, None, None]
            weights = drawn * (1 - (1 - INTERPOLATED) * skipped) if self.cohort.sparse else drawn
            batch = Batch(images, targets, weights, 1 - ignored)
            yield cutmix(batch, np.random.default_rng(seed)) if self.mixed else batch

    def _draws(self, start: int) -> Iterator[Draw]:
        for number in itertools.count():
            if number >= start:
                yield number, self.cohort.at_hand()
            if (number + 1) % SWAP_EVERY == 0:
                self.cohort.rotate()

    def _cut(self, draw: Draw) -> tuple[int, torch.Tensor, np.ndarray]:
        """The seed of the batch's augmentation, and its windows."""
        number, cases = draw
        random = np.random.default_rng([*self.seed, number])
        sampler = PatchSampler(cases, self.names, self.plan, random, self.cohort.sparse)
        return int(random.integers(1 << 31)), *sampler.cut(pinned=self.on_gpu)
