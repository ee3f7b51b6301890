"""The frozen public encoder on its device, which all `branch` and `moments` steps share."""

import torch

from medcss.config import Config
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, encoder_input
from medcss.models.random_features import RandomFeatures
from medcss.preprocessing.case import CONTEXT, POSITIONS, colour_channels, input_channels
from medcss.preprocessing.plan import Plan, Preprocessing


class FrozenEncoder:
    def __init__(self, config: Config) -> None:
        self.hardware = Hardware.of(config)
        self.encoder = load_encoder(config.model, config.weights)
        self.encoder.freeze(self.hardware.dtype)
        self.hardware.place(self.encoder)
        self._features: dict[int, RandomFeatures] = {}

    @torch.no_grad()
    def encode(self, images: torch.Tensor, view: Preprocessing) -> list[torch.Tensor]:
        with self.hardware.autocast():
            return self.encoder(encoder_input(images, colour_channels(view), view.zoom))

    def random_features(self, view: Preprocessing) -> RandomFeatures:
        if view.channels not in self._features:
            intensities = view.channels * len(CONTEXT)
            self._features[view.channels] = RandomFeatures(self.encoder.widths, intensities, POSITIONS, self.hardware)
        return self._features[view.channels]


def network_inputs(plan: Plan) -> Inputs:
    return Inputs(input_channels(plan.view), colour_channels(plan.view), plan.view.zoom, plan.patch, plan.view.height)
