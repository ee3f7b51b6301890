"""STAR (Chen et al., NeurIPS 2023): replay old classes from their statistics, and hold their features in place.

Where the printed equations and the released code differ, this follows the code. docs/methods.md lists each case.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from medcss.memory.prototype import Prototype
from medcss.memory.statistics import Statistics
from medcss.methods.base import Method, Task
from medcss.methods.batch import Batch, sent
from medcss.methods.class_features import by_area, by_centre, class_features
from medcss.methods.initialisation import kaiming_init
from medcss.methods.losses import bce, cells, on_grid, soft_dice
from medcss.models.network import Network
from medcss.models.resizing import resize

TEACHER_LOGIT = 0.5
"""The teacher sees an old class where its raw logit, not its probability, passes this."""
BACKGROUND_PER_CLASS = 0.01
BACKGROUND_SEEN = 0.5
"""The overlapped setting's priors: the share of earlier background that each new class took, and the share of the
present background that was counted before."""


def mbce(
    image: torch.Tensor,
    replayed: torch.Tensor,
    shares: torch.Tensor,
    repeated: torch.Tensor,
    background: torch.Tensor,
    repetition: float,
) -> torch.Tensor:
    """Eq. 9, Σ_c (ℓ_img + w_rep·ℓ_rep + w_bg·ℓ_bg) / (1 + w_rep + w_bg), in sums, so that empty sets need no care.

    `image` is ℓ_img by class. `replayed` (n, class) and `repeated` (B, class, h, w) are the new heads' logits for the
    replayed samples, which count for `shares` each, and for the feature cells, of which `background` marks those to
    repeat.
    """
    count = repeated[:, 0].numel()
    negatives = (functional.softplus(replayed) * shares[:, None]).sum(0)
    negatives = negatives + repetition * (functional.softplus(repeated) * background).sum((0, 2, 3))
    weight = shares.sum() + repetition * background.sum((0, 2, 3))
    return ((image * count + negatives) / (count + weight)).sum()


def ocfm(features: torch.Tensor, teacher: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Eq. 10-11, old-class feature maintaining: the mean squared drift within `mask`, or 0 if that is empty."""
    drift = (features - teacher).square().mean(1, keepdim=True)
    return (drift * mask).sum() / mask.sum().clamp_min(1e-6)


def sad(features: torch.Tensor, targets: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Eq. 12, similarity-aware discrimination, with the reciprocal of each new centre's distance to its nearest
    old prototype. A class that the batch lacks adds a constant 1."""
    centres = functional.normalize(cells(targets).T @ functional.normalize(cells(features), dim=1), dim=1)
    distances = torch.linalg.vector_norm(centres[:, None] - old, dim=2)
    return distances.amin(1).clamp_min(1e-3).reciprocal().mean()


@dataclass(frozen=True)
class Counts:
    """Feature cells an epoch, by old class and for the background."""

    classes: Mapping[str, float]
    background: float


def correct_counts(stored: Counts, seen: Counts, new: int, *, overlapped: bool) -> tuple[Counts, Counts]:
    """What to make up for in each epoch, and what to store, given what the teacher has `seen` in the new data."""
    if not overlapped:
        pooled = {name: count + seen.classes[name] for name, count in stored.classes.items()}
        return stored, Counts(pooled, stored.background + seen.background)
    background = stored.background * (1 - BACKGROUND_PER_CLASS * new)
    missing = {name: max(0.0, count - seen.classes[name]) for name, count in stored.classes.items()}
    return (
        Counts(missing, max(0.0, background - BACKGROUND_SEEN * seen.background)),
        Counts(stored.classes, background + (1 - BACKGROUND_SEEN) * seen.background),
    )


@dataclass(frozen=True)
class Replay:
    """Eq. 7: features drawn around old prototypes, with a length drawn for each channel. A row is one sample."""

    shares: torch.Tensor
    """What each counts for. A lesion of a quarter of a cell an iteration has one sample, which counts for that."""
    directions: torch.Tensor
    spreads: torch.Tensor
    norms: torch.Tensor
    """(sample, 2): mean and standard deviation."""
    class_directions: torch.Tensor
    """A row for each old class, whether it is replayed or not."""

    @classmethod
    def of(cls, prototypes: Mapping[str, Prototype], rates: Mapping[str, float], device: torch.device) -> Self:
        """`rates` are cells an iteration."""
        samples = [math.ceil(rates[name]) for name in prototypes]
        directions = [p.direction for p in prototypes.values()]

        def rows(by_class: list) -> torch.Tensor:
            return sent(np.repeat(by_class, samples, axis=0), device)

        return cls(
            rows([rates[name] / max(count, 1) for name, count in zip(prototypes, samples, strict=True)]),
            rows(directions),
            rows([p.spread for p in prototypes.values()]),
            rows([[p.norm_mean, p.norm_std] for p in prototypes.values()]),
            sent(np.array(directions), device),
        )

    def draw(self) -> torch.Tensor:
        mean, deviation = self.norms.split(1, dim=1)
        length = mean + deviation * torch.randn_like(self.directions)
        return (self.directions + self.spreads * torch.randn_like(self.directions)) * length


class Star(Method):
    recordable = True
    replay: Replay
    repetition: float
    batch_size: float
    """The mean size of the batches for which the replay was counted."""
    kept = Counts({}, 0)

    def __init__(self, network: Network, task: Task) -> None:
        super().__init__(network, task)
        if self.config.star.kaiming_init:
            kaiming_init(network.heads[-1], *([] if self.teacher else [network.decoder]))

    @torch.no_grad()
    def prepare(self) -> None:
        if not self.teacher:
            return
        task, settings = self.task, self.config.star
        prototypes, counts, images = task.memory.prototypes, [], 0
        for batch in task.epoch():
            images += len(batch.images)
            taught = self.teach(batch)
            classes = functional.pad(taught.logits, (0, 0, 0, 0, 0, 1), value=TEACHER_LOGIT)
            said = on_grid(classes, taught.features).argmax(1).flatten()
            unlabelled = on_grid(batch.unlabelled, taught.features).flatten()
            counts.append(said.bincount(unlabelled, minlength=len(task.old) + 1))
        *classes_seen, background = torch.stack(counts).sum(0).tolist()
        seen = Counts(dict(zip(task.old, classes_seen, strict=True)), background)
        stored = Counts({name: p.count for name, p in prototypes.items()}, task.memory.background)
        missing, self.kept = correct_counts(stored, seen, len(task.new), overlapped=task.overlapped)
        rates = {name: settings.replay * count / len(counts) for name, count in missing.classes.items()}
        self.replay = Replay.of(prototypes, rates, task.hardware.device)
        self.batch_size = images / len(counts)
        self.repetition = settings.background_repetition * missing.background / max(background, 1)

    def loss(self, batch: Batch) -> torch.Tensor:
        settings, head, output = self.config.star, self.network.heads.at(-1), self.network(batch.images)
        logits, known = resize(output.coarse[:, len(self.task.old) :], output.size), batch.known
        image = bce(logits, batch.targets, known, settings.positive_weight)
        if weight := self.config.training.dice_weight:
            image = image + weight * soft_dice(logits.sigmoid(), batch.targets, known)
        if not self.teacher:
            return image.sum()
        taught = self.teach(batch)
        features, old = output.features.float(), taught.logits.amax(1, keepdim=True) > TEACHER_LOGIT
        background = on_grid(batch.unlabelled * ~old * batch.annotated, features)
        replayed = functional.linear(self.replay.draw(), head.weight.flatten(1), head.bias).float()
        # A rank that has only a share of the batch must replay only that share.
        shares = self.replay.shares * (len(features) / self.batch_size)
        total = mbce(image, replayed, shares, head(output.features).float(), background, self.repetition)
        held = batch.unlabelled * old
        if settings.ocfm_on_spread:
            # Nothing else stops an old class from flooding the background, since no loss reads the old heads.
            held = held + (output.logits[:, : len(self.task.old)].amax(1, keepdim=True) > 0) * ~old * batch.valid
        total = total + settings.ocfm_weight * ocfm(features, taught.features.float(), resize(held, features.shape[2:]))
        with torch.autocast(features.device.type, enabled=False):
            apart = sad(features, resize(batch.targets, features.shape[2:]), self.replay.class_directions)
        return total + settings.sad_weight * apart

    def remember(self) -> Statistics:
        background = 0.0
        prototypes: dict[str, Prototype] = {}
        rule = by_centre if self.config.star.prototype_cells == "centre" else by_area
        for count, classes in class_features(self, lambda output: output.features, rule):
            background += count
            for name, found in zip(self.task.new, map(Prototype.of, classes), strict=True):
                prototypes[name] = prototypes[name] + found if name in prototypes else found
        old = {name: p.with_count(self.kept.classes[name]) for name, p in self.task.memory.prototypes.items()}
        return Statistics(old | prototypes, background=self.kept.background if self.teacher else background)
