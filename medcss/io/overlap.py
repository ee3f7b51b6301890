"""One label for each voxel, from masks that may overlap."""

from collections.abc import Mapping, Sequence

import numpy as np

from medcss.io.boxes import intersect, relative
from medcss.io.volume import Mask

MOSTLY = 0.5
"""A structure lies inside a larger one when they share more than this part of it."""


def label_map(
    masks: Mapping[str, Mask],
    values: Mapping[str, int],
    shape: Sequence[int],
    confidence: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray:
    """Settle overlaps, whatever the order of `masks`.

    A structure that lies mostly inside another wins there. Any other contested voxel goes to the higher `confidence`,
    which has the shape of each mask's box, and failing that to the smaller structure.
    """
    sizes = {name: mask.voxels for name, mask in masks.items()}
    names = sorted((name for name in masks if sizes[name]), key=lambda name: (sizes[name], name))
    claims = {name: masks[name].inside.copy(order="K") for name in names}
    rivals = []
    for small, large in _meeting(names, masks):
        common = intersect(masks[small].box, masks[large].box)
        in_small, in_large = relative(common, masks[small].box), relative(common, masks[large].box)
        shared = masks[small].inside[in_small] & masks[large].inside[in_large]
        count = np.count_nonzero(shared)
        if count > MOSTLY * sizes[small] and sizes[small] < sizes[large]:
            claims[large][in_large] &= ~shared
        elif count:
            rivals.append((small, in_small, large, in_large))
    if confidence is not None:
        # Only claims that outlasted the nesting compete, so every contested voxel keeps a winner.
        contests = [claims[small][in_small] & claims[large][in_large] for small, in_small, large, in_large in rivals]
        for contested, (small, in_small, large, in_large) in zip(contests, rivals, strict=True):
            surer = confidence[large][in_large] > confidence[small][in_small]
            claims[small][in_small] &= ~(contested & surer)
            claims[large][in_large] &= ~(contested & ~surer)
    result = np.zeros(shape, np.min_scalar_type(max(values.values(), default=0)), order="F")
    for name in reversed(names):
        result[masks[name].box][claims[name]] = values[name]
    return result


def _meeting(names: Sequence[str], masks: Mapping[str, Mask]) -> list[tuple[str, str]]:
    """The pairs whose boxes meet, in order. Of hundreds of structures, few do."""
    sides = np.reshape([[(side.start, side.stop) for side in masks[name].box] for name in names], (-1, 3, 2))
    begins_before_end = (sides[:, None, :, 0] < sides[None, :, :, 1]).all(axis=2)
    return [(names[a], names[b]) for a, b in np.argwhere(np.triu(begins_before_end & begins_before_end.T, 1))]
