"""The closed form draws a lesion's border at a share of its peak."""

import numpy as np
import pytest
import torch

from medcss.inference.lesion_borders import GENTLE, redrawn
from medcss.io.boxes import whole
from medcss.preprocessing.grid import CroppedArray


def found(*peaks):
    """The masks of blobs with these peak scores, which lie side by side."""
    blob = (-torch.stack(torch.meshgrid(*[torch.linspace(-3, 3, 21)] * 3, indexing="ij")).square().sum(0) / 2).exp()
    scores = torch.cat([peak * blob for peak in peaks])
    result = redrawn(CroppedArray(whole(scores.shape), GENTLE.probabilities(scores).half()))
    return np.split((result.probability().values > 0.5).numpy(), len(peaks))


def test_a_faint_lesion_is_drawn_as_large_as_a_clear_one():
    [faint], [clear] = found(0.62), found(1.6)
    assert faint.any() and np.array_equal(faint, clear)


def test_nothing_is_drawn_below_the_usual_threshold():
    assert not found(0.5)[0].any()


@pytest.mark.parametrize(("first", "second", "kept"), [(1, 0.6, True), (2, 0.6, True), (1, 0.5, False)])
def test_a_second_lesion_counts_from_the_usual_threshold_however_clear_the_first_is(first, second, kept):
    assert found(first, second)[1].any() == kept
