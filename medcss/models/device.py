"""Where, and in which precision, networks run."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Self, TypeVar

import torch
from torch import nn

from medcss.config import Config
from medcss.errors import ConfigError

Module = TypeVar("Module", bound=nn.Module)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, config: Config) -> Self:
        device = _best_device() if config.device == "auto" else torch.device(config.device)
        if device.type == "cuda" and (fault := _fault_of(device)):
            raise ConfigError(f'device: {fault}. Set device = "auto" in config.toml.')
        # Emulated bf16 is several times slower than fp32.
        if device.type == "cuda":
            native = torch.cuda.get_device_capability(device)[0] >= 8
        else:
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return cls(device, torch.bfloat16 if native and config.training.precision == "auto" else torch.float32)

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if cuda else f"CPU, threads: {torch.get_num_threads()}"
        return f"{name}, {str(self.dtype).removeprefix('torch.')}"

    def place(self, module: Module) -> Module:
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


@cache
def _best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if fault := _fault_of(torch.device("cuda")):
        log.warning("%s, so the CPU is used. A build of torch for this GPU would be faster", fault)
    return torch.device("cpu" if fault else "cuda")


def _fault_of(device: torch.device) -> str | None:
    """torch also lists GPUs for which it has no kernels, so only running some tells."""
    if (device.index or 0) >= torch.cuda.device_count():
        return f"torch finds no {device} here"
    try:
        ones = torch.ones(1, 1, 3, 3, device=device)
        torch.conv2d(ones, ones).item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot run on this GPU ({str(error).splitlines()[0]})"
    return None
