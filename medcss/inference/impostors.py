"""Which large pieces of an organ are something else, as a fluid-filled stomach beside the spleen is."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from medcss.inference.embedding import squared_distance
from medcss.inference.member import KnownStructure
from medcss.memory.prototype import Prototype
from medcss.preprocessing.grid import CroppedArray

LESS_ALIKE = 1.8
"""An impostor's squared distance from the prototype is so many times that of the most alike piece, or more."""
TOO_LARGE = 1.5
"""Only an organ whose pieces together exceed its usual volume by so many deviations is searched for impostors."""


def impostors(
    pieces: Sequence[CroppedArray],
    known: KnownStructure,
    embed: Callable[[CroppedArray], Prototype | None],
    voxel_ml: float,
) -> list[int]:
    """The numbers of the pieces that look far less like the organ than another, and that make it too large.

    The halves of an organ that came apart may look unlike each other too, but together they have its usual volume.
    """
    ml = [voxel_ml * int((piece.values > 0.5).sum()) for piece in pieces]
    if not known.prototypes or (excess := known.volume_deviations(sum(ml))) < TOO_LARGE:
        return []
    pooled = reduce(operator.add, known.prototypes)
    distances = [squared_distance(found, pooled) if found else math.inf for found in map(embed, pieces)]
    return [
        number
        for number, distance in enumerate(distances)
        if distance > LESS_ALIKE * min(distances) and abs(known.volume_deviations(sum(ml) - ml[number])) < excess
    ]
