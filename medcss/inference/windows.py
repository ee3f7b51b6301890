"""Which parts of a scan go through a network together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from medcss.io.boxes import Box, bounding_box, grow, intersect, shifted, sizes
from medcss.preprocessing.case import MARGIN_PIXELS, PreprocessedCase

CHUNK_CELLS = 1 << 15
SLAB = 12
"""The most slices that share one window."""


def chunks(slices: Sequence[int], shape: Sequence[int], zoom: int) -> list[list[int]]:
    """As many slices of this shape at a time as keep their features in the processor's cache."""
    size = min(max(CHUNK_CELLS * 4 // (math.prod(shape) * zoom**2), 1), SLAB)
    return [list(slices[start : start + size]) for start in range(0, len(slices), size)]


def window_of(case: PreprocessedCase, slices: list[int], zoom: int) -> Box | None:
    """The tissue in these slices, if there is any."""
    body = case.outline.within(slices)
    return padded(grow(body, (MARGIN_PIXELS,) * 2, case.shape[1:]), zoom) if all(sizes(body)) else None


def padded(window: Box, zoom: int) -> Box:
    """To a size that the encoder halves evenly."""
    extras = [-size % (16 // zoom) for size in sizes(window)]
    return tuple(slice(s.start - n // 2, s.stop + n - n // 2) for s, n in zip(window, extras, strict=True))


def narrowed(window: Box, points: np.ndarray, cells: int, zoom: int) -> Box:
    """The part within so many cells of the (point, 2) pixels. The encoder's coarsest grid stays where it was."""
    step, origin = 16 // zoom, np.array([side.start for side in window])
    starts = origin + (points.min(0) - origin - cells * 2 // zoom) // step * step
    stops = origin + ((points.max(0) - origin + cells * 2 // zoom) // step + 1) * step
    return intersect(window, tuple(map(slice, starts.tolist(), stops.tolist())))


def windows_around(candidates: np.ndarray, reach: int, margin: int) -> Iterator[tuple[list[int], Box]]:
    """Slices and a window, which together cover all within `reach` slices and `margin` pixels of a candidate."""
    area = grow(bounding_box(np.asarray(candidates.any(0))), (margin, margin), candidates.shape[1:])
    candidates = np.ascontiguousarray(candidates[:, *area])
    for start in range(0, len(candidates), SLAB):
        first = max(start - reach, 0)
        if not (shadow := (near := candidates[first : start + SLAB + reach]).any(0)).any():
            continue
        for window in ndimage.find_objects(ndimage.label(ndimage.maximum_filter(shadow, 2 * margin + 1))[0]):
            hits = first + np.flatnonzero(near[:, *window].any((1, 2)))
            slab = range(start, min(start + SLAB, len(candidates)))
            yield [z for z in slab if abs(hits - z).min() <= reach], shifted(window, area)
