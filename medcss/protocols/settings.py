"""A benchmark's settings: a preset, then the user's file, then an ablation."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from medcss.config import SITE_METHODS, overlay, preset
from medcss.errors import ConfigError
from medcss.methods.baselines import BaselineConfig
from medcss.records import Record, read_toml

DATASETS = ("voc", "ade", "medical")
PAPERS = {"star": "star", "star-m": "star", "pmcd": "pmcd", "ssul": "ssul", "dkd": "dkd"}
PAPERS |= dict.fromkeys(("finetune", "joint", "lwf", "mib", "plop"), "mib")
"""Whose recipe each method was published with."""
NAMES = tuple(dict.fromkeys((*SITE_METHODS, *PAPERS)))
ABLATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "star": {
        "no-replay": {"replay": False},
        "no-br": {"background_repetition": False},
        "no-ocfm": {"ocfm_weight": 0},
        "no-sad": {"sad_weight": 0},
    },
    "pmcd": {"kd-only": {"prototype_weight": 0}, "static-prototypes": {"prototype_update": "never"}},
}

Pixels = Annotated[int, Field(ge=28, le=2048)]


class Schedule(Record):
    """How long a step trains: for `epochs`, unless `iterations` is set."""

    epochs: PositiveInt = 1
    iterations: PositiveInt | None = None
    later_iterations: PositiveInt | None = None
    """For the steps after the first, if they are to differ."""

    def length(self, step: int, epoch: int) -> int:
        return (self.later_iterations if step else None) or self.iterations or self.epochs * epoch


class Photos(Record):
    crop: Pixels = 512
    batch: int = Field(default=24, ge=2, le=4096)
    """Images an update, over all ranks and accumulated batches."""
    augmentation: Literal["resized-crop", "scale-and-crop"] = "resized-crop"
    void: Literal["background", "ignored"] = "background"
    test_side: Pixels = 512
    """The short side at which a network sees a validation image."""
    centre_crop: bool = True
    """Whether only the middle square of a validation image is scored, as in the papers, or all of it."""
    test_seen_only: bool = False
    """Whether a step is scored only on the images that show a class learned so far, as in the papers."""
    workers: NonNegativeInt = 0
    frozen_encoder: bool = False
    """Whether a method that would train the encoder leaves it frozen, and trains on cached features."""
    foreground_share: float = Field(default=0.0, ge=0, le=1)
    """The share of the crops of cached features that lie on a class, each class as often as any other."""
    cache_gib: NonNegativeFloat = 2.0
    """The memory for a frozen encoder's features: this much for validation images, and as much for a step's."""
    cache_folder: str | None = None
    """Where those features are also kept on disk, for other steps and runs."""


class ClosedFormSettings(Record):
    long_side: Pixels = 448
    """The long side at which a frozen encoder sees an image."""
    features: int = Field(default=4096, ge=16, le=16384)
    ridge: PositiveFloat = 0.1
    """λ, as a share of the features' mean variance."""
    balance: float = Field(default=0.4, ge=0, le=1)
    """A class counts in an image by its area to this power."""
    edge_rounds: int = Field(default=8, ge=0, le=100)
    share: float = Field(default=0.4, ge=0, le=1)
    """The closed form's share of `branch`'s scores. The decoders have the rest."""


class Experiment(BaselineConfig):
    preset: Literal["small", "paper"] = "small"
    seed: int = Field(default=0, ge=0, lt=1 << 32)
    kept_images: NonNegativeInt = 50
    """What STAR-M keeps."""
    schedule: Schedule = Schedule()
    photos: Photos = Photos()
    closed_form: ClosedFormSettings = ClosedFormSettings()

    @property
    def frozen_encoder(self) -> bool:
        """Whether the method reads photographs through a frozen encoder."""
        return self.photos.frozen_encoder or not self.kind.trains_encoder

    def updates(self, step: int, photos: int) -> int:
        """How many updates a step with so many photographs trains for."""
        if "weights" not in self.kind.stores:
            return 0
        return self.schedule.length(step, max(1, photos // self.photos.batch))

    def anchored(self, file: Path | None) -> Self:
        """With the paths of the weights and of the cache taken as relative to the config's `file`."""
        experiment = super().anchored(file)
        if not (file and self.photos.cache_folder):
            return experiment
        folder = (file.parent / Path(self.photos.cache_folder).expanduser()).absolute()
        return experiment.model_copy(update={"photos": self.photos.model_copy(update={"cache_folder": str(folder)})})


def load_experiment(
    dataset: str,
    method: str | None,
    recipe: str | None,
    file: Path | None,
    ablation: str | None,
    changes: dict[str, Any],
) -> Experiment:
    """`method` and `recipe` default to the file's `method` and `preset`, so a paper's file means the paper's recipe."""
    written = read_toml(file) if file else {}
    if recipe and written.get("preset", recipe) != recipe:
        raise ConfigError(f"--preset {recipe}: {file} is written for the preset '{written['preset']}'. Drop --preset.")
    recipe = recipe or written.get("preset", "small")
    method = method or written.get("method", "branch")
    _choose("the data set", dataset, DATASETS)
    _choose("--method", method, NAMES)
    _choose(
        f"{file}: preset" if "preset" in written else "--preset",
        recipe,
        ("small", "paper") if dataset != "medical" and method in PAPERS else ("small",),
    )
    settings: dict[str, Any] = {}
    for layer in (*map(preset, _presets(dataset, method, recipe)), written):
        settings = overlay(settings, _specialise(layer, (dataset, method), file))
    if ablation:
        if method not in ABLATIONS:
            raise ConfigError(f"--ablation: {method} has none. Choose --method {' or '.join(ABLATIONS)}.")
        _choose("--ablation", ablation, tuple(ABLATIONS[method]))
        settings = overlay(settings, {method: ABLATIONS[method][ablation]})
    experiment = Experiment.from_settings(
        overlay(settings, changes | {"method": method, "preset": recipe}), file or "an option"
    )
    return experiment.anchored(file)


def _presets(dataset: str, method: str, recipe: str) -> list[str]:
    if dataset == "medical":
        kin = "star" if PAPERS.get(method) in ("star", "dkd", "ssul") else "pmcd"
        return [method if method in SITE_METHODS else kin, "small_medical"]
    return [f"paper_{PAPERS[method]}" if recipe == "paper" else "small_photos"]


def _specialise(layer: dict[str, Any], names: tuple[str, str], file: Path | None) -> dict[str, Any]:
    """A file's settings, overlaid with its tables `[only.<data set>]` and `[only.<method>]`."""
    settings = dict(layer)
    only = settings.pop("only", {})
    if not isinstance(only, dict) or not all(k in DATASETS + NAMES and isinstance(v, dict) for k, v in only.items()):
        raise ConfigError(f"{file}: `only` holds tables named after a data set or a method, such as [only.ade.photos].")
    for name in names:
        settings = overlay(settings, only.get(name, {}))
    return settings


def _choose(option: str, given: object, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise ConfigError(f"{option}: '{given}' is not offered here. Choose one of: {', '.join(choices)}.")
