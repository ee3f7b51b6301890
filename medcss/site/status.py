"""`status`: what a site has learned, and how well."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from medcss.preprocessing.plan import Plan
from medcss.store.folder import Store, StoredStep


@dataclass(frozen=True)
class StepSummary:
    number: int
    method: str
    origin: Literal["learned", "imported", "imported, noisy"]
    structures: tuple[str, ...]
    patients: int
    held_out: int
    iterations: int
    seconds: float
    device: str | None
    plan: Plan | None
    dice: Mapping[str, float]
    """On the patients held out when the step was added. Empty if imported: the sender scored its own weights."""
    dice_before: Mapping[str, float]
    """Of the site without this step, on the same patients, for the structures that it knew."""
    agreement: Mapping[str, float]
    """For `star` and `pmcd`: Dice between the old and the new model's masks of older structures. It is not accuracy."""

    @classmethod
    def of(cls, step: StoredStep) -> Self:
        record = step.record
        return cls(
            number=step.number,
            method=record.method,
            origin="imported, noisy" if step.public else "imported" if step.imported else "learned",
            structures=record.names,
            patients=record.patients,
            held_out=record.held_out,
            iterations=record.iterations,
            seconds=record.seconds,
            plan=None if step.public else record.plan,
            dice={} if step.imported else record.dice,
            dice_before={} if step.imported else record.dice_before,
            device=record.device,
            agreement=record.agreement,
        )


@dataclass(frozen=True)
class Status:
    path: Path
    method: str
    structures: Mapping[str, int]
    """Each structure's output value."""
    steps: tuple[StepSummary, ...]
    dice_after_step: Mapping[int, Mapping[str, float]]
    """From the latest `evaluate`."""
    evaluated_patients: int

    @classmethod
    def of(cls, store: Store) -> Self:
        steps, scores = tuple(map(StepSummary.of, store.steps)), store.evaluation
        table, patients = (scores.dice, scores.patients) if scores else ({}, 0)
        return cls(store.path, store.config.method, store.values, steps, table, patients)
