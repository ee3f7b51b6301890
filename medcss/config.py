"""Settings: a method's preset from `configs/`, overlaid with the user's file."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from medcss import configs
from medcss.errors import ConfigError
from medcss.io.style import Style
from medcss.records import Record, read_toml

SITE_METHODS = ("branch", "moments", "star", "pmcd")
FROZEN_METHODS = ("branch", "moments")
"""These never train the encoder, so their steps are independent of each other."""


class Architecture(Record):
    """Everything that decides the shapes of a network's tensors."""

    encoder: str = Field(default="resnet18.a1_in1k", pattern=r"^\w[\w.-]{0,99}$")
    stages: int = Field(default=4, ge=1, le=5)
    zoom: int = Field(default=2, ge=1, le=16)


class Config(Record):
    method: str = "branch"
    weights: str = "hub"
    """Where the encoder's weights come from: "hub", "random", or the path of a safetensors file."""
    model: Architecture = Architecture()
    structures: dict[str, Style] = {}


def load_config(method: str | None = None, file: Path | None = None) -> Config:
    """The preset of `method` (or of the method that `file` names), overlaid with `file`."""
    settings = read_toml(file) if file else {}
    return Config.from_settings(settings | ({"method": method} if method else {}), file)
