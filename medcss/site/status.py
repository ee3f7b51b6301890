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
    """On the held-out patients, before they joined the training. Empty if imported."""
    dice_before: Mapping[str, float]
    """Of the site without this step, on the same patients, for the structures that it knew."""
    agreement: Mapping[str, float]
    """For `star` and `pmcd`: Dice between the old and the new model's masks of older structures. It is not accuracy."""
    unlabelled: int
    """Further patients, whose scans it learned from without labels."""
    improved: tuple[str, ...]
    """The structures whose decoder it trained on."""
    absent: tuple[str, ...]
    """Those of them that none of its scans had. It only corrected false positives of these."""
    losses: tuple[tuple[float, ...], ...]
    """For each network that it trained, the mean loss at even stages of the run."""

    @classmethod
    def of(cls, step: StoredStep) -> Self:
        record = step.record
        return cls(
            number=step.number,
            method=record.method,
            origin="imported, noisy" if step.public else "imported" if step.imported else "learned",
            structures=record.names,
            patients=record.labelled,
            held_out=record.held_out,
            iterations=record.iterations,
            seconds=record.seconds,
            plan=None if step.public else record.decoders[0].plan if record.decoders else record.plan,
            dice={} if step.imported else record.dice,
            dice_before={} if step.imported else record.dice_before,
            device=record.device,
            agreement=record.agreement,
            unlabelled=record.unlabelled,
            improved=tuple(n for d in record.decoders if d.sources and record.labelled for n in d.taught),
            absent=record.absent,
            losses=record.losses,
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
