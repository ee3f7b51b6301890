"""From closed contours to pixels. Points are (column, row), with pixel centres at whole numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from medcss.io.boxes import Box, intersect, relative, sizes, whole

MAX_CROSSINGS = 10_000_000
ON_PATH = 0.02
"""In pixels. A centre that is this near to a path is on it, but for the rounding of the path's coordinates."""
SAME_PATH = 0.1
"""In pixels. Two contours that differ by no more than this are one."""
SAMPLED_POINTS = 64


def fill(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """The pixels whose centres lie within or on CLOSED_PLANAR contours.

    A contour inside another is a hole, and one inside a hole is an island. Those that cross or repeat are joined.
    """
    contours = sorted(_rasterise(polygons, shape), key=lambda contour: -contour.area)
    lows, highs = (np.array([bound(c.points, axis=0) for c in contours]) for bound in (np.min, np.max))
    depths: dict[Contour, int] = {}
    holes: dict[Contour, list[Contour]] = {}
    for n, contour in enumerate(contours):
        near = ((lows[:n] <= lows[n] + SAME_PATH) & (highs[:n] >= highs[n] - SAME_PATH)).all(axis=1)
        around = [contours[m] for m in np.flatnonzero(near) if contours[m] in depths and contours[m].holds(contour)]
        if any(contour.holds(other) for other in around):
            continue
        depths[contour] = 1 + max((depths[other] for other in around), default=-1)
        for other in around:
            if depths[other] == depths[contour] - 1:
                holes.setdefault(other, []).append(contour)
    mask = np.zeros(shape, bool)
    for contour, depth in depths.items():
        if depth % 2 == 0:
            mask[contour.box] |= contour.without(holes.get(contour, []))
    return mask


def fill_xor(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """The pixels whose centres lie within an odd number of CLOSEDPLANAR_XOR contours, or on one."""
    inside, paths = np.zeros((2, *shape), bool)
    for contour in _rasterise(polygons, shape):
        inside[contour.box] ^= contour.inside
        paths[contour.box] |= contour.path
    return inside | paths


@dataclass(frozen=True, eq=False)
class Contour:
    points: np.ndarray
    box: Box
    inside: np.ndarray
    """Within the box, the pixels that it encloses by the even-odd rule, which leaves a keyhole open."""
    path: np.ndarray
    """Within the box, the pixels whose centres it passes through."""

    @classmethod
    def of(cls, points: np.ndarray, shape: tuple[int, int]) -> Self:
        starts, stops = np.floor(points.min(axis=0)).clip(0, shape), (np.ceil(points.max(axis=0)) + 1).clip(0, shape)
        box = intersect(tuple(slice(int(a), int(b)) for a, b in zip(starts, stops, strict=True)), whole(shape))
        local, size = points - starts, sizes(box)
        path = _centres_on_rows(local, size) | _centres_on_rows(local[:, ::-1], size[::-1]).T
        return cls(points, box, _enclosed(local, size), path)

    @property
    def area(self) -> float:
        x, y = (self.points - self.points[0]).T
        return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2

    def holds(self, other: "Contour") -> bool:
        """Whether another contour lies within this one, or on it."""
        common = intersect(self.box, other.box)
        own = (self.inside | self.path)[relative(common, self.box)]
        enclosed = (other.inside & ~other.path)[relative(common, other.box)]
        sample = other.points[:: max(len(other.points) // SAMPLED_POINTS, 1)]
        return _covers(self.points, sample) and _covers(self.points, np.argwhere(enclosed & ~own)[:1] + _corner(common))

    def without(self, holes: Sequence["Contour"]) -> np.ndarray:
        """Its pixels, less those strictly within the holes: a hole's path belongs to the ROI too."""
        pixels = self.inside | self.path
        for hole in holes:
            common = intersect(self.box, hole.box)
            pixels[relative(common, self.box)] &= (hole.path | ~hole.inside)[relative(common, hole.box)]
        return pixels


def _corner(box: Box) -> list[int]:
    return [side.start for side in box]


def _rasterise(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> list[Contour]:
    clipped = (polygon.clip(0, shape) for polygon in polygons)
    if sum(np.abs(np.diff(points, axis=0)).sum() for points in clipped) > MAX_CROSSINGS:
        raise ValueError("absurdly long contours on one slice")
    return [Contour.of(polygon, shape) for polygon in polygons]


def _edges(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return points, np.concatenate([points[1:], points[:1]])


def _crossings(points: np.ndarray, first: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each edge meets the rows from its `first` to before its `stop`, as columns and rows."""
    counts = (stop - first).astype(int)
    edge = np.repeat(np.arange(len(counts)), counts)
    row = first.astype(int)[edge] + np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    (x0, y0), (x1, y1) = (ends[edge].T for ends in _edges(points))
    along = np.divide(row - y0, y1 - y0, out=np.zeros(len(row)), where=y0 != y1).clip(0, 1)
    return x0 + along * (x1 - x0), row


def _enclosed(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    columns, rows = shape
    # An edge crosses the rows from its lower end up to, but not at, its upper end, so that a vertex counts once.
    first, stop = np.ceil(np.sort(_edges(points[:, 1]), axis=0)).clip(0, rows)
    x, row = _crossings(points, first, stop)
    toggles = np.zeros((columns + 1, rows), bool)
    np.logical_xor.at(toggles, (np.ceil(x).clip(0, columns).astype(int), row), True)
    return np.logical_xor.accumulate(toggles[:-1], axis=0)


def _centres_on_rows(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels at whose centres the path meets a row."""
    columns, rows = shape
    low, high = np.sort(_edges(points[:, 1]), axis=0)
    x, row = _crossings(points, np.ceil(low - ON_PATH).clip(0, rows), (np.floor(high + ON_PATH) + 1).clip(0, rows))
    column = np.rint(x)
    hit = (np.abs(x - column) <= ON_PATH) & (column >= 0) & (column < columns)
    pixels = np.zeros(shape, bool)
    pixels[column[hit].astype(int), row[hit]] = True
    return pixels


def _covers(polygon: np.ndarray, points: np.ndarray) -> bool:
    """Whether all the points lie within a polygon, or on it."""
    start, end = _edges(polygon)
    steps, offsets = end - start, points[:, None] - start
    along = ((offsets * steps).sum(axis=2) / np.maximum((steps**2).sum(axis=1), 1e-12)).clip(0, 1)
    on_path = np.linalg.norm(offsets - along[..., None] * steps, axis=2).min(axis=1) <= SAME_PATH
    spans = (start[:, 1] > points[:, 1:]) != (end[:, 1] > points[:, 1:])
    to_the_right = (offsets[..., 1] * steps[:, 0] - offsets[..., 0] * steps[:, 1]) * steps[:, 1] > 0
    return bool((on_path | (np.count_nonzero(spans & to_the_right, axis=1) % 2 == 1)).all())
