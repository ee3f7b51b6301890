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
        logits, known, weight = self.network(batch.images).logits, batch.known, self.config.training.dice_weight
        if not self.network.exclusive:
            found = logits.sigmoid()
            overlap = weight * soft_dice(found, batch.targets, known) + self._between_scribbles(found, batch)
            return (bce(logits, batch.targets, known) + overlap).mean()
        log_p = functional.pad(logits, (0, 0, 0, 0, 1, 0)).log_softmax(1)
        found = log_p[:, 1:].exp()
        overlap = weight * soft_dice(found, batch.targets, known) + self._between_scribbles(found, batch)
        # Of many structures, most are not in a batch, and their Dice would only reward finding nothing.
        present = (batch.targets * known).sum((0, 2, 3)) > 0
        overlap = (overlap * present).sum() / present.sum().clamp_min(1)
        return marginal_cross_entropy(log_p, batch.targets, known) + overlap

    def _between_scribbles(self, probabilities: torch.Tensor, batch: Batch) -> torch.Tensor | float:
        if not self.task.edge_inputs:
            return 0.0
        intensities = torch.stack([batch.images[:, channel] for channel in self.task.edge_inputs], dim=1)
        borders = gated_crf(probabilities, intensities, batch.annotated * (1 - batch.valid))
        return CRF_WEIGHT * borders / (batch.targets.sum((0, 2, 3)) + LEAST_AREA)
