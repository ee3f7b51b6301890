"""From pixels to closed contours. Points are (column, row), with pixel centres at whole numbers."""

import numpy as np
from contourpy import contour_generator


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """One polygon for each piece of a (column, row) mask, midway between the pixels inside and outside.

    Holes are keyholes, so the polygons mean the same whether a reader joins them or takes them even-odd.
    """
    generator = contour_generator(z=np.pad(mask.T, 1), fill_type="OuterOffset")
    polygons = []
    for points, offsets in zip(*generator.filled(0.5, 2), strict=True):
        polygon, *holes = (_corners(ring[:-1] - 1) for ring in np.split(points, offsets[1:-1]))
        for hole in sorted(map(_from_top_left, holes), key=lambda hole: (hole[0, 1], hole[0, 0])):
            polygon = _with_keyhole(polygon, hole)
        polygons.append(polygon)
    return polygons


def _corners(points: np.ndarray) -> np.ndarray:
    turns = (points - np.roll(points, 1, axis=0) != np.roll(points, -1, axis=0) - points).any(axis=1)
    return points[turns]


def _from_top_left(points: np.ndarray) -> np.ndarray:
    return np.roll(points, -np.lexsort(points.T)[0], axis=0)


def _with_keyhole(polygon: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Join a hole by a channel of no width, from its first point leftwards to the nearest edge.

    That point lies between two rows, so the channel meets no pixel's centre. Holes above it must be joined already.
    """
    x, y = hole[0]
    (x0, y0), (x1, y1) = polygon.T, np.roll(polygon, -1, axis=0).T
    edges = np.flatnonzero((y0 != y1) & (np.minimum(y0, y1) <= y) & (y <= np.maximum(y0, y1)))
    crossings = x0[edges] + (y - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    nearest = np.where(crossings < x, crossings, -np.inf).argmax()
    mouth, cut = [(crossings[nearest], y)], edges[nearest] + 1
    joined = np.concatenate([polygon[:cut], mouth, hole, hole[:1], mouth, polygon[cut:]])
    return joined[(joined != np.roll(joined, 1, axis=0)).any(axis=1)]
