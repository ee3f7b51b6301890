"""Learning without Forgetting (Li and Hoiem), as MiB's authors apply it to segmentation."""

import torch

from medcss.methods.baselines import settings_of
from medcss.methods.batch import Batch
from medcss.methods.finetune import FineTuning, pixel_mean
from medcss.models.network import Output


def knowledge_distillation(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W): −(1/K_old) Σ q_k log p̃_k, where p̃ is the softmax of the student's old channels alone."""
    return -(teacher.softmax(1) * student[:, : teacher.shape[1]].log_softmax(1)).mean(1, keepdim=True)


class Lwf(FineTuning):
    def later_loss(self, log_p: torch.Tensor, batch: Batch, output: Output) -> torch.Tensor:
        distilled = pixel_mean(knowledge_distillation(log_p, self.teach(batch).logits), batch)
        return self.plain_loss(log_p, batch) + settings_of(self.config).lwf_weight * distilled
