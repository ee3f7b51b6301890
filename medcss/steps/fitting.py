"""From a data set to a fitted step."""

import torch

from medcss.errors import TrainingError, out_of_memory_as
from medcss.steps.cohort import Cohort, Request
from medcss.steps.distilling import distillation
from medcss.steps.loading import module_of
from medcss.steps.step import FittedStep


def fit_step(request: Request) -> FittedStep | None:
    """Learn the data set's structures or, if it has no cases, distil them from the earlier steps.

    Under `torchrun`, ranks other than the first only train, and return None.
    """
    too_large = TrainingError(
        "out of memory, so nothing was stored. In the config, lower plan.batch or plan.patch, or raise plan.pixel_mm."
    )
    with out_of_memory_as(too_large), torch.random.fork_rng(devices=[]):
        torch.manual_seed(request.seed)
        return module_of(request.config.kind).fit(Cohort(request if request.dataset.cases else distillation(request)))
