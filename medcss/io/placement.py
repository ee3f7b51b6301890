"""Laying one voxel grid on another, without resampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.grid import ROUNDING_MM, corner_shift
from medcss.io.guards import sized
from medcss.io.volume import Mask, Volume


@dataclass(frozen=True)
class Placement:
    """The lossless move of an array onto an image's grid: reorder the axes, flip them, and shift by whole voxels."""

    order: tuple[int, ...]
    flips: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]

    def turn(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array.transpose(self.order), self.flips)


def place(where: Path, shape: Sequence[int], affine: np.ndarray, image: Volume, *, what: str = "label") -> Placement:
    """Find how a grid lies on that of `image`, or refuse if it would take resampling or is shifted."""
    remedy = "Export both from the same series."
    snapped = np.rint(np.linalg.solve(image.affine, affine))
    turn = snapped[:3, :3]
    if not np.array_equal(turn @ turn.T, np.eye(3)):
        raise DataError(f"{where}: the {what} has another voxel size or direction than its image. {remedy}")
    order = np.abs(turn).argmax(axis=1)
    flipped = turn[range(3), order] < 0
    size = np.array(shape)[order]
    start = snapped[:3, 3].astype(int) - flipped * (size - 1)
    # One grid may be a crop of the other. Any other shift, even by whole voxels, is a fault.
    slack = np.array(image.shape) - size
    overhang = start - np.clip(start, np.minimum(slack, 0), np.maximum(slack, 0))
    snapped[:3, 3] -= overhang
    shift = corner_shift(affine, image.affine @ snapped, shape)
    if np.linalg.norm(shift) > min(ROUNDING_MM, image.spacing.min() / 4):
        sizes = f" ({sized(size.tolist())} voxels against {sized(image.shape)})" if slack.any() else ""
        raise DataError(
            f"{where}: the {what} is {np.linalg.norm(shift):.1f} mm off its image "
            f"along {'xyz'[np.abs(shift).argmax()]}{sizes}. {remedy}"
        )
    return Placement(tuple(order.tolist()), tuple(np.flatnonzero(flipped).tolist()), tuple(start.tolist()), image.shape)


def mask_at(array: np.ndarray, start: Sequence[int], shape: tuple[int, ...]) -> Mask:
    """The mask whose true voxels are those of `array`, laid from `start` on a grid of `shape` and cut to it."""
    part = Mask.of(array[tuple(slice(max(-s, 0), max(n - s, 0)) for s, n in zip(start, shape, strict=True))])
    offsets = [max(int(s), 0) if part.inside.size else 0 for s in start]
    box = tuple(slice(b.start + s, b.stop + s) for b, s in zip(part.box, offsets, strict=True))
    return Mask(shape, box, part.inside)
