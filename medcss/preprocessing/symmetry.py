"""Whether a cohort's structures may be mirrored from left to right, and which of them then change places."""

from collections.abc import Sequence

import numpy as np

from medcss.io.names import side_and_words
from medcss.preprocessing.fingerprint import Fingerprint, has_fixed_place, shapes_of

TWIN_WITHIN = 0.35
"""A structure's mirror image lies within this share of its length of its twin."""
TWIN_VOLUMES = 1.6
MIDLINE_WITHIN = 0.25
"""A structure straddles the midline if its centroid is off it by less than this share of its width."""


def mirror_partners(fingerprints: Sequence[Fingerprint], names: Sequence[str]) -> tuple[int, ...]:
    """For each structure, the number of its twin on the other side, or its own if it has no side.

    Twins are told by their places, so names may be mere numbers. Empty if any structure has a side and no twin here:
    mirroring a liver, or one kidney of two, would teach the wrong side.
    """
    shapes = [shapes_of(fingerprints, name) for name in names]
    rows = [[[*s.offset_mm, s.height_mm, s.length_mm, s.width_mm, np.log(s.volume_ml)] for s in own] for own in shapes]
    medians = np.array([np.median(own, axis=0) for own in rows])
    places, (lengths, widths, volumes) = medians[:, :3], medians[:, 3:].T
    distances = np.linalg.norm(places[:, None] * [-1, 1, 1] - places, axis=2) / lengths[:, None]
    mismatch = distances + np.abs(volumes[:, None] - volumes) / 4
    mismatch[places[:, None, 0] * places[:, 0] >= 0] = np.inf
    nearest, partners = mismatch.argmin(1), []
    for own, other in enumerate(nearest.tolist()):
        midline = np.abs(places[[own, other], 0]) < MIDLINE_WITHIN * widths[[own, other]]
        paired = nearest[other] == own and np.isfinite(mismatch[own, other]) and not midline.any()
        alike = abs(volumes[own] - volumes[other]) < np.log(TWIN_VOLUMES)
        if paired and alike and max(distances[own, other], distances[other, own]) < TWIN_WITHIN:
            partners.append(other)
        elif not _has_side(names[own]) and (midline[0] or _on_either_side(fingerprints, names[own])):
            partners.append(own)
        else:
            return ()
    return tuple(partners)


def _has_side(name: str) -> bool:
    sides, _ = side_and_words(name)
    return bool(sides)


def _on_either_side(fingerprints: Sequence[Fingerprint], name: str) -> bool:
    sides = {shape.offset_mm[0] > 0 for shape in shapes_of(fingerprints, name)}
    return len(sides) == 2 and has_fixed_place(fingerprints, name) is False
