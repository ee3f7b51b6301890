"""On a GPU: each method against the CPU, and training speed against a plain fp16 loop and nnU-Net's 2d trainer."""

import itertools
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from common import STEPS, parser, print_table
from peer import Peer

from medcss import Site
from medcss.evaluation.metrics import dice
from medcss.io.volume import Mask
from medcss.kinds import SITE_METHODS
from medcss.methods.base import Task
from medcss.methods.batch import Batch
from medcss.methods.star import Star
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.phantom import patient, write_cohort
from medcss.protocols.settings import load_experiment
from medcss.training.loop import Duration, train

WARM, TIMED = 40, 160
"""Iterations of STAR before the clock starts, and after."""

arguments = parser(__doc__)
arguments.add_argument("--python", type=Path, help="of the peers' environment; without it, nnU-Net is left out")
arguments.add_argument("--minutes", type=float, default=0.5, help="that nnU-Net trains for")
arguments.add_argument("--parts", nargs="+", choices=(parts := ("agreement", "photos", "scans")), default=parts)
options = arguments.parse_args()
shutil.rmtree(work := options.work / "gpu", ignore_errors=True)
work.mkdir(parents=True)


def agreement(method: str) -> tuple[str, ...]:
    """Two steps on the GPU. The same site then segments a new patient there, and on the CPU."""
    site, (image, truth) = Site.create(work / method, method=method), patient(0)
    for n, names in enumerate(("liver", "right_kidney,left_kidney")):
        site.add(write_cohort(work / f"step{n}.json", range(10 * n + 1, 10 * n + 7)), names, iterations=300)
    there = site.segment(image).masks
    (config := site.store.path / "config.toml").write_text(config.read_text().replace('"auto"', '"cpu"', 1))
    here = Site.open(site.store.path).segment(image).masks
    accuracy = np.mean([dice(there[name], Mask.of(truth[name])) for name in there])
    return method, f"{accuracy:.3f}", f"{min(dice(there[name], here[name]) for name in there):.4f}"


def star_step(**training: bool) -> tuple[Star, Batch]:
    """STAR's second step of VOC 15-1, as the paper's preset has it, with random weights and one random batch."""
    config = load_experiment(
        "voc", "star", "paper", None, None, {"device": "cuda", "weights": "random", "training": training}
    )
    hardware, size, count = Hardware.of(config), (config.photos.crop,) * 2, config.photos.batch
    network = hardware.place(Network(load_encoder(config.model, "random"), config.model, Inputs(3, (0, 1, 2), 1, size)))

    def begin(names: list[str], **earlier: object) -> tuple[Star, Batch]:
        with hardware.device:
            targets = (torch.rand(count, len(names), *size) < 0.5 / len(names)).float()
            ones = torch.ones(count, len(names), 1, 1), torch.ones(count, 1, *size)
            batch = Batch(torch.randn(count, 3, *size), targets, *ones)
        method = Star(network, Task(config, hardware, names, lambda: iter([batch]), **earlier))
        hardware.place(network)
        method.prepare()
        return method, batch

    first, _ = begin(old := [str(n) for n in range(15)])
    return begin(["15"], old=old, memory=first.remember())


def plain_loop(method: Star, batch: Batch, tick: Callable[[], None]) -> None:
    """The usual recipe: NCHW tensors, cuDNN's autotuner, fp16 under a gradient scaler, and the loss read every step."""
    for network in (method.network, method.teacher):
        network.to(memory_format=torch.contiguous_format)
        # The network itself lays its inputs out with their channels last, and a convolution follows its input.
        for conv in (module for module in network.modules() if isinstance(module, torch.nn.Conv2d)):
            conv.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(),))
    optimiser, scaler = torch.optim.SGD(method.start_training(), momentum=0.9, nesterov=True), torch.amp.GradScaler()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(WARM + TIMED):
            with torch.autocast("cuda", torch.float16):
                loss = method.loss(batch)
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
            loss.item()
            tick()


def our_loop(method: Star, batch: Batch, tick: Callable[[], None]) -> None:
    train(method, itertools.repeat(batch), Duration(WARM + TIMED), lambda spent: tick())


class Stopwatch:
    """Ticks once an iteration, by the GPU's own clock."""

    def __init__(self) -> None:
        self.events: list[torch.cuda.Event] = []

    def tick(self) -> None:
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()

    def per_second(self, skipped: int) -> float:
        torch.cuda.synchronize()
        return 1000 * (len(self.events) - skipped) / self.events[skipped - 1].elapsed_time(self.events[-1])


def speed_row(name: str, batch: int, patch: tuple[int, int], images: float) -> tuple[object, ...]:
    return name, f"{batch} of {patch[0]} x {patch[1]}", f"{images:.0f}", f"{images * np.prod(patch) / 1e6:.1f}"


def photo_speed() -> list[tuple[object, ...]]:
    rows = []
    for name, loop, training in (
        ("STAR, plain eager fp16", plain_loop, {}),
        ("STAR, medcss", our_loop, {"cuda_graph": False}),
        ("STAR, medcss with a CUDA graph", our_loop, {"cuda_graph": True}),
        ("STAR, medcss with a CUDA graph, compiled", our_loop, {"cuda_graph": True, "compile": True}),
    ):
        (method, batch), watch, started = star_step(**training), Stopwatch(), time.monotonic()
        loop(method, batch, watch.tick)
        rate, (count, _, *patch) = watch.per_second(WARM), batch.images.shape
        print(f"{name} takes {time.monotonic() - started - (WARM + TIMED) / rate:.0f} s to reach its pace.\n")
        rows.append(speed_row(name, count, patch, rate * count))
    return rows


def scan_speed() -> list[tuple[object, ...]]:
    """On real scans, sampling and augmentation included."""
    datalist, names, rows = options.data / "head_neck/step2.json", STEPS["head_neck"][2], []
    for graph in ("false", "true"):
        (config := work / "config.toml").write_text(f"training.cuda_graph = {graph}\ntraining.held_out = 0")
        watch = Stopwatch()

        def progress(activity: str, _: float, watch: Stopwatch = watch) -> None:
            if activity == "Training":
                watch.tick()

        step = Site.create(work / f"graph-{graph}", config=config).add(
            datalist, names, iterations=1000, progress=progress
        )
        images = step.plan.batch * watch.per_second(500)
        rows.append(speed_row(f"branch, cuda_graph = {graph}", step.plan.batch, step.plan.patch, images))
    if options.python:
        peer = Peer("nnU-Net", options.python, work / "nnunet")
        facts = peer.train(datalist, names.split(","), options.minutes, "--configuration", "2d")
        rows.append(speed_row("nnU-Net 2d", facts["batch"], facts["patch"], facts["per_second"]))
    return rows


print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
if "agreement" in options.parts:
    print_table(("method", "Dice", "least Dice against the CPU's masks"), map(agreement, SITE_METHODS))
for part, speed in (("photos", photo_speed), ("scans", scan_speed)):
    if part in options.parts:
        print_table(("training", "batch", "images a second", "megapixels a second"), speed())
