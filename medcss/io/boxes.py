"""Boxes in a grid, as tuples of slices."""

from collections.abc import Sequence

import numpy as np

Box = tuple[slice, ...]


def bounding_box(array: np.ndarray) -> Box:
    """The smallest box that holds every true element. It is empty if there is none."""
    box: list[slice] = []
    for axis in range(array.ndim):
        hits = np.flatnonzero(array[tuple(box)].any(axis=tuple(a for a in range(array.ndim) if a != axis)))
        box.append(slice(int(hits[0]), int(hits[-1]) + 1) if hits.size else slice(0, 0))
    return tuple(box)


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, n) for n in shape)


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(s.stop - s.start for s in box)


def intersect(a: Box, b: Box) -> Box:
    starts = [max(s.start, t.start) for s, t in zip(a, b, strict=True)]
    return tuple(slice(start, max(start, min(s.stop, t.stop))) for start, s, t in zip(starts, a, b, strict=True))


def relative(inner: Box, outer: Box) -> Box:
    return tuple(slice(s.start - t.start, s.stop - t.start) for s, t in zip(inner, outer, strict=True))


def shifted(inner: Box, outer: Box) -> Box:
    """The inverse of `relative`."""
    return tuple(slice(s.start + t.start, s.stop + t.start) for s, t in zip(inner, outer, strict=True))


def grow(box: Box, margins: tuple[int, ...], shape: tuple[int, ...]) -> Box:
    return intersect(tuple(slice(s.start - m, s.stop + m) for s, m in zip(box, margins, strict=True)), whole(shape))


def hull(boxes: Sequence[Box]) -> Box:
    """The smallest box that holds all of them."""
    filled = [box for box in boxes if all(sizes(box))] or [whole((0, 0, 0))]
    return tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*filled, strict=True))
