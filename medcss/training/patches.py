"""Where patches fall: most of them on or near a structure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from medcss.io.boxes import Box, intersect, sizes, whole
from medcss.preprocessing.case import CONTEXT, LEAST_KNOWN, PreprocessedCase, copy_sections, input_channels
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.plan import Plan
from medcss.training.flips import Flips, flip, random_flips, swaps_sides

T = TypeVar("T")

MAX_SCALE = 1.25
REACH = 1.6
"""How much larger than a patch the window must be from which it is warped."""
ON_STRUCTURE = 0.5
NEAR_STRUCTURE = 0.2
"""Shares of the patches. Those near a structure teach where it ends; the rest fall anywhere on the body."""
ON_DRAWN_SLICE = 0.5
"""Where slices were skipped, this share of the patches seeks a drawn one. The rest take interpolated labels."""
NEAREST_SLICES = 21
"""A patch on an unlabelled slice moves to a labelled one among so many."""


@dataclass(frozen=True, eq=False)
class PatchSampler:
    """Cuts one batch's windows, which are larger than patches so that they can be warped."""

    cases: Sequence[PreprocessedCase]
    names: Sequence[str]
    plan: Plan
    random: np.random.Generator
    sparse: bool
    """Whether any scan of the cohort has skipped slices."""

    def cut(self, *, pinned: bool) -> tuple[torch.Tensor, np.ndarray]:
        """Stacks of inputs, targets, ignored pixels and, if `sparse`, each structure's skipped pixels.

        With them comes, for each stack, which structures its scan annotates.
        """
        # Drawing the structure first gives a rarely annotated one as many patches as the others.
        holders = {name: found for name in self.names if (found := [case for case in self.cases if _has(case, name)])}
        reach = [patch + 2 * math.ceil(patch * (REACH - 1) / 2) for patch in self.plan.patch]
        layers = input_channels(self.plan.view) + len(self.names) + 1 + self.sparse * len(self.names)
        windows, annotated = torch.empty(self.plan.batch, layers, *reach, dtype=torch.float16, pin_memory=pinned), []
        for window in windows.numpy():
            plane = int(self.random.integers(self.plan.planes))
            if holders and (kind := self.random.uniform()) < ON_STRUCTURE + NEAR_STRUCTURE:
                name = self._pick([*holders])
                case = self._pick(holders[name]).turned(plane)
                centre = self._in_structure(case.targets[name], near=kind >= ON_STRUCTURE)
            else:
                centre = self._in_body(case := self._pick(self.cases).turned(plane))
                name = next(iter(case.skipped), "")
            names = self._fill(window, case, centre, name, random_flips(self.plan, plane, self.random))
            annotated.append([name in case.targets for name in names])
        return windows, np.array(annotated)

    def _pick(self, items: Sequence[T]) -> T:
        return items[int(self.random.integers(len(items)))]

    def _in_structure(self, target: CroppedArray, *, near: bool) -> np.ndarray:
        tries = self.random.integers(sizes(target.box), size=(64, 3))
        filled = target.values.numpy()[tuple(tries.T)] > 0
        point = tries[filled.argmax()] if filled.any() else self.random.choice(target.values.nonzero().numpy())
        centre = point + [s.start for s in target.box] + self.random.uniform(-0.3, 0.3, 3) * [0, *self.plan.patch]
        if near:
            end = self._pick([target.box[0].start, target.box[0].stop - 1])
            centre[0] = end + self.random.normal(0, max(2, 0.2 * sizes(target.box)[0]))
        return centre

    def _in_body(self, case: PreprocessedCase) -> np.ndarray:
        index = int(self.random.integers(case.shape[0]))
        return np.array([index, *(self.random.uniform(s.start, s.stop) for s in case.outline.within([index]))])

    def _fill(
        self, target: np.ndarray, case: PreprocessedCase, centre: np.ndarray, name: str, flips: Flips
    ) -> Sequence[str]:
        """Returns the structure that each layer of labels shows."""
        index, *middles = centre.tolist()
        index, window = min(max(round(index), 0), case.shape[0] - 1), []
        for middle, patch, reach, size in zip(middles, self.plan.patch, target.shape[1:], case.shape[1:], strict=True):
            # A patch that hangs far over the scan's edge would be spent on padding.
            inset = min(0.4 * patch, size / 2)
            start = round(min(max(middle, inset), size - inset) - reach / 2)
            window.append(slice(start, start + reach))
        if name not in case.skipped or self.random.uniform() < ON_DRAWN_SLICE:
            index = _nearest_labelled(case, name, index, tuple(window))
        names = [self.names[twin] for twin in self.plan.mirror] if swaps_sides(flips) else self.names
        inputs, labels, skipped = np.split(target, np.cumsum([input_channels(self.plan.view), len(self.names) + 1]))
        case.copy_inputs(index, tuple(window), self._context(), inputs)
        case.copy_labels(names, index, tuple(window), labels)
        if self.sparse:
            copy_sections([*map(case.skipped.get, names)], index, tuple(window), skipped)
        flip(target, flips, self.plan.view)
        return names

    def _context(self) -> list[int]:
        """The neighbouring slices as another scan might have them: nearer or farther, or ending early."""
        offsets = np.round(np.array(CONTEXT) * MAX_SCALE ** self.random.uniform(-1, 1))
        below, above = self.random.integers(4 * max(CONTEXT), size=2)
        return offsets.clip(-below, above).astype(int).tolist()


def _nearest_labelled(case: PreprocessedCase, name: str, index: int, window: Box) -> int:
    """The slice nearest to `index` in whose window something is known of the structure."""
    if not (patches := [patch for patch in (case.ignored, case.skipped.get(name)) if patch]):
        return index
    window = intersect(window, whole(case.shape[1:]))
    unknown = np.empty((len(patches), *sizes(window)), np.float16)
    for near in sorted(range(case.shape[0]), key=lambda z: abs(z - index))[:NEAREST_SLICES]:
        copy_sections(patches, near, window, unknown)
        if unknown[:, ::2, ::2].max(0).min() < 1 - LEAST_KNOWN:
            return near
    return index


def _has(case: PreprocessedCase, name: str) -> bool:
    return name in case.targets and case.targets[name].values.numel() > 0
