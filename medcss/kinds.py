"""The kinds of step, as far as the store, the audit and bundles must know them. `medcss.steps` fits and loads them."""

from dataclasses import dataclass
from typing import Literal

Learned = Literal["prototypes", "moments", "weights"]


@dataclass(frozen=True)
class StepKind:
    module: str
    """The module of `medcss.steps` that has its `fit` and `load`."""
    stores: tuple[Learned, ...]
    """What it keeps of its patients."""
    trains_encoder: bool = False
    """If so, all steps of the site train one network, so even a step's statistics derive from all earlier patients."""


DECODER = StepKind("decoder", ("prototypes", "moments", "weights"))
MOMENTS = StepKind("moments", ("prototypes", "moments"))
SHARED = StepKind("shared", ("prototypes", "weights"), trains_encoder=True)

SITE_METHODS = {"branch": DECODER, "moments": MOMENTS, "star": SHARED, "pmcd": SHARED}


def kind_of(method: str) -> StepKind:
    """The benchmarks' baselines, which no site may choose, all train one shared network."""
    return SITE_METHODS.get(method, SHARED)
