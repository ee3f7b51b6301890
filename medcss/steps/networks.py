"""From a decoder's record and weights to its network, and to what predicts with that."""

from collections.abc import Sequence
from functools import partial

import torch

from medcss.inference.slices import SlicePredictor
from medcss.methods.branch import Branch
from medcss.models.encoder import fold_norms
from medcss.models.frozen_encoder import network_inputs
from medcss.models.network import Network, Weights
from medcss.steps.models import ModelCache
from medcss.store.schema import DecoderRecord
from medcss.training.merging import grams_in


def output_names(decoder: DecoderRecord) -> list[str]:
    """A name for each output. That of a removed structure is one that no real structure has."""
    return [name or f"\0{number}" for number, name in enumerate(decoder.outputs)]


def untrained_network(models: ModelCache, decoder: DecoderRecord, heads: Sequence[int]) -> Network:
    inputs = network_inputs(decoder.plan)
    return Network(models.frozen.encoder, decoder.model, inputs, heads, exclusive=decoder.plan.exclusive)


def trained_network(models: ModelCache, decoder: DecoderRecord, weights: Weights) -> Network:
    frozen, grams = models.frozen.encoder.state_dict(prefix="encoder."), grams_in(weights)
    with torch.random.fork_rng(devices=[]):
        network = untrained_network(models, decoder, [len(decoder.outputs)])
    network.load_state_dict(
        frozen | {name: torch.tensor(array) for name, array in weights.items() if name not in grams}
    )
    return models.hardware.place(network).eval()


def slice_predictor(models: ModelCache, decoder: DecoderRecord, weights: Weights) -> SlicePredictor:
    network, plan = trained_network(models, decoder, weights), decoder.plan
    fold_norms(network.decoder)
    predict = partial(Branch.predict, models.hardware.place(network))
    return SlicePredictor(output_names(decoder), predict, plan.stride, plan.planes, plan.organs)
