"""Fine-tuning: cross-entropy on the step's labels, in which old classes are background. It is the lower bound.

Given all classes in one step it is joint training, the upper bound. LwF, MiB and PLOP change its later steps only.
"""

import math

import torch

from medcss.methods.baselines import settings_of
from medcss.methods.batch import Batch
from medcss.methods.losses import soft_dice
from medcss.methods.softmax import SoftmaxMethod, new_class_ce, pool_unknown
from medcss.models.network import Network, Output


def cross_entropy(log_p: torch.Tensor, batch: Batch) -> torch.Tensor:
    """(B, 1, H, W): −log p_y, where y is the background wherever it is no new class."""
    return new_class_ce(log_p, batch) - log_p[:, :1] * batch.unlabelled


def pixel_mean(losses: torch.Tensor, batch: Batch) -> torch.Tensor:
    return (losses * (batch.valid > 0)).sum() / batch.valid.sum().clamp_min(1)


class FineTuning(SoftmaxMethod):
    inherits_background = False
    """Whether a new head starts from the background's, as in MiB, or at random."""

    @classmethod
    @torch.no_grad()
    def grow(cls, network: Network, classes: int) -> None:
        super().grow(network, classes)
        if len(network.heads) > 1 and not cls.inherits_background:
            network.get_parameter("heads.0.bias")[0] += math.log(classes + 1)
            del network.heads[-1]
            network.add_head(classes)

    @property
    def freezes_norms(self) -> bool:
        return super().freezes_norms and settings_of(self.config).freeze_norms

    def loss(self, batch: Batch) -> torch.Tensor:
        output, batch = self.network(batch.images), self.exclusive(batch, None)
        log_p = pool_unknown(output.logits, batch.annotated).log_softmax(1)
        total = self.later_loss(log_p, batch, output) if self.teacher else self.plain_loss(log_p, batch)
        if weight := self.config.training.dice_weight:
            new = log_p[:, -len(self.task.new) :].exp()
            total = total + weight * soft_dice(new, batch.targets, batch.known).mean()
        return total

    def plain_loss(self, log_p: torch.Tensor, batch: Batch) -> torch.Tensor:
        return pixel_mean(cross_entropy(log_p, batch), batch)

    def later_loss(self, log_p: torch.Tensor, batch: Batch, output: Output) -> torch.Tensor:
        """The loss from the second step on."""
        return self.plain_loss(log_p, batch)
