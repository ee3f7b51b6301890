"""One pass over a case, for its share of the moments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from medcss.inference.windows import chunks, narrowed, window_of
from medcss.io.boxes import sizes
from medcss.memory.moments import TARGETS, Moments
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.models.random_features import LEVELS, ROWS_IN_CACHE, SIZE, moments_of, on_cells
from medcss.preprocessing.case import LEAST_KNOWN, PreprocessedCase
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.plan import Plan
from medcss.training.flips import flip, random_flips
from medcss.training.points import sample_points, surroundings

ROWS_AT_ONCE = 16384
"""It bounds the memory, and keeps the sums of products within 32 bits."""
PROBES = 64

Rows = tuple[torch.Tensor, torch.Tensor]
"""LEVELS·φ in bytes, and y, for some samples."""


@dataclass(frozen=True, eq=False)
class CaseMoments:
    moments: Moments
    probes: np.ndarray
    """φ of a few of its samples, for the membership test. They never leave memory."""


@torch.no_grad()
def case_moments(
    case: PreprocessedCase, names: Sequence[str], plan: Plan, frozen: FrozenEncoder, density: float = 1.0
) -> CaseMoments:
    """They depend on the case and the plan alone, so merging cohorts equals pooling their patients.

    Below a `density` of 1 there are fewer samples, which count for more. A patient then weighs as much as any other.
    """
    total, probes = None, []
    nothing = torch.zeros(1, SIZE), torch.zeros(1, TARGETS * len(names))
    for phi, y in _batched(_samples(case, names, plan, frozen, density), nothing):
        part = moments_of(names, phi, y)
        total = total + part if total else part
        probes.append(phi[:: max(len(phi) // PROBES, 1)].float().cpu().numpy() / LEVELS)
    assert total
    rows = np.concatenate(probes)
    return CaseMoments(total.divided(density), rows[:: max(len(rows) // PROBES, 1)])


def _samples(
    case: PreprocessedCase, names: Sequence[str], plan: Plan, frozen: FrozenEncoder, density: float
) -> Iterator[Rows]:
    view, random = plan.view, np.random.default_rng(0)
    features, device, cell = frozen.random_features(view), frozen.hardware.device, 2 // view.zoom
    points = sample_points(case, names, plan, density)
    targets = [part for name in names for part in (case.targets[name], surroundings(case.targets[name], case, view))]
    for slices in chunks(np.unique(points[:, 0]).tolist(), case.shape[1:], view.zoom):
        if not (body := window_of(case, slices, view.zoom)):
            continue
        here = points[np.isin(points[:, 0], slices)]
        window = narrowed(body, here[:, 1:], frozen.encoder.reach_cells, view.zoom)
        origin, shape = np.array([0, window[0].start, window[1].start]), np.array([len(slices), *sizes(window)])
        shape[1:] //= cell
        cells = np.column_stack([np.searchsorted(slices, here[:, 0]), (here - origin)[:, 1:] // cell])
        cells, counts = _distinct(cells, shape)
        corners = np.column_stack([np.take(slices, cells[:, 0]), cell * cells[:, 1:] + origin[1:]])
        if not (known := _is_known(case, names, corners, cell)).any():
            continue
        cells, counts, y = cells[known], counts[known], _cell_means(targets, corners[known], cell)
        images = case.inputs(slices, window)
        # For lesions, each slice is mirrored at random. Otherwise the sums would learn their few places.
        for number, image in enumerate(images.numpy()):
            own, flips = cells[:, 0] == number, random_flips(plan, 0, random)
            flip(image, flips, view)
            for axis in flips.keys() - {0}:
                cells[own, axis] = shape[axis] - 1 - cells[own, axis]
        images = images.to(device)
        maps = features.maps(on_cells(images, view), frozen.encode(images, view))
        parts = (torch.from_numpy(array).to(device).split(ROWS_IN_CACHE) for array in (cells, y, counts))
        for places, labels, times in zip(*parts, strict=True):
            drawn = torch.repeat_interleave(times)
            yield features.at(maps, places).to(torch.int8).index_select(0, drawn), labels.index_select(0, drawn)


def _distinct(cells: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the (cell, 3) indices that lie within the shape, in order, and how often each was drawn."""
    inside = cells[((cells >= 0) & (cells < shape)).all(1)]
    flat, counts = np.unique(np.ravel_multi_index(tuple(inside.T), tuple(shape)), return_counts=True)
    return np.column_stack(np.unravel_index(flat, tuple(shape))), counts


def _is_known(case: PreprocessedCase, names: Sequence[str], corners: np.ndarray, side: int) -> np.ndarray:
    """The structures share their samples, so a slice that any of them was drawn on counts for all."""
    undrawn = _cell_means([case.skipped.get(name) for name in names], corners, side).min(1)
    return np.asarray(np.maximum(undrawn, _cell_means([case.ignored], corners, side)[:, 0]) < 1 - LEAST_KNOWN)


def _cell_means(arrays: Sequence[CroppedArray | None], corners: np.ndarray, side: int) -> np.ndarray:
    """(cell, array): over the squares of pixels whose first corners are the (cell, 3) indices, sorted by slice."""
    sums, slices = np.zeros((len(corners), len(arrays)), np.float32), corners[:, 0].copy()
    for number, array in enumerate(arrays):
        if array is None:
            continue
        first, last = slices.searchsorted([array.box[0].start, array.box[0].stop])
        for row, column in np.ndindex(side, side) if first < last else ():
            local = corners[first:last] + np.subtract([0, row, column], [edge.start for edge in array.box])
            inside = ((local >= 0) & (local < array.values.shape)).all(1)
            sums[first:last, number][inside] += array.values.numpy()[*local[inside].T]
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
