"""Settings: a method's preset from `configs/`, overlaid with the user's file."""

from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from medcss.errors import ConfigError
from medcss.io.dicom.settings import DicomSettings
from medcss.io.style import Style
from medcss.kinds import SITE_METHODS, StepKind, kind_of
from medcss.method_settings import PmcdSettings, StarSettings
from medcss.records import Record, read_toml

PRESETS = Path(str(resources.files("medcss.configs")))

Width = Annotated[int, Field(ge=1, le=1024)]


class Architecture(Record):
    """Everything that decides the shapes of a network's tensors."""

    encoder: str = Field(default="resnet18.a1_in1k", pattern=r"^\w[\w.-]{0,99}$")
    stages: int = Field(default=4, ge=1, le=5)
    output_stride: Literal[8, 16, 32] = 32
    aspp_width: Width = 64
    aspp_rates: tuple[PositiveInt, ...] = (1, 2, 4)
    decoder_widths: tuple[Width, ...] = (64, 48, 32)
    finest_skip: int = Field(default=0, ge=0, le=3)
    skips: Literal["sum", "concatenate"] = "sum"
    squeeze: bool = True
    stem_widths: tuple[Width, ...] = (32, 48, 64)
    feature_width: Width = 32
    dropout: float = Field(default=0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _skips_exist(self) -> Self:
        if self.finest_skip + len(self.decoder_widths) >= self.stages and self.decoder_widths:
            raise ValueError("decoder_widths asks for more skips than there are stages. Shorten it, or raise stages")
        return self


class PlanChoices(Record):
    """Each of these is derived from the data unless it is set."""

    slice_axis: Literal[0, 1, 2] | None = None
    slice_mm: Annotated[float, Field(ge=0.1, le=64)] | None = None
    pixel_mm: Annotated[float, Field(ge=0.1, le=64)] | None = None
    planes: Literal[1, 3] | None = None
    patch: Annotated[int, Field(ge=16, le=1024)] | None = None
    batch: Annotated[int, Field(ge=2, le=1024)] | None = None
    mirror: bool = True
    """Whether training may mirror where the structures allow it."""


class NamedTransform(Record):
    """One of MONAI's transforms, with its arguments. They are data, and never evaluated."""

    name: str = Field(pattern=r"^[A-Z][A-Za-z]{0,60}$")
    arguments: dict[str, bool | int | float | str | tuple[int | float, ...]] = Field(default_factory=dict)


class Training(Record):
    optimiser: Literal["adamw", "muon", "sgd"] = "adamw"
    lr: PositiveFloat = 5e-3
    later_lr: PositiveFloat = 5e-3
    encoder_lr_factor: NonNegativeFloat = 1.0
    new_head_lr_factor: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.01
    warmup: float = Field(default=0.05, ge=0, lt=1)
    warmup_start: float = Field(default=0.1, gt=0, le=1)
    accumulate: int = Field(default=1, ge=1, le=1024)
    dice_weight: NonNegativeFloat = 1.0
    held_out: float = Field(default=0.1, ge=0, le=0.5)
    transforms: tuple[NamedTransform, ...] = Field(default=(), max_length=32)
    precision: Literal["auto", "fp32"] = "auto"
    cuda_graph: bool = False
    compile: bool = False


class Config(Record):
    method: str = "branch"
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    weights: str = "hub"
    """Where the encoder's weights come from: "hub", "random", or the path of a safetensors file."""
    model: Architecture = Architecture()
    plan: PlanChoices = PlanChoices()
    training: Training = Training()
    star: StarSettings = StarSettings()
    pmcd: PmcdSettings = PmcdSettings()
    dicom: DicomSettings = DicomSettings()
    structures: dict[str, Style] = Field(default_factory=dict)

    @property
    def kind(self) -> StepKind:
        return kind_of(self.method)

    def anchored(self, file: Path | None) -> Self:
        """With the path of the weights taken as relative to the config's `file`."""
        if file is None or self.weights in ("hub", "random"):
            return self
        return self.model_copy(update={"weights": str((file.parent / Path(self.weights).expanduser()).absolute())})


def load_config(method: str | None = None, file: Path | None = None) -> Config:
    """The preset of `method` (or of the method that `file` names), overlaid with `file`."""
    settings = read_toml(file) if file else {}
    method = method or settings.get("method", "branch")
    if method not in SITE_METHODS:
        raise ConfigError(f"'{method}' is no method for a site. Choose one of: {', '.join(SITE_METHODS)}.")
    return Config.from_settings(overlay(preset(method), settings) | {"method": method}, file).anchored(file)


def preset(name: str) -> dict[str, Any]:
    return read_toml(PRESETS / f"{name}.toml")


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, table by table."""
    tables = {k for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | {key: overlay(base[key], changes[key]) for key in tables}
