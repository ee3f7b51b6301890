"""A decoder for each step, on the frozen public encoder. Nothing is shared, so nothing can be forgotten."""

import torch

from medcss.methods.base import Method
from medcss.methods.batch import Batch
from medcss.methods.losses import bce, soft_dice


class Branch(Method):
    recordable = True

    def loss(self, batch: Batch) -> torch.Tensor:
        logits, known = self.network(batch.images).logits, batch.known
        dice = soft_dice(logits.sigmoid(), batch.targets, known)
        return (bce(logits, batch.targets, known) + self.config.training.dice_weight * dice).mean()
