"""A decoder for each step, on the frozen public encoder. Steps share no weight, so none can harm another."""

import torch
from torch.nn import functional

from medcss.methods.base import Method
from medcss.methods.batch import Batch
from medcss.methods.losses import bce, marginal_cross_entropy, soft_dice
from medcss.models.network import Network

SHARPENING = 4.0
"""Where exclusive structures meet, none may reach a half. So they share their total by logits sharpened this much."""


class Branch(Method):
    recordable = True

    @classmethod
    def probabilities(cls, network: Network, logits: torch.Tensor) -> torch.Tensor:
        if not network.exclusive:
            return logits.sigmoid()
        return logits.logsumexp(1, keepdim=True).sigmoid() * (SHARPENING * logits).softmax(1)

    def loss(self, batch: Batch) -> torch.Tensor:
        logits, known, weight = self.network(batch.images).logits, batch.known, self.config.training.dice_weight
        if not self.network.exclusive:
            return (
                bce(logits, batch.targets, known) + weight * soft_dice(logits.sigmoid(), batch.targets, known)
            ).mean()
        log_p = functional.pad(logits, (0, 0, 0, 0, 1, 0)).log_softmax(1)
        # Of many structures, most are not in a batch, and their Dice would only reward finding nothing.
        present = (batch.targets * known).sum((0, 2, 3)) > 0
        dice = (soft_dice(log_p[:, 1:].exp(), batch.targets, known) * present).sum() / present.sum().clamp_min(1)
        return marginal_cross_entropy(log_p, batch.targets, known) + weight * dice
