"""What `results.json` holds. Scores are in percent."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, Self

from medcss.records import Record


class Overlap(Record):
    iou: float
    dice: float


class Means(Record):
    old: float | None = None
    """Over the first step's classes. On VOC and ADE20K, this and `all` include the background."""
    new: float | None = None
    all: float | None = None

    @classmethod
    def of(cls, scores: Mapping[str, float], old: Sequence[str]) -> Self:
        return cls(
            old=_mean([score for name, score in scores.items() if name in old]),
            new=_mean([score for name, score in scores.items() if name not in old]),
            all=_mean(list(scores.values())),
        )


class StoredBytes(Record):
    weights: int
    statistics: int
    images: int


class StepResult(Record):
    classes: tuple[str, ...]
    images: int
    miou: Means
    dice: Means
    per_class: dict[str, Overlap]
    stored_bytes: StoredBytes
    seconds: float
    """To learn and to score."""
    reused: bool = False
    """Whether it came from a checkpoint. Its seconds are then those of the run that made it."""


class Published(Record):
    """A paper's figure, which medcss did not measure."""

    method: str
    source: str
    miou: Means


class Results(Record):
    dataset: str
    protocol: str
    setting: str
    method: str
    ablation: str | None
    metric: Literal["miou", "dice"]
    """The score that tables and plots show, and that `forgetting` is in."""
    miou: Means
    dice: Means
    forgetting: float | None
    per_class: dict[str, Overlap]
    stored_bytes: StoredBytes
    seconds: float
    hardware: str
    steps: tuple[StepResult, ...]
    published: tuple[Published, ...]
    settings: dict[str, Any]

    @property
    def title(self) -> str:
        return f"{self.method} {self.ablation or ''}".strip()

    @property
    def task(self) -> str:
        return f"{self.dataset} {self.protocol}, {self.setting}"

    @property
    def metric_name(self) -> str:
        return {"miou": "mIoU", "dice": "Dice"}[self.metric]


def forgetting_rate(steps: Sequence[StepResult], measure: Literal["iou", "dice"]) -> float | None:
    """The points that the classes of earlier steps lost, on average, between being learned and the end."""
    final = steps[-1].per_class
    pairs = [(step.per_class[name], final[name]) for step in steps[:-1] for name in step.classes if name in final]
    return _mean([getattr(then, measure) - getattr(now, measure) for then, now in pairs])


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
