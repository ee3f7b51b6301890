"""Endless batches of patches, most of them on or near a structure."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from medcss.data.augment import MAX_SCALE, REACH, augmentation
from medcss.data.batch import Batch, sent
from medcss.data.cohort import Cohort
from medcss.data.grid import Patch
from medcss.data.plan import Plan
from medcss.data.scan import CONTEXT, Scan, input_channels
from medcss.io.boxes import sizes

T = TypeVar("T")

ON_STRUCTURE = 0.5
NEAR_STRUCTURE = 0.2
"""Shares of the patches. Those near a structure teach where it ends; the rest fall anywhere on the body."""
SWAP_EVERY = 50
"""In a cohort that does not fit in memory, one scan makes way for the next after this many batches."""


class Sampler:
    def __init__(
        self, cohort: Cohort, names: Sequence[str], plan: Plan, *, seed: Sequence[int], device: torch.device
    ) -> None:
        self.cohort, self.names, self.plan, self.seed, self.device = cohort, names, plan, seed, device
        self.random = np.random.default_rng(seed)
        self.inputs = input_channels(plan.view)
        self.reach = [patch + 2 * math.ceil(patch * (REACH - 1) / 2) for patch in plan.patch]
        absolute = len(plan.view.hounsfield) == plan.view.channels
        self.augment = augmentation(plan.patch, self.inputs, plan.view.channels, absolute=absolute)

    def batches(self, start: int = 0) -> Iterator[Batch]:
        """From the `start`th on. Each has a seed of its own, so the ones before need not be drawn."""
        for number in itertools.count():
            if number >= start:
                self.random = np.random.default_rng([*self.seed, number])
                self.augment.set_random_state(int(self.random.integers(1 << 31)))
                yield self._batch(self.cohort.at_hand())
            if (number + 1) % SWAP_EVERY == 0:
                self.cohort.rotate()

    def _batch(self, scans: Sequence[Scan]) -> Batch:
        # Drawing the structure first gives a rarely annotated one as many patches as the others.
        holders = {name: found for name in self.names if (found := [scan for scan in scans if _has(scan, name)])}
        windows = np.empty((self.plan.batch, self.inputs + len(self.names) + 1, *self.reach), np.float16)
        annotated = []
        for window in windows:
            plane = int(self.random.integers(self.plan.planes))
            if holders and (kind := self.random.uniform()) < ON_STRUCTURE + NEAR_STRUCTURE:
                name = self._pick([*holders])
                scan = self._pick(holders[name]).turned(plane)
                centre = self._in_structure(scan.targets[name], near=kind >= ON_STRUCTURE)
            else:
                centre = self._in_body(scan := self._pick(scans).turned(plane))
            self._fill(window, scan, centre)
            annotated.append([name in scan.targets for name in self.names])
        patches = self.augment(sent(windows, self.device))
        images, targets, ignored = patches.split([self.inputs, len(self.names), 1], dim=1)
        return Batch(images, targets, sent(np.array(annotated), self.device)[:, :, None, None], 1 - ignored)

    def _pick(self, items: Sequence[T]) -> T:
        return items[int(self.random.integers(len(items)))]

    def _in_structure(self, target: Patch, *, near: bool) -> np.ndarray:
        tries = self.random.integers(sizes(target.box), size=(64, 3))
        filled = target.values.numpy()[tuple(tries.T)] > 0
        point = tries[filled.argmax()] if filled.any() else self.random.choice(target.values.nonzero().numpy())
        centre = point + [s.start for s in target.box] + self.random.uniform(-0.3, 0.3, 3) * [0, *self.plan.patch]
        if near:
            end = self._pick([target.box[0].start, target.box[0].stop - 1])
            centre[0] = end + self.random.normal(0, max(2, 0.2 * sizes(target.box)[0]))
        return centre

    def _in_body(self, scan: Scan) -> np.ndarray:
        index = int(self.random.integers(scan.shape[0]))
        return np.array([index, *(self.random.uniform(s.start, s.stop) for s in scan.outline.within([index]))])

    def _fill(self, target: np.ndarray, scan: Scan, centre: np.ndarray) -> None:
        index, *middles = centre.tolist()
        index, window = min(max(round(index), 0), scan.shape[0] - 1), []
        for middle, patch, reach, size in zip(middles, self.plan.patch, self.reach, scan.shape[1:], strict=True):
            # A patch that hangs far over the scan's edge would be spent on padding.
            inset = min(0.4 * patch, size / 2)
            start = round(min(max(middle, inset), size - inset) - reach / 2)
            window.append(slice(start, start + reach))
        scan.copy_inputs(index, tuple(window), self._context(), target[: self.inputs])
        scan.copy_labels(self.names, index, tuple(window), target[self.inputs :])

    def _context(self) -> list[int]:
        """The neighbouring slices as another scan might have them: nearer or farther, or ending early."""
        offsets = np.round(np.array(CONTEXT) * MAX_SCALE ** self.random.uniform(-1, 1))
        below, above = self.random.integers(4 * max(CONTEXT), size=2)
        return offsets.clip(-below, above).astype(int).tolist()


def _has(scan: Scan, name: str) -> bool:
    return name in scan.targets and scan.targets[name].values.numel() > 0
