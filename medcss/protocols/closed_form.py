"""The closed form on photographs: moments of random features of a frozen encoder's cells, and one solve a step."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from medcss.memory.moments import Moments
from medcss.models.random_features import RandomLayer, moments_of, solution
from medcss.protocols.features import FeatureCache, PhotoEncoder
from medcss.protocols.layouts import VOID, Photo
from medcss.protocols.settings import Experiment
from medcss.protocols.study import MEMORY, Report, Tensors
from medcss.training.distributed import Ranks

CONTEXT_TEMPERATURE = 0.2
SAMPLES = 18
"""An image gives SAMPLES·n^balance samples of a class that fills n of its cells."""
ROWS_AT_ONCE = 8192


class ClosedForm:
    """Keeps G = Σ φφᵀ and Q = Σ φyᵀ over all steps, and nothing of any one image.

    A step's background hides the old classes. So cells in which the previous solution sees one are left out.
    """

    def __init__(self, experiment: Experiment, groups: Sequence[range], encoder: PhotoEncoder) -> None:
        self.settings, self.seed, self.groups = experiment.closed_form, experiment.seed, groups
        self.hardware, self.widths, size = encoder.hardware, encoder.widths, self.settings.features
        random = np.random.RandomState(self.seed)
        projection = random.randn(self.widths[0] + 2 * self.widths[-1], size) / np.sqrt(3)
        self.layer = RandomLayer(projection, random, self.hardware)
        self.gram, self.targets = torch.zeros(size * (size + 1) // 2), torch.zeros(size, groups[-1].stop)
        self.weights = torch.zeros(size, 1, device=self.hardware.device)

    @torch.no_grad()
    def learn(self, step: int, photos: Sequence[Photo], cache: FeatureCache, report: Report) -> None:
        ranks, new = Ranks.current(), self.groups[step]
        gram, targets = (sums.new_zeros(sums.shape, dtype=torch.double) for sums in (self.gram, self.targets))
        own, waiting = ranks.share(range(len(photos))), []
        for index in own:
            report(index / len(photos))
            photo, random = photos[index], np.random.default_rng([self.seed, step, index])
            waiting.append(self._samples(cache[photo].cells, photo.read()[1], new, random))
            if index == own[-1] or sum(len(levels) for levels, _ in waiting) >= ROWS_AT_ONCE:
                part = moments_of((), *map(torch.cat, zip(*waiting, strict=True)))
                gram += torch.from_numpy(part.gram)
                targets[:, : new.stop] += torch.from_numpy(part.targets)
                waiting.clear()
        self.gram += ranks.sum(gram).float()
        self.targets += ranks.sum(targets).float()
        self._solve(step)

    @torch.no_grad()
    def scores(self, cells: torch.Tensor) -> torch.Tensor:
        """(1, background and classes, row, column) for a photograph's cells. A class scores about 1 where it is."""
        scores = self._levels(cells).float() @ self.weights
        return scores.T.reshape(1, -1, *cells.shape[:2])

    def state(self) -> Tensors:
        return {f"{MEMORY}gram": self.gram, f"{MEMORY}targets": self.targets}

    def restore(self, step: int, state: Tensors) -> None:
        self.gram, self.targets = state[f"{MEMORY}gram"].clone(), state[f"{MEMORY}targets"].clone()
        self._solve(step)

    def _solve(self, step: int) -> None:
        moments = Moments((), self.gram.numpy(), self.targets[:, : self.groups[step].stop].numpy())
        self.weights = solution(moments, self.hardware.device, self.settings.ridge)

    def _levels(self, cells: torch.Tensor) -> torch.Tensor:
        """(cell, unit). f is the first and the last stage's unit vectors, and the mean of the cells like this one."""
        stages = cells.to(self.hardware.device).flatten(0, 1)[:, : sum(self.widths)].split(self.widths, dim=1)
        first, last = (functional.normalize(stage.float(), dim=1) for stage in (stages[0], stages[-1]))
        context = functional.normalize((last @ last.T / CONTEXT_TEMPERATURE).softmax(1) @ last, dim=1)
        return self.layer.levels(torch.cat([first, last, context], dim=1).to(self.hardware.dtype))

    def _samples(
        self, cells: torch.Tensor, label: Image.Image, new: range, random: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Levels, and each class's share of the cell, for a sample that favours the smaller classes."""
        levels, shares = self._levels(cells), _cell_shares(label, new, cells.shape[:2])
        seen_old = (levels.float() @ self.weights).argmax(1).cpu() > 0
        known = shares.sum(1)
        shares, classes = shares / known.clamp_min(1e-3)[:, None], shares.argmax(1)
        usable = (known > 0.5) & ~(seen_old & (shares[:, 0] >= 0.5))
        sizes = classes[usable].bincount(minlength=new.stop).clamp_min(1)
        rates = SAMPLES * sizes[classes] ** (self.settings.balance - 1) * usable
        chosen = torch.repeat_interleave((rates + torch.from_numpy(random.random(len(rates)))).long())
        return levels[chosen.to(levels.device)], shares[chosen].to(levels.device)


def _cell_shares(label: Image.Image, new: range, grid: Sequence[int]) -> torch.Tensor:
    """(cell, class): every class but the `new` ones counts as background, and the void as nothing."""
    values = torch.from_numpy(np.array(label))
    shown = [value for value in values.unique().tolist() if value in new]
    masks = [values == value for value in shown]
    background = (values != VOID) & ((values < new.start) | (values >= new.stop))
    shares = torch.zeros(grid[0] * grid[1], new.stop)
    pooled = functional.adaptive_avg_pool2d(torch.stack([background, *masks]).float(), (grid[0], grid[1]))
    shares[:, [0, *shown]] = pooled.flatten(1).T
    return shares
