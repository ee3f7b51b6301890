"""Several processes under `torchrun`, on one machine or many. Alone, everything here does nothing."""

import atexit
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import safetensors.torch
import torch
from torch import distributed

from medcss.errors import ConfigError

T = TypeVar("T")

PATIENCE = timedelta(hours=12)
"""The others wait while the first rank measures and stores. If it dies, torchrun ends them at once."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> Self:
        """Join the group that torchrun's environment describes, once, and make "cuda" mean this rank's own GPU."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if not distributed.is_initialized():
            if cuda := torch.cuda.is_available():
                torch.cuda.set_device(_own_gpu())
            distributed.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=PATIENCE)
            atexit.register(distributed.destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def first(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's items. Nothing is repeated to even out the shares, so no case counts twice."""
        return items[self.rank :: self.size]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. Values travel as JSON, since torch's own way would unpickle them."""
        if self.size == 1:
            return [value]
        return [json.loads(self._from(rank, json.dumps(value).encode())) for rank in range(self.size)]

    def broadcast(self, value: Any) -> Any:
        """The first rank's JSON value. The others wait for it."""
        if self.size == 1:
            return value
        return json.loads(self._from(0, json.dumps(value if self.first else None).encode()))

    def broadcast_tensors(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The first rank's tensors, on the CPU. The others need not know their names or shapes."""
        if self.size == 1:
            return tensors
        dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        return safetensors.torch.load(self._from(0, safetensors.torch.save(dense)))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up a contiguous tensor over the ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    @torch.no_grad()
    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one exchange."""
        if self.size > 1:
            flat = self.sum(torch.cat([tensor.flatten() for tensor in tensors])) / self.size
            for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))

    @torch.no_grad()
    def follow_first(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite each tensor with the first rank's."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)

    def _from(self, source: int, own: bytes) -> bytes:
        """The bytes that rank `source` gave."""
        distributed.broadcast(length := torch.tensor(len(own)), source)
        data = bytearray(own if self.rank == source else int(length))
        distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
        return bytes(data)


def _own_gpu() -> int:
    """This process's GPU. NCCL cannot put two processes on one, so then all on this machine refuse to start."""
    own, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", own + 1))
    if processes > gpus:
        raise ConfigError(
            f"torchrun started {processes} processes on a machine with {gpus} GPU(s), and each needs its own. Pass"
            f' --nproc-per-node {gpus}, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    return own
