"""`moments` on photographs: sums of random features of a frozen encoder's cells, and one linear solve a step."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from medcss.memory.moments import Moments
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.models.random_features import LEVELS, gram
from medcss.models.resizing import resize
from medcss.protocols.edges import follow_edges
from medcss.protocols.layouts import VOID, Photo
from medcss.protocols.loader import standardise
from medcss.protocols.settings import Experiment
from medcss.protocols.study import MEMORY, Report, Tensors
from medcss.training.distributed import Ranks

CELL = 14
"""The side of DINOv2's patches, in pixels."""
STAGES = (0, -1)
CONTEXT_TEMPERATURE = 0.2
SAMPLES = 18
"""An image gives SAMPLES·n^balance samples of a class that fills n of its cells."""
ROWS_AT_ONCE = 8192
CONTENDING = 0.15
"""A class that is nowhere this close to winning is dropped before the scores are enlarged."""


class ClosedForm:
    """It keeps G = Σ φφᵀ and Q = Σ φyᵀ, and nothing of any one image.

    A step's background hides the old classes. So cells in which the previous solution sees one are left out.
    """

    def __init__(self, experiment: Experiment, groups: Sequence[range]) -> None:
        self.settings, self.seed, self.groups = experiment.closed_form, experiment.seed, groups
        self.frozen = FrozenEncoder(experiment)
        self.hardware, size = self.frozen.hardware, self.settings.features
        first, last = (self.frozen.encoder.widths[stage] for stage in STAGES)
        random = np.random.RandomState(self.seed)
        projection = random.randn(2 * last + first, size) / np.sqrt(3)
        bias = 0.5 * random.randn(size)
        projection[:, 0], bias[0] = 0, 1
        self.projection, self.bias = (
            torch.from_numpy(LEVELS * array).to(self.hardware.device, self.hardware.dtype)
            for array in (projection, bias)
        )
        self.gram, self.targets = torch.zeros(size, size), torch.zeros(size, groups[-1].stop)
        self.weights = torch.zeros(size, 1, device=self.hardware.device)
        self.validation: dict[Photo, torch.Tensor] = {}
        """The encoder never changes, so it reads each validation image once."""

    @torch.no_grad()
    def learn(self, step: int, photos: Sequence[Photo], report: Report) -> None:
        ranks, new = Ranks.current(), self.groups[step]
        sums = torch.zeros(len(self.gram), len(self.gram) + new.stop, dtype=torch.double, device=self.hardware.device)
        waiting: list[tuple[torch.Tensor, torch.Tensor]] = []
        for index in (own := ranks.share(range(len(photos)))):
            report(index / len(photos))
            waiting.append(self._samples(photos[index], new, np.random.default_rng([self.seed, step, index])))
            if index == own[-1] or sum(len(levels) for levels, _ in waiting) >= ROWS_AT_ONCE:
                levels, targets = map(torch.cat, zip(*waiting, strict=True))
                sums += torch.cat([gram(levels).double(), (targets.T @ levels.float()).T.double()], dim=1)
                waiting.clear()
        products, targets = ranks.sum(sums).float().cpu().tensor_split([len(self.gram)], dim=1)
        self.gram += products / LEVELS**2
        self.targets[:, : new.stop] += targets / LEVELS
        self._solve(step)

    @torch.no_grad()
    def predict(self, photo: Photo, image: Image.Image) -> torch.Tensor:
        if photo not in self.validation:
            self.validation[photo] = self._encode(image)
        cells = self.validation[photo]
        scores = self._levels(cells).float() @ self.weights
        classes = ((scores - scores.amax(1, keepdim=True)).amax(0) > -CONTENDING).nonzero()[:, 0]
        rows, columns = cells.shape[:2]
        guide = standardise(image.resize((columns * CELL // 2, rows * CELL // 2), Image.Resampling.BILINEAR))
        maps = resize(scores[:, classes].T.reshape(1, -1, rows, columns), guide.shape[1:])
        maps = follow_edges(maps, guide[None].to(maps.device), self.settings.edge_rounds)
        return classes[resize(maps, image.size[::-1])[0].max(0).indices]

    def state(self) -> Tensors:
        return {f"{MEMORY}gram": self.gram[self._upper()], f"{MEMORY}targets": self.targets}

    def restore(self, step: int, state: Tensors) -> None:
        self.gram[self._upper()], self.targets = state[f"{MEMORY}gram"], state[f"{MEMORY}targets"].clone()
        self._solve(step)

    def _upper(self) -> torch.Tensor:
        return torch.ones_like(self.gram, dtype=torch.bool).triu()

    def _solve(self, step: int) -> None:
        moments = Moments.of((), self.gram.numpy(), self.targets[:, : self.groups[step].stop].numpy())
        weights = torch.from_numpy(moments.solve(self.settings.ridge) / LEVELS)
        self.weights = weights.to(self.hardware.device, torch.float32)

    def _encode(self, image: Image.Image) -> torch.Tensor:
        """(row, column, channel): two stages' unit vectors, and the mean of the cells that resemble this one."""
        width, height = (CELL * max(1, round(n * self.settings.long_side / max(image.size) / CELL)) for n in image.size)
        images = standardise(image.resize((width, height), Image.Resampling.BICUBIC))[None]
        stages = self.frozen.encoder(images.to(self.hardware.device, self.hardware.dtype))
        first, last = (resize(stages[stage].float(), (height // CELL, width // CELL))[0] for stage in STAGES)
        first, last = (functional.normalize(maps.flatten(1).T, dim=1) for maps in (first, last))
        context = functional.normalize((last @ last.T / CONTEXT_TEMPERATURE).softmax(1) @ last, dim=1)
        return torch.cat([first, last, context], dim=1).unflatten(0, (height // CELL, -1)).to(self.hardware.dtype)

    def _levels(self, cells: torch.Tensor) -> torch.Tensor:
        """LEVELS·φ by cell, in whole numbers."""
        return torch.addmm(self.bias, cells.flatten(0, 1), self.projection).clamp_(0, 127).round_()

    def _samples(self, photo: Photo, new: range, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Levels, and each class's share of the cell, for a sample that favours the smaller classes."""
        image, label = photo.read()
        levels = self._levels(cells := self._encode(image))
        shares = _cell_shares(label, new, cells.shape[:2])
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
