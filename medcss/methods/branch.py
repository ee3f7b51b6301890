"""A decoder for each step, on the frozen public encoder. Steps share no weight, so none can harm another."""

import torch
from torch.nn import functional

from medcss.methods.base import Method
from medcss.methods.batch import Batch
from medcss.methods.losses import bce, gated_crf, marginal_cross_entropy, soft_dice
from medcss.models.network import Network

SHARPENING = 4.0
"""Where exclusive structures meet, none may reach a half. So they share their total by logits sharpened this much."""
CRF_WEIGHT = 0.5
LEAST_AREA = 100
"""In pixels. As in Dice, a border's cost is taken relative to the structure's area, which a batch may lack."""


class Branch(Method):
    recordable = True

    @classmethod
    def probabilities(cls, network: Network, logits: torch.Tensor) -> torch.Tensor:
        if not network.exclusive:
            return logits.sigmoid()
        return logits.logsumexp(1, keepdim=True).sigmoid() * (SHARPENING * logits).softmax(1)

    def loss(self, batch: Batch) -> torch.Tensor:
        logits, known = self.network(batch.images).logits, batch.known
        if not self.network.exclusive:
            return (bce(logits, batch.targets, known) + self._overlap(logits.sigmoid(), batch, known)).mean()
        log_p = functional.pad(logits, (0, 0, 0, 0, 1, 0)).log_softmax(1)
        # Of many structures, most are not in a batch, and their Dice would only reward finding nothing.
        present = (batch.targets * known).sum((0, 2, 3)) > 0
        overlap = (self._overlap(log_p[:, 1:].exp(), batch, known) * present).sum() / present.sum().clamp_min(1)
        return marginal_cross_entropy(log_p, batch.targets, known) + overlap

    def _overlap(self, probabilities: torch.Tensor, batch: Batch, known: torch.Tensor) -> torch.Tensor:
        """Each class's Dice loss and, between scribbles, the cost of its borders."""
        missed = soft_dice(probabilities, batch.targets, known)
        loss = self.config.training.dice_weight * missed
        if not self.task.edge_inputs:
            return loss
        intensities = torch.stack([batch.images[:, channel] for channel in self.task.edge_inputs], dim=1)
        borders = gated_crf(probabilities, intensities, batch.annotated * (1 - batch.valid))
        # An empty mask has no border, so borders count only as far as the strokes themselves are found.
        found = (1 - missed.detach()) ** 4
        return loss + CRF_WEIGHT * found * borders / (batch.targets.sum((0, 2, 3)) + LEAST_AREA)
