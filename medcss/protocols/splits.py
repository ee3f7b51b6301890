"""Which classes, and which images, each step of a protocol has."""

import itertools
import random
import re
from collections.abc import Sequence

from medcss.errors import ConfigError

USUAL = {20: "19-1, 15-5, 15-1, 10-1, 5-3 or 10-5-5", 150: "100-50, 100-10 or 50-50"}


def class_groups(protocol: str, classes: int) -> list[range]:
    """Label values by step. "15-1" is 15 classes and then one at a time; "10-5-5" spells every step out."""
    if protocol == "offline":
        return [range(1, classes + 1)]
    sizes = list(map(int, protocol.split("-"))) if re.fullmatch(r"[1-9][0-9]{0,2}(-[1-9][0-9]{0,2})+", protocol) else []
    if len(sizes) == 2:
        sizes += [sizes[1]] * ((classes - sum(sizes)) // sizes[1])
    if sum(sizes) != classes:
        raise ConfigError(
            f"--protocol: '{protocol}' does not split {classes} classes. Expected A-B, for A classes and then B a step"
            f" until all are learned, such as {USUAL[classes]}."
        )
    return [range(start, stop) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=1))]


def step_images(contents: Sequence[frozenset[int]], new: range, *, disjoint: bool) -> list[int]:
    """The images that show a new class. In the disjoint setting, they must show no future class either."""
    return [
        index
        for index, shown in enumerate(contents)
        if not shown.isdisjoint(new) and not (disjoint and max(shown) >= new.stop)
    ]


def keep_images(holders: Sequence[Sequence[int]], count: int, seed: int) -> list[int]:
    """STAR-M's memory: `count` images, taken in turn from each class's `holders`."""
    shuffled = [random.Random(seed + turn).sample(images, len(images)) for turn, images in enumerate(holders)]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*shuffled))
    return list(dict.fromkeys(image for image in turns if image is not None))[:count]
