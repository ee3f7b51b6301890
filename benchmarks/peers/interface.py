"""What the peers share. They run in an environment of their own, without medcss.

A peer's folder starts out as one step's cases in nnU-Net's raw layout, under raw/Dataset001_step.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import torch

DATASET = "Dataset001_step"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parser(description: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("folder", type=Path)
    job = arguments.add_mutually_exclusive_group(required=True)
    job.add_argument("--minutes", type=float, help="train for this long, not counting preprocessing")
    job.add_argument("--predict", type=Path, nargs=2, metavar=("SCANS", "MASKS"))
    return arguments


def shares_spent(minutes: float) -> Iterator[float]:
    """One for each iteration that fits, so that a schedule ends exactly when the time does."""
    started = time.monotonic()
    while (spent := (time.monotonic() - started) / (60 * minutes)) < 1:
        yield spent


def require_finite(network: torch.nn.Module) -> None:
    """A peer that has diverged is a fault of the benchmark, and no result."""
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise SystemExit("the weights are no longer finite")


def cpu_bf16() -> torch.autocast:
    """The precision that medcss has on this CPU. Left to itself, nnU-Net keeps to fp32 there."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=native and DEVICE.type == "cpu")
