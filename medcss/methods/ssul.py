"""SSUL (Cha et al., NeurIPS 2021): freeze the network, and grow each new head from the head for "unknown".

There are no saliency maps, so all background is unknown, as in the authors' ADE20K runs. Their background head then
never sees a positive, and is left out: channel 0 is "unknown".
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from medcss.methods.base import Method
from medcss.methods.batch import Batch
from medcss.methods.losses import bce, soft_dice
from medcss.methods.softmax import against_rival
from medcss.models.deeplab import conv_block
from medcss.models.network import PRIOR_LOGIT, Network

CONFIDENT = 0.7


def augmented_labels(batch: Batch, teacher: torch.Tensor | None) -> torch.Tensor:
    """(B, 1 + old + new, H, W): unlabelled pixels are unknown, unless the teacher is confident of an old class."""
    if teacher is None:
        return torch.cat([batch.unlabelled, batch.targets], dim=1)
    best, said = teacher.max(1, keepdim=True)
    old = torch.zeros_like(teacher).scatter_(1, said * (best.sigmoid() >= CONFIDENT), batch.unlabelled)
    return torch.cat([old, batch.targets], dim=1)


class Ssul(Method):
    @classmethod
    def grow(cls, network: Network, classes: int) -> None:
        """Each head has a last block of its own. The decoder's, shared and frozen, would hide the later classes."""
        if network.heads:
            unknown = network.heads[0].state_dict()
            head = _head(network.get_submodule("heads.0.0"), classes)
            head.load_state_dict({key: unknown[key].expand_as(own) for key, own in head.state_dict().items()})
            network.heads.append(head)
        else:
            network.heads.extend([_head(network.decoder.finish, count) for count in (1, classes)])
            network.decoder.finish = nn.Sequential()

    @classmethod
    def probabilities(cls, network: Network, logits: torch.Tensor) -> torch.Tensor:
        return against_rival(logits)

    def start_training(self) -> list[dict[str, Any]]:
        if not self.teacher:
            return super().start_training()
        self.network.eval().requires_grad_(False)
        # BatchNorm stays frozen even in the two heads that train.
        heads = nn.ModuleList([self.network.heads[0], self.network.heads[-1]])
        convolutions = nn.ModuleList(layer for layer in heads.modules() if isinstance(layer, nn.Conv2d))
        return [{"params": list(convolutions.requires_grad_(True).parameters()), "lr": self.config.training.later_lr}]

    def loss(self, batch: Batch) -> torch.Tensor:
        output = self.network(batch.images)
        taught = self.teach(batch, output.stages).logits if self.teacher else None
        known = functional.pad(batch.annotated, (0, 0, 0, 0, 1 + len(self.task.old), 0), value=1) * batch.valid
        total = bce(output.logits, augmented_labels(batch, taught), known).sum() / batch.valid.mean().clamp_min(1e-6)
        if weight := self.config.training.dice_weight:
            new = output.logits[:, -len(self.task.new) :].sigmoid()
            total = total + weight * soft_dice(new, batch.targets, batch.known).sum()
        return total


def _head(like: nn.Module, classes: int) -> nn.Module:
    """A new convolution block of the same shape as `like`, and a classifier."""
    kernel = like.get_parameter("0.weight")
    width, inputs = kernel.shape[:2]
    classifier = nn.Conv2d(width, classes, 1)
    nn.init.constant_(classifier.bias, PRIOR_LOGIT)  # type: ignore[arg-type]
    return nn.Sequential(conv_block(inputs, width), classifier).to(kernel.device)
