"""On a GPU: each method against the CPU, and training speed against a plain eager fp16 loop and nnU-Net's 2d trainer.

`--device cpu --shrink 8` only shows that the script runs.
"""

import copy
import itertools
import shutil
import time
from pathlib import Path

import numpy as np
import torch
from common import STEPS, parser, print_table
from peer import Peer

from medcss import Site
from medcss.config import SITE_METHODS
from medcss.data.batch import Batch
from medcss.engine.loop import Budget, train
from medcss.io.phantom import patient, write_cohort
from medcss.methods.base import Lesson
from medcss.methods.star import Star
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.settings import load_experiment

arguments = parser(__doc__)
arguments.add_argument("--python", type=Path, help="of the peers' environment; without it, nnU-Net is left out")
arguments.add_argument("--device", default="cuda")
arguments.add_argument("--shrink", type=int, default=1, help="divide sizes and iterations by this")
options = arguments.parse_args()
shutil.rmtree(work := options.work / "gpu", ignore_errors=True)
work.mkdir(parents=True)


def new_site(name: str, method: str, device: str) -> Site:
    (config := work / f"{name}.toml").write_text(f'device = "{device}"')
    return Site.create(work / name, method=method, config=config)


def agreement(method: str) -> tuple[str, ...]:
    """Two steps on the device. The same site then segments a new patient there, and on the CPU."""
    site, (image, truth) = new_site(method, method, options.device), patient(0)
    for n, names in enumerate(("liver", "right_kidney,left_kidney")):
        cohort = write_cohort(work / f"step{n}.json", range(10 * n + 1, 10 * n + 7))
        site.add(cohort, names, iterations=300 // options.shrink)
    there = site.segment(image).masks
    (config := site.store.path / "config.toml").write_text(config.read_text().replace(f'"{options.device}"', '"cpu"'))
    here = Site.open(site.store.path).segment(image).masks

    def dice(a: np.ndarray, b: np.ndarray) -> float:
        return (2 * (a & b).sum() + 1) / (a.sum() + b.sum() + 1)

    accuracy = np.mean([dice(there[name].full(), truth[name]) for name in there])
    return method, f"{accuracy:.3f}", f"{min(dice(there[name].full(), here[name].full()) for name in there):.4f}"


def star_step() -> tuple[Star, Batch]:
    """STAR's second step of VOC 15-1, as the paper's preset has it, with random weights and one random batch."""
    config = load_experiment("voc", "star", "paper", None, None, {"device": options.device, "weights": "random"})
    hardware, side, count = Hardware.of(config), 512 // options.shrink, max(24 // options.shrink, 2)
    network = Network(load_encoder(config.model, "random"), config.model, Inputs(3, (0, 1, 2), 1, (side, side)))
    hardware.place(network)

    def begin(names: list[str], **earlier: object) -> tuple[Star, Batch]:
        targets = (torch.rand(count, len(names), side, side) < 0.5 / len(names)).float()
        ones = torch.ones(count, len(names), 1, 1), torch.ones(count, 1, side, side)
        batch = Batch(torch.randn(count, 3, side, side), targets, *ones).to(hardware.device)
        method = Star(network, Lesson(config, hardware, names, lambda: iter([batch]), **earlier))
        hardware.place(network)
        method.prepare()
        return method, batch

    first, _ = begin(old := [str(n) for n in range(15)])
    return begin(["15"], old=old, memory=first.remember())


def plain_loop(method: Star, batch: Batch, iterations: int) -> None:
    """The usual recipe: NCHW weights, fp16 under a gradient scaler, and the loss read at every step."""
    for network in (method.network, method.teacher):
        network.to(memory_format=torch.contiguous_format)
    optimiser = torch.optim.SGD(method.start_training(), momentum=0.9, nesterov=True)
    scaler, kind = torch.amp.GradScaler(enabled=options.device != "cpu"), torch.device(options.device).type
    for _ in range(iterations):
        with torch.autocast(kind, torch.float16, enabled=kind != "cpu"):
            loss = method.loss(batch)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        loss.item()


def our_loop(method: Star, batch: Batch, iterations: int) -> None:
    """It ends by reading the loss, so the GPU's work is done when it returns."""
    train(method, itertools.repeat(batch), Budget(iterations), lambda spent: None)


def star_speed() -> list[tuple[str, float, float]]:
    (method, batch), iterations, rows = star_step(), 60 // options.shrink, []
    for name, loop in (("STAR, medcss", our_loop), ("STAR, plain eager fp16", plain_loop)):
        loop(fresh := copy.deepcopy(method), batch, 5)
        started = time.monotonic()
        loop(fresh, batch, iterations)
        rows.append((name, iterations * len(batch.images) / (time.monotonic() - started), batch.valid[0].numel()))
    return rows


def scan_speed() -> list[tuple[str, float, float]]:
    """On real scans, sampling and augmentation included."""
    datalist, names, ticks = options.data / "abdomen_mr/step1.json", STEPS["abdomen_mr"][1], []
    plan = (
        new_site("abdomen", "branch", options.device)
        .add(
            datalist,
            names,
            iterations=600 // options.shrink,
            progress=lambda activity, _: ticks.append(time.monotonic()) if activity == "Training" else None,
        )
        .plan
    )
    later = ticks[len(ticks) // 2 :]
    rows = [("branch", (len(later) - 1) * plan.batch / (later[-1] - later[0]), np.prod(plan.patch))]
    if options.python:
        peer = Peer("nnU-Net", options.python, work / "nnunet")
        facts = peer.train(datalist, names.split(","), 3 / options.shrink, "--configuration", "2d")
        rows.append(("nnU-Net 2d", facts["per_second"], np.prod(facts["patch"])))
    return rows


print_table(("method", "Dice", "least Dice against the CPU's masks"), map(agreement, SITE_METHODS))
speeds = ((name, f"{rate:.0f}", f"{rate * pixels / 1e6:.1f}") for name, rate, pixels in (*star_speed(), *scan_speed()))
print_table(("training", "images a second", "megapixels a second"), speeds)
