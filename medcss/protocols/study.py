"""The interface that a benchmark runs, on photographs and on scans alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from medcss.memory.statistics import Statistics
from medcss.protocols.results import Overlap
from medcss.store.tensors import decode_statistics, encode_statistics

Tensors = dict[str, torch.Tensor]
"""All that has been learned. The names of statistics begin with MEMORY, and the rest are weights."""
MEMORY = "memory/"

Report = Callable[[float], None]


@dataclass(frozen=True)
class ProtocolStep:
    classes: tuple[str, ...]
    images: int
    updates: int
    fingerprint: str
    """The paths, sizes and dates of the step's files."""
    kept_bytes: int = 0
    """Of the images that STAR-M keeps after this step."""


class Study(ABC):
    steps: Sequence[ProtocolStep]
    old: Sequence[str]
    """The classes of the protocol's first step, even if joint training has merged the steps."""

    @abstractmethod
    def learn(self, step: int, report: Report) -> None:
        """Every rank trains. Only the first need hold the whole result."""

    @abstractmethod
    def state(self) -> Tensors: ...

    @abstractmethod
    def restore(self, step: int, state: Tensors) -> None:
        """Load the state in which `step` ended."""

    @abstractmethod
    def score(self, step: int) -> dict[str, Overlap]:
        """Each class learned so far that the test images show. The ranks share the work, and all get the result."""

    @abstractmethod
    def draw(self, path: Path) -> None:
        """A sheet of the last step's predictions."""


def as_tensor(statistics: Statistics) -> torch.Tensor:
    """The statistics, encoded as a site would store them."""
    return torch.frombuffer(bytearray(encode_statistics(statistics)), dtype=torch.uint8)


def as_statistics(tensor: torch.Tensor) -> Statistics:
    return decode_statistics(tensor.numpy().tobytes())


def fingerprint(files: Iterable[Path]) -> str:
    return "\n".join(f"{path.resolve()} {(status := path.stat()).st_size} {status.st_mtime_ns}" for path in files)
