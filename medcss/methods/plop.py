"""PLOP (Douillard et al., CVPR 2021): label the background with the teacher, and distil pooled features."""

import math

import torch
from torch.nn import functional

from medcss.methods.baselines import settings_of
from medcss.methods.batch import Batch
from medcss.methods.finetune import FineTuning, pixel_mean
from medcss.methods.softmax import new_class_ce
from medcss.models.network import Network, Output

GRIDS = (1, 2, 4)
STAGES = 4
BINS = 100
LOWEST_THRESHOLD = 0.001


def local_pod(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """‖Φ − Φ_old‖₂, averaged over the batch. Φ holds the row and column means of the squared map in each grid cell."""
    change = student.float().square() - teacher.float().square()
    rows, columns = change.shape[2:]
    shapes = [shape for cells in GRIDS for shape in ((rows, cells), (cells, columns))]
    means = torch.cat([functional.adaptive_avg_pool2d(change, shape).flatten(1) for shape in shapes], dim=1)
    return torch.linalg.vector_norm(means, dim=1).mean()


def uncertainty(teacher: torch.Tensor, channels: int) -> torch.Tensor:
    """(B, 1, H, W): the teacher's entropy over K_old·ln K_old·ln K_all, which is how the released code scales it."""
    log_q, old = teacher.log_softmax(1), teacher.shape[1]
    return -(log_q.exp() * log_q).sum(1, keepdim=True) / (old * math.log(old) * math.log(channels))


def medians(histograms: torch.Tensor) -> torch.Tensor:
    """The median of each row's histogram over 0 to 1, taking a bin's contents as spread evenly."""
    half, below = histograms.sum(1, keepdim=True) / 2, histograms.cumsum(1) - histograms
    return ((half - below) / histograms.clamp_min(1e-9)).clamp(0, 1).mean(1)


def pseudo_label_ce(log_p: torch.Tensor, batch: Batch, said: torch.Tensor, sure: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W): ν·CE, where the background takes the label that the teacher `said` if `sure`, and else has none.

    ν is the share of each image's background that is accepted.
    """
    accepted = batch.unlabelled * sure
    share = (accepted.sum((2, 3), keepdim=True) + 1e-6) / (batch.unlabelled.sum((2, 3), keepdim=True) + 1e-6)
    return share * (new_class_ce(log_p, batch) - log_p.gather(1, said) * accepted)


class Plop(FineTuning):
    inherits_background = True
    thresholds: torch.Tensor

    @torch.no_grad()
    def prepare(self) -> None:
        if not self.teacher:
            return
        histograms = torch.zeros(1 + len(self.task.old), BINS, device=self.task.hardware.device)
        for batch in self.task.epoch():
            said, doubt = self._opinion(self.teach(batch))
            bins = said * BINS + (doubt * BINS).long().clamp_max(BINS - 1)
            histograms += bins.flatten().bincount(batch.unlabelled.flatten(), histograms.numel()).view_as(histograms)
        self.thresholds = medians(histograms).clamp_min(LOWEST_THRESHOLD)

    def later_loss(self, log_p: torch.Tensor, batch: Batch, output: Output) -> torch.Tensor:
        taught = self.teach(batch)
        said, doubt = self._opinion(taught)
        labelled = pixel_mean(pseudo_label_ce(log_p, batch, said, doubt < self.thresholds[said]), batch)
        return labelled + math.sqrt(log_p.shape[1] / len(self.task.new)) * self._pod(output, taught)

    def _opinion(self, taught: Output) -> tuple[torch.Tensor, torch.Tensor]:
        channels = taught.logits.shape[1] + len(self.task.new)
        return taught.logits.max(1, keepdim=True).indices, uncertainty(taught.logits, channels)

    def _pod(self, output: Output, taught: Output) -> torch.Tensor:
        assert self.teacher
        settings = settings_of(self.config)
        maps = [[*each.stages[-STAGES:], each.features] for each in (output, taught)]
        terms = [settings.pod_feature_weight * local_pod(*pair) for pair in zip(*maps, strict=True)]
        background, old, new = _cell_logits(self.network, output).tensor_split([1, taught.logits.shape[1]], dim=1)
        merged = torch.cat([background + new.sum(1, keepdim=True), old], dim=1)
        terms.append(settings.pod_logit_weight * local_pod(merged, _cell_logits(self.teacher, taught)))
        return torch.stack(terms).mean()


def _cell_logits(network: Network, output: Output) -> torch.Tensor:
    return torch.cat([head(output.features) for head in network.heads], dim=1)
