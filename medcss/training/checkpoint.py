"""An unfinished step's training, kept so that the same `add` can go on from there."""

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from medcss.io.atomic import atomic_path
from medcss.io.boxes import whole
from medcss.methods.base import Method
from medcss.models.network import Weights, weights_of
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray
from medcss.store.tensors import decode_tensors, encode_tensors

EVERY_SECONDS = 30.0

log = logging.getLogger(__name__)


class Checkpoint:
    """`task` says all that decides the training. A file from another task, or a damaged one, is not resumed."""

    def __init__(self, file: Path, task: str) -> None:
        self.file, self.task = file, task
        self._saved = time.monotonic()
        self._tensors = self._read()
        iteration, spent = self._tensors.get("progress", (0, 0))
        self.iteration, self.spent = int(iteration), float(spent)

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved >= EVERY_SECONDS

    def stop(self) -> None:
        """Keep the file as it is from now on."""
        self._saved = math.inf

    def save(self, method: Method, optimiser: torch.optim.Optimizer, iteration: int, spent: float) -> None:
        state = {f"method.{name}": getattr(method, name) for name in method.checkpointed if hasattr(method, name)}
        for number, moments in optimiser.state_dict()["state"].items():
            state |= {f"optimiser.{number}.{name}": value for name, value in moments.items()}
        tensors = {name: value.detach().cpu().numpy() for name, value in state.items()}
        tensors |= weights_of(method.network, with_encoder=method.config.kind.trains_encoder)
        tensors |= {"random": torch.get_rng_state().numpy(), "progress": np.array([iteration, spent], float)}
        with atomic_path(self.file) as draft:
            draft.write_bytes(encode_tensors(tensors | {"seal": self._seal(tensors)}))
        self._saved = time.monotonic()

    def restore(self, method: Method, optimiser: torch.optim.Optimizer) -> None:
        if not self._tensors:
            return
        log.warning("resuming an unfinished add, which was %.0f%% done", 100 * self.spent)
        tensors = {name: torch.tensor(array) for name, array in self._tensors.items()}
        method.network.load_state_dict({k: tensors.get(k, v) for k, v in method.network.state_dict().items()})
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        for name, tensor in tensors.items():
            match name.split("."):
                case ["method", attribute]:
                    setattr(method, attribute, tensor.to(method.task.hardware.device))
                case ["optimiser", number, key]:
                    # A fused optimiser takes each moment to be laid out in memory as its parameter is.
                    owner = parameters[int(number)]
                    moment = torch.empty_like(owner).copy_(tensor) if tensor.ndim else tensor.to(owner.device)
                    optimiser.state[owner][key] = moment
        torch.set_rng_state(tensors["random"])

    def _read(self) -> Weights:
        with suppress(FileNotFoundError, ValueError, KeyError):
            tensors = decode_tensors(self.file.read_bytes())[0]
            if np.array_equal(tensors.pop("seal"), self._seal(tensors)):
                return tensors
        if self.file.exists():
            log.warning("%s: is damaged or from another add, so training starts afresh", self.file)
        return {}

    def _seal(self, tensors: Weights) -> np.ndarray:
        sha = hashlib.sha256(self.task.encode())
        for name in sorted(tensors):
            sha.update(name.encode() + tensors[name].tobytes())
        return np.frombuffer(sha.digest(), np.uint8)


def case_checksum(case: PreprocessedCase, names: Sequence[str]) -> float:
    """A sum that changes with the scan, with any label, and with which name a label has."""
    image = CroppedArray(whole(case.shape), case.image[:, ::3, ::3, ::3].flatten(0, 1))
    parts = [image, case.ignored, *map(case.targets.get, names)]
    return sum(number * (1 + _weighted_sum(part)) for number, part in enumerate(parts, start=1) if part)


def _weighted_sum(array: CroppedArray) -> float:
    """Each value counts by its place."""
    total = 0.0
    for axis, side in enumerate(array.box):
        profile = array.values.numpy().sum(tuple({0, 1, 2} - {axis}), dtype=float)
        total += float(profile @ np.sqrt(1 + axis + side.start + np.arange(len(profile))))
    return total
