"""A method that trains networks, on photographs: one shared network, or a decoder for each step."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from medcss.memory.statistics import Statistics
from medcss.methods.base import Task
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.features import CELL, CellNetwork, PhotoEncoder
from medcss.protocols.loader import Crops, Loader
from medcss.protocols.settings import Experiment
from medcss.protocols.study import MEMORY, Report, Tensors, as_statistics, as_tensor
from medcss.training.distributed import Ranks
from medcss.training.loop import Duration, prepare, train


class Trained:
    """With a `frozen` encoder, the networks take its cells. Without one, they take pixels, and train their own."""

    def __init__(
        self, experiment: Experiment, groups: Sequence[range], frozen: PhotoEncoder | None, *, overlapped: bool
    ) -> None:
        self.experiment, self.groups, self.frozen, self.overlapped = experiment, groups, frozen, overlapped
        self.method, self.hardware = METHODS[experiment.method], Hardware.of(experiment)
        self.shared = experiment.kind.trains_encoder
        self.networks: list[Network] = []
        self.memory = Statistics()

    def learn(self, step: int, crops: Crops, report: Report) -> None:
        experiment, new = self.experiment, self.groups[step]
        loader = Loader(crops, new, experiment, self.hardware.device)
        old = [*map(str, range(1, new.start))] if self.shared else []
        task = Task(experiment, self.hardware, [*map(str, new)], loader.epoch, old, self.memory, self.overlapped)
        method = prepare(self.method(self._network(step), task))
        train(method, loader, Duration(experiment.updates(step, len(crops.photos))), report)
        if Ranks.current().first:
            memory = method.remember()
            seen = {name: prototype for name, prototype in memory.prototypes.items() if prototype.count}
            # Rounded as in a checkpoint, so that a resumed run equals one that was never stopped.
            self.memory = as_statistics(as_tensor(replace(memory, prototypes=seen)))

    @torch.no_grad()
    def scores(self, inputs: torch.Tensor) -> torch.Tensor:
        """(1, background and classes, h, w) for one (H, W, channel) input: a half, then each class's probability."""
        images = inputs[None].movedim(-1, 1).to(self.hardware.device)
        with self.hardware.autocast():
            stages = self.networks[0].encode(images)
            logits = [network(images, stages).logits for network in self.networks]
        probabilities = torch.cat(list(map(self.method.probabilities, self.networks, logits)), dim=1)
        return functional.pad(probabilities, (0, 0, 0, 0, 1, 0), value=0.5)

    def state(self) -> Tensors:
        return self._modules().state_dict() | {MEMORY: as_tensor(self.memory)}

    def restore(self, step: int, state: Tensors) -> None:
        self.networks = []
        for earlier in range(step + 1):
            network = self._network(earlier)
            self.method.grow(network, len(self.groups[earlier]))
            self.hardware.place(network).eval()
        self._modules().load_state_dict({name: t for name, t in state.items() if not name.startswith(MEMORY)})
        self.memory = as_statistics(state[MEMORY])

    def _network(self, step: int) -> Network:
        """The network to which `step` adds its head."""
        if step == 0 or not self.shared:
            self.networks.append(self.hardware.place(self._new_network()))
        return self.networks[-1]

    def _new_network(self) -> Network:
        model, crop = self.experiment.model, self.experiment.photos.crop
        if self.frozen:
            return CellNetwork(self.frozen.widths, model, crop // CELL)
        return Network(load_encoder(model, self.experiment.weights), model, Inputs(3, (0, 1, 2), 1, (crop, crop)))

    def _modules(self) -> nn.Module:
        return self.networks[0] if self.shared else nn.ModuleList(self.networks)
