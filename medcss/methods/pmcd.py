"""PMCD (Bai et al.): distil the old model's outputs, and pull old classes' features to a memory of prototypes.

No code was released. docs/methods.md gives the reading that is taken of each ambiguity.
"""

import logging

import numpy as np
import torch
from torch.nn import functional

from medcss.memory.prototype import Prototype
from medcss.memory.statistics import Statistics
from medcss.methods.batch import Batch
from medcss.methods.class_features import class_features
from medcss.methods.losses import cells, on_grid, soft_dice
from medcss.methods.softmax import NEVER, SoftmaxMethod, new_class_ce, pool_unknown, unbiased_background_ce
from medcss.models.network import Output

log = logging.getLogger(__name__)


def distillation(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """Eq. 4 for each pixel, KL(q ‖ p), with the teacher padded by zeros, so that it also lowers the new classes."""
    log_p = (student / temperature).log_softmax(1)[:, : teacher.shape[1]]
    log_q = (teacher / temperature).log_softmax(1)
    return (log_q.exp() * (log_q - log_p)).sum(1, keepdim=True)


def prototype_contrast(
    features: torch.Tensor, members: torch.Tensor, prototypes: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Eq. 5-6, InfoNCE over cosines, averaged over the anchors. A lone prototype would make that 0: then 1 − cos.

    `members` (cell, old class) marks the anchors. Prototypes beyond the old classes are negatives, unless they are 0.
    """
    cosines = functional.normalize(features, dim=1) @ functional.normalize(prototypes, dim=1).T
    absent = functional.pad(~prototypes[members.shape[1] :].any(1), (members.shape[1], 0))
    losses = -(cosines / temperature).masked_fill(absent, NEVER).log_softmax(1) if len(prototypes) > 1 else 1 - cosines
    return (losses[:, : members.shape[1]] * members).sum() / members.sum().clamp_min(1)


def momentum_update(prototypes: torch.Tensor, sums: torch.Tensor, counts: torch.Tensor, alpha: float) -> torch.Tensor:
    """Eq. 3, for the classes that were seen."""
    moved = torch.lerp(sums / counts.clamp_min(1)[:, None], prototypes, alpha)
    return torch.where(counts[:, None] > 0, moved, prototypes)


class Pmcd(SoftmaxMethod):
    recordable = True
    checkpointed = ("prototypes", "sums", "counts")
    prototypes: torch.Tensor
    """Eq. 2: each old class's raw mean feature."""
    sums: torch.Tensor
    counts: torch.Tensor
    """The anchors of the whole phase, by class."""

    def prepare(self) -> None:
        if self.config.pmcd.nesting:
            self.learn_nesting()
        if not self.teacher:
            return
        means = [p.mean * p.norm_mean for p in map(self.task.memory.prototypes.__getitem__, self.task.old)]
        self.prototypes = torch.tensor(np.array(means), dtype=torch.float32, device=self.task.hardware.device)
        self.sums, self.counts = torch.zeros_like(self.prototypes), torch.zeros_like(self.prototypes[:, 0])
        if len(means) == 1 and self.config.pmcd.prototype_weight and not self.config.pmcd.extra_negatives:
            log.warning("with one old structure there is nothing to contrast, so PMCD's prototype loss is 1 − cos")

    def loss(self, batch: Batch) -> torch.Tensor:
        settings, output = self.config.pmcd, self.network(batch.images)
        taught = self.teach(batch).logits if self.teacher else None
        batch = self.exclusive(batch, taught)
        logits = pool_unknown(output.logits, batch.annotated)
        log_p, unlabelled = logits.log_softmax(1), batch.unlabelled

        def mean(losses: torch.Tensor, region: torch.Tensor) -> torch.Tensor:
            return losses.sum() / (region if settings.region_mean and self.teacher else batch.valid).sum().clamp_min(1)

        total = mean(new_class_ce(log_p, batch), batch.valid - unlabelled)
        if weight := self.config.training.dice_weight:
            total = total + weight * soft_dice(log_p[:, -len(self.task.new) :].exp(), batch.targets, batch.known).mean()
        if taught is None or settings.unbiased_ce:
            total = total + mean(unbiased_background_ce(log_p, batch), unlabelled)
        if taught is None:
            return total
        divergences = distillation(logits, taught, settings.kd_temperature) * unlabelled
        if settings.old_pixel_mean:
            kd = divergences.sum() / unlabelled.sum().clamp_min(1)
        else:
            kd = mean(divergences, unlabelled)
        total = total + settings.kd_weight * (settings.kd_temperature**2 if settings.kd_t_squared else 1) * kd
        if settings.prototype_weight:
            with torch.autocast(logits.device.type, enabled=False):
                total = total + settings.prototype_weight * self._contrast(self._features(output), taught, batch)
        return total

    def remember(self) -> Statistics:
        settings, means = self.config.pmcd, {}
        if self.teacher:
            if settings.prototype_update == "phase":
                self.prototypes = momentum_update(self.prototypes, self.sums, self.counts, settings.momentum)
            means = dict(zip(self.task.old, self.prototypes.cpu().numpy(), strict=True))
        batches = [[(f.sum(0), len(f)) for f in classes] for _, classes in class_features(self, self._features)]
        for name, *parts in zip(self.task.new, *batches, strict=True):
            means[name] = sum(total for total, _ in parts) / max(sum(count for _, count in parts), 1)
        return Statistics({name: Prototype.of(mean[None]) for name, mean in means.items()})

    def _features(self, output: Output) -> torch.Tensor:
        return output.features if self.config.pmcd.features == "decoder" else output.stages[-1]

    def _contrast(self, features: torch.Tensor, taught: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Anchors are the unlabelled cells in which the teacher sees an old class. They also update the memory."""
        settings, vectors = self.config.pmcd, cells(features).float()
        said = cells(on_grid(taught, features)).argmax(1, keepdim=True)
        unlabelled = cells(on_grid(batch.unlabelled, features)) > 0.5
        classes = torch.arange(taught.shape[1], device=said.device)
        background, members = (unlabelled & (said == classes)).float().tensor_split([1], dim=1)
        prototypes = self.prototypes
        if settings.extra_negatives:
            groups = torch.cat([background, cells(on_grid(batch.targets, features))], dim=1)
            prototypes = torch.cat([prototypes, groups.T @ vectors.detach()])
        loss = prototype_contrast(vectors, members, prototypes, settings.prototype_temperature)
        if settings.old_pixel_mean:
            loss = loss * members.sum() / unlabelled.sum().clamp_min(1)
        sums, counts = members.T @ vectors.detach(), members.sum(0)
        self.sums += sums
        self.counts += counts
        if settings.prototype_update == "iteration":
            self.prototypes.copy_(momentum_update(self.prototypes, sums, counts, settings.momentum))
        return loss
