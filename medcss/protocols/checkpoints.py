"""Checkpoints of finished steps. Each is named by a hash of its settings and data, so runs resume and share them."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.protocols.results import StepResult
from medcss.protocols.settings import Experiment
from medcss.protocols.study import ProtocolStep, Tensors

FOLDER = "checkpoints"
SAME_START = {"lwf": "finetune", "mib": "finetune", "plop": "finetune"}
NO_EFFECT: dict[str, Any] = {"photos": {"workers", "cache_gib", "cache_folder"}}
"""Settings that change no result."""
LATER_ONLY: dict[str, Any] = {
    "kept_images": True,
    "schedule": {"later_iterations"},
    "training": {"later_lr", "new_head_lr_factor"},
    "star": {"replay", "background_repetition", "ocfm_weight", "sad_weight"},
    "pmcd": {
        "kd_weight",
        "kd_temperature",
        "prototype_weight",
        "prototype_temperature",
        "prototype_update",
        "old_pixel_mean",
    },
    "baselines": {"lwf_weight", "mib_weight", "pod_feature_weight", "pod_logit_weight", "dkd_weight", "freeze_norms"},
}
"""Settings that a first step does not read."""


class Checkpoints:
    """A run keeps its first step and its latest. It also looks for its first step in the runs beside it."""

    def __init__(self, output: Path, experiment: Experiment, steps: Sequence[ProtocolStep], context: object) -> None:
        self.output = output.absolute()
        start = (SAME_START | {"star-m": "star"}).get(experiment.method, experiment.method)
        first = experiment.model_dump(mode="json", exclude=NO_EFFECT | LATER_ONLY) | {"method": start}
        sha, self.paths = hashlib.sha256(), []
        for index, step in enumerate(steps):
            settings = experiment.model_dump(mode="json", exclude=NO_EFFECT) if index else first
            sha.update(json.dumps([context, settings, step.classes, step.fingerprint]).encode())
            self.paths.append(self.output / FOLDER / f"step{index}-{sha.hexdigest()[:16]}.safetensors")

    def latest(self) -> Path | None:
        beside = sorted(self.output.parent.glob(f"*/{FOLDER}/{self.paths[0].name}"))
        return next((path for path in (*reversed(self.paths), *beside) if path.is_file()), None)

    def save(self, state: Tensors, results: Sequence[StepResult]) -> None:
        step = len(results) - 1
        metadata = {"steps": json.dumps([result.model_dump() for result in results])}
        with atomic_path(self.paths[step]) as draft:
            draft.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in state.items()}, metadata))
        if step > 1:
            self.paths[step - 1].unlink(missing_ok=True)


def read_checkpoint(path: Path) -> tuple[Tensors, list[StepResult]]:
    try:
        with safe_open(path, "pt") as file:
            return load_file(path), TypeAdapter(list[StepResult]).validate_json((file.metadata() or {})["steps"])
    except (SafetensorError, KeyError, ValueError):
        raise DataError(f"{path}: this checkpoint is damaged. Delete it, and its steps are trained again.") from None
