"""A method that trains a network, on photographs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from PIL import Image
from torch import nn

from medcss.memory.statistics import Statistics
from medcss.methods.base import Task
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import Encoder, load_encoder
from medcss.models.network import Inputs, Network
from medcss.models.resizing import resize
from medcss.protocols.layouts import Photo
from medcss.protocols.loader import Loader, standardise
from medcss.protocols.settings import Experiment
from medcss.protocols.study import MEMORY, Report, Tensors, as_statistics, as_tensor
from medcss.training.distributed import Ranks
from medcss.training.loop import Duration, train


class Trained:
    def __init__(self, experiment: Experiment, groups: Sequence[range], *, overlapped: bool) -> None:
        self.experiment, self.groups, self.overlapped = experiment, groups, overlapped
        self.kind, self.hardware = METHODS[experiment.method], Hardware.of(experiment)
        self.networks: list[Network] = []
        self.memory = Statistics()

    def learn(self, step: int, photos: Sequence[Photo], report: Report) -> None:
        experiment, new = self.experiment, self.groups[step]
        loader = Loader(photos, new, experiment, step, self.hardware.device)
        old = range(1, new.start) if self.experiment.kind.trains_encoder else ()
        task = Task(
            experiment, self.hardware, [*map(str, new)], loader.epoch, [*map(str, old)], self.memory, self.overlapped
        )
        method = self.kind(self._network(step), task)
        self.hardware.place(method.network)
        with self.hardware.autocast():
            method.prepare()
        iterations = experiment.schedule.length(step, max(1, len(photos) // experiment.photos.batch))
        train(method, loader, Duration(iterations), report)
        if Ranks.current().first:
            with self.hardware.autocast():
                memory = method.remember()
            seen = {name: prototype for name, prototype in memory.prototypes.items() if prototype.count}
            # Rounded as in a checkpoint, so that a resumed run equals one that was never stopped.
            self.memory = as_statistics(as_tensor(replace(memory, prototypes=seen)))

    @torch.no_grad()
    def predict(self, photo: Photo, image: Image.Image) -> torch.Tensor:
        scale = self.experiment.photos.test_side / min(image.size)
        seen = image.resize((round(scale * image.width), round(scale * image.height)), Image.Resampling.BILINEAR)
        images = standardise(seen)[None].to(self.hardware.device)
        with self.hardware.autocast():
            stages = self.networks[0].encode(images)
            logits = [network(images, stages).logits for network in self.networks]
        probabilities = torch.cat(list(map(self.kind.probabilities, self.networks, logits)), dim=1)
        best, classes = resize(probabilities, image.size[::-1])[0].max(0)
        return (classes + 1) * (best > 0.5)

    def state(self) -> Tensors:
        return self._trained().state_dict() | {MEMORY: as_tensor(self.memory)}

    def restore(self, step: int, state: Tensors) -> None:
        self.networks = []
        for earlier in range(step + 1):
            self.kind.grow(network := self._network(earlier), len(self.groups[earlier]))
            self.hardware.place(network).eval()
        self._trained().load_state_dict({name: tensor for name, tensor in state.items() if name != MEMORY})
        self.memory = as_statistics(state[MEMORY])

    @cached_property
    def encoder(self) -> Encoder:
        encoder = load_encoder(self.experiment.model, self.experiment.weights)
        if not self.experiment.kind.trains_encoder:
            encoder.freeze(self.hardware.dtype)
        return encoder

    def _network(self, step: int) -> Network:
        """The network to which `step` adds its head."""
        if step == 0 or not self.experiment.kind.trains_encoder:
            inputs = Inputs(3, (0, 1, 2), 1, (self.experiment.photos.crop,) * 2)
            self.networks.append(self.hardware.place(Network(self.encoder, self.experiment.model, inputs)))
        return self.networks[-1]

    def _trained(self) -> nn.Module:
        if self.experiment.kind.trains_encoder:
            return self.networks[0]
        return nn.ModuleList(part for network in self.networks for part in (network.decoder, network.heads))
