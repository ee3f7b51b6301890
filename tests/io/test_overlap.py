import itertools

import numpy as np

from medcss.io.overlap import label_map
from medcss.io.volume import Mask

SHAPE = (12, 2, 2)


def settle(spans, confidence=None):
    """The one label map of bars along the first axis, whatever their order."""
    masks = {name: Mask.of(np.isin(np.indices(SHAPE)[0], span)) for name, span in spans.items()}
    values = {name: value for value, name in enumerate(spans, start=1)}
    sure = confidence and {name: np.full(masks[name].inside.shape, level) for name, level in confidence.items()}
    maps = [label_map(dict(order), values, SHAPE, sure) for order in itertools.permutations(masks.items())]
    [result] = {"".join(map(str, found[:, 0, 0])) for found in maps}
    return result


def test_the_inner_structure_wins_however_sure_the_outer_is():
    spans = {"liver": range(9), "tumour": range(6, 10), "core": range(7, 8)}
    assert settle(spans, {"liver": 0.99, "tumour": 0.8, "core": 0.6}) == "111111232200"


def test_neighbours_share_by_confidence_or_else_by_size():
    spans = {"large": range(7), "small": range(5, 10), "absent": range(0)}
    assert settle(spans, {"large": 0.9, "small": 0.6}) == "111111122200"
    assert settle(spans, {"large": 0.6, "small": 0.9}) == settle(spans) == "111112222200"


def test_equal_structures_and_confidences_still_have_one_winner():
    assert settle({"b": range(3), "a": range(3)}, {"a": 0.5, "b": 0.5}) == "222000000000"


def test_values_above_255_fit():
    assert label_map({"a": Mask.of(np.ones(SHAPE))}, {"a": 300}, SHAPE).max() == 300
