"""One pass over a case, for its share of the moments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from medcss.inference.windows import chunks, narrowed, window_of
from medcss.io.boxes import sizes
from medcss.memory.moments import TARGETS, Moments
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.models.random_features import LEVELS, SIZE, moments_of, on_cells
from medcss.preprocessing.case import LEAST_KNOWN, PreprocessedCase
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.plan import Plan
from medcss.training.flips import flip, random_flips
from medcss.training.points import sample_points, surroundings

ROWS_AT_ONCE = 16384
"""It bounds the memory, and keeps the sums of products within 32 bits."""
PROBES = 64

Rows = tuple[torch.Tensor, torch.Tensor]
"""LEVELS·φ and y, for some samples."""


@dataclass(frozen=True, eq=False)
class CaseMoments:
    moments: Moments
    probes: np.ndarray
    """φ of a few of its samples, for the membership test. They never leave memory."""


@torch.no_grad()
def case_moments(case: PreprocessedCase, names: Sequence[str], plan: Plan, frozen: FrozenEncoder) -> CaseMoments:
    """They depend on the case and the plan alone, so merging cohorts equals pooling their patients."""
    total, probes = None, []
    nothing = torch.zeros(1, SIZE), torch.zeros(1, TARGETS * len(names))
    for phi, y in _batched(_samples(case, names, plan, frozen), nothing):
        part = moments_of(names, phi, y)
        total = total + part if total else part
        probes.append(phi[:: max(len(phi) // PROBES, 1)].float().cpu().numpy() / LEVELS)
    assert total
    rows = np.concatenate(probes)
    return CaseMoments(total, rows[:: max(len(rows) // PROBES, 1)])


def _samples(case: PreprocessedCase, names: Sequence[str], plan: Plan, frozen: FrozenEncoder) -> Iterator[Rows]:
    view, random = plan.view, np.random.default_rng(0)
    features, device, cell = frozen.random_features(view), frozen.hardware.device, 2 // view.zoom
    points = sample_points(case, names, view)
    targets = [part for name in names for part in (case.targets[name], surroundings(case.targets[name], case, view))]
    for slices in chunks(np.unique(points[:, 0]).tolist(), case.shape[1:], view.zoom):
        if not (body := window_of(case, slices, view.zoom)):
            continue
        here = points[np.isin(points[:, 0], slices)]
        window = narrowed(body, here[:, 1:], frozen.encoder.reach_cells, view.zoom)
        origin, shape = np.array([0, window[0].start, window[1].start]), np.array([len(slices), *sizes(window)])
        shape[1:] //= cell
        cells = np.column_stack([np.searchsorted(slices, here[:, 0]), (here - origin)[:, 1:] // cell])
        corners = np.column_stack([here[:, 0], cell * cells[:, 1:] + origin[1:]])
        # The structures share their samples, so a slice that any of them was drawn on counts for all.
        undrawn = np.min([_cell_means(case.skipped.get(name), corners, cell) for name in names], axis=0)
        unknown = np.maximum(undrawn, _cell_means(case.ignored, corners, cell))
        if not (valid := ((cells >= 0) & (cells < shape)).all(1) & (unknown < 1 - LEAST_KNOWN)).any():
            continue
        cells, y = cells[valid], np.column_stack([_cell_means(target, corners[valid], cell) for target in targets])
        images = case.inputs(slices, window)
        # For lesions, each slice is mirrored at random. Otherwise the sums would learn their few places.
        for number, image in enumerate(images.numpy()):
            own, flips = cells[:, 0] == number, random_flips(plan, 0, random)
            flip(image, flips, view)
            for axis in flips.keys() - {0}:
                cells[own, axis] = shape[axis] - 1 - cells[own, axis]
        images = images.to(device)
        maps = features.maps(on_cells(images, view), frozen.encode(images, view))
        yield features.at(maps, torch.from_numpy(cells).to(device)), torch.from_numpy(y).to(device)


def _cell_means(array: CroppedArray | None, corners: np.ndarray, side: int) -> np.ndarray:
    """Over the squares of pixels whose first corners are the (cell, 3) indices."""
    sums = np.zeros(len(corners), np.float32)
    if array is not None and array.values.numel():
        for row, column in np.ndindex(side, side):
            local = corners + np.subtract([0, row, column], [edge.start for edge in array.box])
            inside = ((local >= 0) & (local < array.values.shape)).all(1)
            sums[inside] += array.values.numpy()[*local[inside].T]
    return sums / side**2


def _batched(samples: Iterator[Rows], nothing: Rows) -> Iterator[Rows]:
    """The same rows, in fewer and bounded pieces. If there are none, it yields `nothing`."""
    waiting: list[Rows] = []
    for rows in samples:
        if sum(len(phi) for phi, _ in waiting) >= ROWS_AT_ONCE:
            yield from _joined(waiting)
            waiting = []
        waiting.append(rows)
    yield from _joined(waiting or [nothing])


def _joined(pieces: Sequence[Rows]) -> Iterator[Rows]:
    phi, y = (torch.cat(parts).split(2 * ROWS_AT_ONCE) for parts in zip(*pieces, strict=True))
    return zip(phi, y, strict=True)
