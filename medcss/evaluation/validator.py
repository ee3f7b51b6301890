"""What is measured of a step in training: held-out Dice, agreement with the old model, and leakage."""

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
from medcss.privacy.leakage import auc, leakage
from medcss.store.schema import Leakage

PROBES = 12
"""The most patients, on either side, in the membership test of the weights."""
PROBE_SLICES = 6
SCORING_SHARE = 0.15
"""Under --minutes, no more of the time goes into scoring held-out scans, although one is always scored."""
CLOSE_LOOK = 0.25
"""The share of a scan that prediction is expected to read closely, in each plane."""


Scores = dict[str, dict[str, float]]
"""Means by structure: those that a `StepRecord` has fields for, and "confidence" and "dice_if_found" of the masks
that are not empty."""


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
    """`outputs` are the network's last channels, of which `names` are being learned."""

    def __init__(self, plan: Plan, names: Sequence[str], outputs: Sequence[str] | None = None) -> None:
        self.plan, self.names, self.outputs = plan, names, outputs or names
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

    def patch_seconds(self, method: Method) -> float:
        """What predicting one patch takes."""
        probe = next(iter(self.probes[False].values()))
        self._fit(method, probe)
        started = time.monotonic()
        self._fit(method, probe)
        return (time.monotonic() - started) / PROBE_SLICES

    def prediction_seconds(self, cost: Cost, patch_seconds: float) -> float:
        passes = 1 / self.plan.stride + CLOSE_LOOK * self.plan.planes
        return 3 * cost.load_seconds + passes * patch_seconds * cost.pixels / math.prod(self.plan.patch)

    def forecast(self, patch_seconds: float, seconds: float, *, twice: bool) -> float:
        """What scoring should get of so many `seconds`. It predicts `twice` if there is an older model to compare."""
        costs = (self.held_out or (self.spare if twice else {})).values()
        scans = [(1 + twice) * self.prediction_seconds(cost, patch_seconds) for cost in costs]
        probing = PROBE_SLICES * sum(map(len, self.probes.values())) * patch_seconds
        return min(sum(scans), max([SCORING_SHARE * seconds, *scans[:1]])) + probing

    def weight_leakage(self, method: Method) -> list[Leakage]:
        """A network fits the patients whom it trained on better than others."""
        if not all(self.probes.values()):
            return []
        members, others = ([self._fit(method, probe) for probe in self.probes[side].values()] for side in (False, True))
        return [leakage("weights", auc(np.array(members), others), len(members), len(others))]

    def score(self, load: Callable[[], Ensemble], seconds: float, *, agreement: bool = False) -> Scores:
        """Dice on the held-out patients, before and after the ensemble's last step, for about so many seconds.

        With `agreement`, also the Dice between the old and the new masks of the older structures.
        """
        cases, deadline = self.held_out or (self.spare if agreement else {}), time.monotonic() + seconds
        if not cases:
            return {}
        ensemble, longest = load(), 0.0
        scores: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
        for case in cases:
            if longest and time.monotonic() + longest > deadline:
                break
            started, image = time.monotonic(), case.load_image()
            counts = [ensemble.steps - 1, ensemble.steps]
            before, after = ensemble.predict_after(image, counts, None if agreement else self.names)
            for name, old in before.structures.items() if agreement else ():
                scores["agreement"][name].append(dice(after.structures[name].mask, old.mask))
            labels = case.load_labels(image, self.names if self.held_out else ())
            for name, truth in labels.masks.items():
                for field, found in (("dice_before", before), ("dice", after)):
                    if name in found.structures:
                        scores[field][name].append(dice(found.structures[name].mask, truth, labels.unknown(name)))
                if name in after.structures and after.structures[name].mask.voxels:
                    scores["dice_if_found"][name].append(scores["dice"][name][-1] or 0)
                    scores["confidence"][name].append(after.structures[name].confidence)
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
            targets.append(scan.labels(self.outputs, index, window)[:-1])
        annotated = torch.tensor([name in scan.targets for name in self.outputs])
        return Probe(torch.cat(images), torch.stack(targets), annotated) if boxes else None

    @torch.no_grad()
    def _fit(self, method: Method, probe: Probe) -> float:
        """Soft Dice."""
        hardware, network = method.task.hardware, method.network
        with hardware.autocast():
            found = method.predict(network, probe.images.to(hardware.device)).cpu()
        found, truth = found[:, -len(self.outputs) :][:, probe.annotated], probe.targets[:, probe.annotated]
        return float(2 * (found * truth).sum() / (found + truth).sum().clamp_min(1e-6))


def _means(scores: dict[str, list[float | None]]) -> dict[str, float]:
    return {name: round(value, 3) for name, values in scores.items() if (value := mean(values)) is not None}
