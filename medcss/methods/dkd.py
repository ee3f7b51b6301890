"""DKD (Baek et al., NeurIPS 2022): distil each old logit, and its positive and negative parts apart."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from medcss.methods.base import Method, Task
from medcss.methods.baselines import settings_of
from medcss.methods.batch import Batch
from medcss.methods.initialisation import kaiming_init
from medcss.methods.losses import bce, soft_dice
from medcss.models.network import Network


def soft_bce(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Binary cross-entropy against the teacher's probabilities, averaged over pixels and summed over classes."""
    return bce(student.float(), teacher.float().sigmoid(), student.new_ones(())).sum()


def reasoning_scores(features: torch.Tensor, heads: Iterable[nn.Module]) -> torch.Tensor:
    """z⁺ of every class, then z⁻: the logit's sums over positive and over negative weights. Features are never < 0."""
    weights = torch.cat([head.get_parameter("weight") for head in heads])
    return functional.conv2d(features, torch.cat([weights.clamp_min(0), weights.clamp_max(0)]))


class Dkd(Method):
    """An auxiliary head learns that everything seen so far is negative. Each new head starts as its copy."""

    def __init__(self, network: Network, task: Task) -> None:
        super().__init__(network, task)
        if settings_of(self.config).dkd_kaiming_init and not self.teacher:
            kaiming_init(network.decoder, network.heads, network.get_submodule("auxiliary"))

    @classmethod
    @torch.no_grad()
    def grow(cls, network: Network, classes: int) -> None:
        head = network.add_head(classes)
        if len(network.heads) == 1:
            network.auxiliary = nn.Conv2d(head.in_channels, 1, 1).to(head.weight.device)
        else:
            for name, parameter in head.named_parameters():
                parameter.copy_(network.get_parameter(f"auxiliary.{name}"))

    def start_training(self) -> list[dict[str, Any]]:
        groups = super().start_training()
        groups[-1]["params"] += self.network.get_submodule("auxiliary").parameters()
        return [group | {"weight_decay": 0.0} for group in groups] if self.teacher else groups

    def loss(self, batch: Batch) -> torch.Tensor:
        settings, output = settings_of(self.config), self.network(batch.images)
        old, new = output.logits.tensor_split([len(self.task.old)], dim=1)
        positive_weight = settings.dkd_positive_weight if self.teacher else settings.dkd_first_positive_weight
        total = bce(new, batch.targets, batch.known, positive_weight).sum()
        total = total + functional.softplus(self.network.get_submodule("auxiliary")(output.features.detach())).mean()
        if weight := self.config.training.dice_weight:
            total = total + weight * soft_dice(new.sigmoid(), batch.targets, batch.known).sum()
        if not self.teacher:
            return total
        taught = self.teach(batch)
        parts = reasoning_scores(output.features, self.network.heads[:-1])
        decomposed = soft_bce(parts, reasoning_scores(taught.features, self.teacher.heads))
        return total + settings.dkd_weight * (soft_bce(old, taught.logits) + decomposed)
