"""What is measured of a step once it has trained: held-out Dice, agreement with the old model, and leakage."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from medcss.evaluation.metrics import dice, mean
from medcss.inference.ensemble import Ensemble
from medcss.io.boxes import sizes
from medcss.io.dataset import Case
from medcss.methods.base import Method
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.plan import Plan
from medcss.privacy.leakage import leakage
from medcss.store.schema import Leakage
from medcss.training.budget import TrainingBudget
from medcss.training.statistics import PROBES

PROBE_SLICES = 6
SCORING_SHARE = 0.15
"""Under --minutes, no more of the time goes into scoring held-out scans, although one is always scored."""
SAFETY = 1.3
CLOSE_LOOK = 0.25
"""The share of a scan that prediction is expected to read closely, in each plane."""


@dataclass(frozen=True, eq=False)
class Probe:
    """A few patches through a patient's structures."""

    images: torch.Tensor
    targets: torch.Tensor
    annotated: torch.Tensor


@dataclass(frozen=True)
class Cost:
    load_seconds: float
    pixels: int


class Validator:
    def __init__(self, plan: Plan, names: Sequence[str], budget: TrainingBudget) -> None:
        self.plan, self.names, self.budget = plan, names, budget
        self.held_out: dict[Case, Cost] = {}
        self.spare: dict[Case, Cost] = {}
        """A training case, on which agreement is measured if nobody was held out."""
        self.probes: dict[bool, dict[str, Probe]] = {False: {}, True: {}}

    def add(self, case: Case, scan: PreprocessedCase, load_seconds: float, *, held_out: bool) -> None:
        cost = Cost(load_seconds, math.prod(scan.shape))
        if held_out or not self.spare:
            (self.held_out if held_out else self.spare)[case] = cost
        probes = self.probes[held_out]
        if len(probes) < PROBES and case.patient not in probes and (probe := self._probe(scan)):
            probes[case.patient] = probe

    def forecast(self, method: Method, batches: int) -> float:
        """The seconds that all of this, and so many further batches, will take after training."""
        probe = next(iter(self.probes[False].values()))
        self._fit(method, probe)
        started = time.monotonic()
        self._fit(method, probe)
        seconds = time.monotonic() - started
        pixel = seconds / probe.images[:, 0].numel()
        readings = 2 if method.teacher else 1
        costs = (self.held_out or (self.spare if method.teacher else {})).values()
        passes = readings * (1 / self.plan.stride + CLOSE_LOOK * self.plan.planes)
        scans = [3 * cost.load_seconds + passes * pixel * cost.pixels for cost in costs]
        scoring = min(sum(scans), max([SCORING_SHARE * self.budget.left, *scans[:1]]))
        patches = batches * self.plan.batch * 2 + PROBE_SLICES * sum(map(len, self.probes.values()))
        return SAFETY * (
            scoring + patches * seconds / PROBE_SLICES + 0.5 * readings * method.config.kind.trains_encoder
        )

    def weight_leakage(self, method: Method) -> list[Leakage]:
        """A network fits the patients whom it trained on better than others."""
        members, others = ([self._fit(method, probe) for probe in self.probes[side].values()] for side in (False, True))
        return [leakage("weights", np.array(members), others)] if members and others else []

    def score(self, load: Callable[[], Ensemble], *, agreement: bool) -> dict[str, dict[str, float]]:
        """Dice on the held-out patients, before and after the ensemble's last step, by the field of `StepRecord`.

        With `agreement`, also the Dice between the old and the new masks of the older structures.
        """
        cases = self.held_out or (self.spare if agreement else {})
        if not cases:
            return {}
        ensemble, longest = load(), 0.0
        scores: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
        for case in cases:
            if longest and self.budget.left < longest:
                break
            started, image = time.monotonic(), case.load_image()
            before, after = ensemble.predict_after(image, [ensemble.steps - 1, ensemble.steps])
            for name, old in before.structures.items() if agreement else ():
                scores["agreement"][name].append(dice(after.structures[name].mask, old.mask))
            labels = case.load_labels(image, self.names if self.held_out else ())
            for name, truth in labels.masks.items():
                for field, reading in (("dice_before", before), ("dice", after)):
                    if name in reading.structures:
                        scores[field][name].append(dice(reading.structures[name].mask, truth, labels.unknown(name)))
            longest = max(longest, time.monotonic() - started)
        return {field: _means(values) for field, values in scores.items()}

    def _probe(self, scan: PreprocessedCase) -> Probe | None:
        boxes = [target.box for target in scan.targets.values() if target.values.numel()]
        images, targets = [], []
        for n in range(PROBE_SLICES if boxes else 0):
            depth, *plane = box = boxes[n % len(boxes)]
            index = depth.start + int((n + 0.5) / PROBE_SLICES * sizes(box)[0])
            starts = [(side.start + side.stop - size) // 2 for side, size in zip(plane, self.plan.patch, strict=True)]
            window = tuple(slice(start, start + size) for start, size in zip(starts, self.plan.patch, strict=True))
            images.append(scan.inputs([index], window))
            targets.append(scan.labels(self.names, index, window)[:-1])
        annotated = torch.tensor([name in scan.targets for name in self.names])
        return Probe(torch.cat(images), torch.stack(targets), annotated) if boxes else None

    @torch.no_grad()
    def _fit(self, method: Method, probe: Probe) -> float:
        """Soft Dice."""
        hardware, network = method.task.hardware, method.network
        with hardware.autocast():
            found = method.predict(network, probe.images.to(hardware.device)).cpu()
        found, truth = found[:, -len(self.names) :][:, probe.annotated], probe.targets[:, probe.annotated]
        return float(2 * (found * truth).sum() / (found + truth).sum().clamp_min(1e-6))


def _means(scores: dict[str, list[float | None]]) -> dict[str, float]:
    return {name: round(value, 3) for name, values in scores.items() if (value := mean(values)) is not None}
