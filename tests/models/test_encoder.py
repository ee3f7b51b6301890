"""Loading the encoder."""

import torch

from medcss.config import Architecture
from medcss.models.encoder import load_encoder


def test_a_random_encoder_is_always_the_same_and_reseeds_nothing(monkeypatch):
    model = Architecture(encoder="resnet10t", stages=2, decoder_widths=())
    torch.manual_seed(1)
    gpu_seeds, before = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", gpu_seeds.append)
    first = load_encoder(model, "random")
    assert torch.equal(torch.get_rng_state(), before) and not gpu_seeds
    torch.rand(1)
    assert load_encoder(model, "random").digest == first.digest
