"""MiB (Cermelli et al., CVPR 2020): a step's background may hold old classes, and the teacher's may hold new ones."""

import torch

from medcss.methods.baselines import settings_of
from medcss.methods.batch import Batch
from medcss.methods.finetune import FineTuning, pixel_mean
from medcss.methods.softmax import new_class_ce, unbiased_background_ce
from medcss.models.network import Output


def unbiased_distillation(log_p: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W): −(1/K_old) Σ q_k log p_k, with the new classes' probability added to the background's."""
    background, old, new = log_p.tensor_split([1, teacher.shape[1]], dim=1)
    background = torch.cat([background, new], dim=1).logsumexp(1, keepdim=True)
    return -(teacher.softmax(1) * torch.cat([background, old], dim=1)).mean(1, keepdim=True)


class Mib(FineTuning):
    inherits_background = True

    def later_loss(self, log_p: torch.Tensor, batch: Batch, output: Output) -> torch.Tensor:
        unbiased_ce = new_class_ce(log_p, batch) + unbiased_background_ce(log_p, batch)
        distilled = unbiased_distillation(log_p, self.teach(batch).logits)
        return pixel_mean(unbiased_ce + settings_of(self.config).mib_weight * distilled, batch)
