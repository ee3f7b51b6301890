"""Where, and in which precision, networks run."""

from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import nn

from medcss.config import Config
from medcss.errors import ConfigError

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, config: Config) -> Self:
        name = config.device if config.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(name)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ConfigError(f'device: torch finds no {name} here. Set device = "auto" in config.toml.')
        # Emulated bf16 is several times slower than fp32.
        if device.type == "cuda":
            native = torch.cuda.get_device_capability(device)[0] >= 8
        else:
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return cls(device, torch.bfloat16 if native and config.training.precision == "auto" else torch.float32)

    def place(self, module: Module) -> Module:
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
