"""Estimate, on a CPU, the least GPU memory that each paper preset needs in bf16.

    python benchmarks/paper_memory.py

It counts the weights, their gradients, the optimiser's state and the tensors kept for the backward pass. Those grow
with the pixels of a batch, so two small batches are measured, and the line through them is read at the preset's.
Temporary tensors, cuDNN's workspaces and CUDA's own context come on top.
"""

import itertools
from dataclasses import replace

import torch

from medcss.memory.statistics import Statistics
from medcss.methods.base import Task
from medcss.methods.batch import Batch
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.settings import load_experiment
from medcss.training.loop import prepare

PROTOCOLS = {"voc": (15, 5), "ade": (100, 50)}
SIDES = (64, 128)
IMAGES = 2
HARDWARE = Hardware(torch.device("cpu"), torch.bfloat16)


def random_batch(classes: int, side: int) -> Batch:
    labels = torch.randint(classes + 1, (IMAGES, 1, side, side))
    targets = (labels == torch.arange(1, classes + 1)[:, None, None]).float()
    ones = torch.ones(IMAGES, classes, 1, 1), torch.ones(IMAGES, 1, side, side)
    return Batch(torch.randn(IMAGES, 3, side, side), targets, *ones)


def saved_bytes(method, side: int) -> int:
    """Of the tensors that one loss keeps for its backward pass."""
    storages = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor), HARDWARE.autocast():
        method.loss(random_batch(len(method.task.new), side))
    return sum(storage.nbytes() for storage in storages.values())


def gib_by_step(name: str, dataset: str) -> list[float]:
    config = load_experiment(dataset, name, "paper", None, None, {})
    network = Network(load_encoder(config.model, "random"), config.model, Inputs(3, (0, 1, 2), 1, (SIDES[1],) * 2))
    pixels = config.photos.batch // config.training.accumulate * config.photos.crop**2
    old, memory, estimates = [], Statistics(), []
    for classes in PROTOCOLS[dataset]:
        new, epoch = [str(len(old) + n) for n in range(classes)], [random_batch(classes, SIDES[0])]
        method = prepare(METHODS[name](network, Task(config, HARDWARE, new, epoch.__iter__, old, memory)))
        if not old:  # Random labels leave some classes without a cell, so all take the same prototype.
            learned = method.remember()
            seen = [prototype for prototype in learned.prototypes.values() if prototype.count]
            memory, old = replace(learned, prototypes=dict.fromkeys(new, seen[0]) if seen else {}), new
        trained = sum(parameter.nbytes for group in method.start_training() for parameter in group["params"])
        weights = sum(parameter.nbytes for parameter in network.parameters()) * (2 if method.teacher else 1)
        fixed = weights + trained * (2 if config.training.optimiser == "sgd" else 3)
        small, large = (saved_bytes(method, side) for side in SIDES)
        slope = (large - small) / (IMAGES * (SIDES[1] ** 2 - SIDES[0] ** 2))
        estimates.append((fixed + large + slope * (pixels - IMAGES * SIDES[1] ** 2)) / 2**30)
    return estimates


print("| method | data set | GiB, first step | GiB, second step |\n|---|---|---:|---:|")
for name, dataset in itertools.product(("star", "dkd", "ssul", "mib", "plop", "pmcd"), PROTOCOLS):
    print(f"| {name} | {dataset} |", " | ".join(f"{gib:.0f}" for gib in gib_by_step(name, dataset)), "|", flush=True)
