"""What the server and its training process tell each other: lines of JSON, and then the files as they came."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from medcss.io.formats.nrrd import Segment

Outcome = Literal["DONE", "ERROR", "STOPPED"]


class TrainOptions(BaseModel):
    """The trainer's options in Slicer, which shows 0 as an empty field. Empty means the default of `add`."""

    structures: str = ""
    scans: str = ""
    minutes: float = 0.0
    iterations: int = 0
    seed: int = 0
    trust_labels: bool = False


class SentFile(BaseModel):
    name: str
    size: int


class SentCase(BaseModel):
    number: int
    scan: SentFile
    label: SentFile
    segments: tuple[Segment, ...]


class TrainingOrder(BaseModel):
    """The first line that the training process reads. Each case's scan and label follow it."""

    site: Path
    options: TrainOptions
    structures: tuple[str, ...]
    cases: tuple[SentCase, ...]


class TrainingEvent(BaseModel):
    """Each line that it writes. The last one has an outcome."""

    message: str = ""
    done: float | None = None
    """The share of the training that is done."""
    outcome: Outcome | None = None
    dice: dict[str, float] = {}
    learned: tuple[str, ...] = ()
