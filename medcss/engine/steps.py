"""A learned step, wherever it is kept, and its network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from medcss.engine.backbone import Backbone
from medcss.engine.inference import network_inputs
from medcss.memory.statistics import Statistics
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import fold_norms, load_encoder
from medcss.models.network import Network
from medcss.privacy.schema import StepRecord

Weights = dict[str, np.ndarray]


class Step(Protocol):
    @property
    def record(self) -> StepRecord: ...

    @property
    def has_weights(self) -> bool: ...

    def statistics(self) -> Statistics: ...

    def weights(self) -> Weights: ...


@dataclass(frozen=True, eq=False)
class Learned:
    """A step in memory."""

    record: StepRecord
    remembered: Statistics
    trained: Weights

    @property
    def has_weights(self) -> bool:
        return bool(self.trained)

    def statistics(self) -> Statistics:
        return self.remembered

    def weights(self) -> Weights:
        return self.trained


def weights_of(network: Network, *, with_encoder: bool) -> Weights:
    state = network.state_dict().items()
    return {k: v.detach().cpu().numpy().copy() for k, v in state if with_encoder or not k.startswith("encoder.")}


def shared_network(steps: Sequence[Step], hardware: Hardware) -> Network:
    """The one network of a `star` or `pmcd` site, as the last of `steps` left it."""
    first = steps[0].record
    network = Network(load_encoder(first.model, "random"), first.model, network_inputs(first.plan))
    for step in steps:
        METHODS[first.method].grow(network, len(step.record.structures))
    network.load_state_dict({name: torch.tensor(array) for name, array in steps[-1].weights().items()})
    return hardware.place(network).eval()


def branch_network(step: Step, backbone: Backbone) -> Network:
    record = step.record
    network = Network(backbone.encoder, record.model, network_inputs(record.plan), [len(record.structures)])
    frozen = backbone.encoder.state_dict(prefix="encoder.")
    network.load_state_dict(frozen | {name: torch.tensor(array) for name, array in step.weights().items()})
    fold_norms(network.decoder)
    return backbone.hardware.place(network).eval()
