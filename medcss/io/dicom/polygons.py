"""From closed contours to pixels and back. Points are (column, row), with pixel centres at whole numbers."""

from collections.abc import Sequence

import numpy as np
from contourpy import contour_generator

MAX_CROSSINGS = 10_000_000


def fill(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """The pixels whose centres lie within an odd number of polygons: rings, islands and keyholes alike."""
    columns, rows = shape
    start, end = np.concatenate(polygons), np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    # An edge crosses the rows from its lower end up to, but not at, its upper end, so that a vertex counts once.
    first, stop = np.ceil(np.sort([start[:, 1], end[:, 1]], axis=0)).clip(0, rows).astype(int)
    counts = stop - first
    if counts.sum() > MAX_CROSSINGS:
        raise ValueError("absurdly long contours on one slice")
    edge = np.repeat(np.arange(len(counts)), counts)
    row = first[edge] + np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    (x0, y0), (x1, y1) = start[edge].T, end[edge].T
    column = np.ceil(x0 + (row - y0) * (x1 - x0) / (y1 - y0)).clip(0, columns).astype(int)
    toggles = np.zeros((rows, columns + 1), bool)
    np.logical_xor.at(toggles, (row, column), True)
    return np.logical_xor.accumulate(toggles[:, :-1], axis=1).T


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """Polygons that run midway between the pixels inside and outside, so that `fill` gives the mask back."""
    polygons = []
    for line in contour_generator(z=np.pad(mask.T, 1), line_type="Separate").lines(0.5):
        points = np.asarray(line)[:-1] - 1
        turns = (points - np.roll(points, 1, axis=0) != np.roll(points, -1, axis=0) - points).any(axis=1)
        polygons.append(points[turns])
    return polygons
