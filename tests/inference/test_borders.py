"""The closed form draws a border at a share of what the structure scores in the scan."""

import numpy as np
import pytest
import torch

from medcss.inference.borders import provisional, with_border
from medcss.io.boxes import whole
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.plan import Preprocessing

VIEW = Preprocessing(modality="MR", channels=1, slice_axis=2, slice_mm=1, pixel_mm=1)
RADIUS = torch.stack(torch.meshgrid(*[torch.arange(-16.0, 17)] * 3, indexing="ij")).norm(dim=0)

either_kind = pytest.mark.parametrize("lesion", [False, True])


def found(*peaks, lesion):
    """The masks of balls with soft edges and these scores, which lie side by side."""
    scores = torch.cat([peak * (10 - RADIUS).sigmoid() for peak in peaks])
    result = with_border(CroppedArray(whole(scores.shape), provisional(scores).half()), VIEW, lesion=lesion)
    return np.split((result.values > 0.5).numpy(), len(peaks))


@either_kind
def test_a_faint_structure_is_drawn_about_as_large_as_a_clear_one(lesion):
    [faint], [clear] = found(0.65, lesion=lesion), found(1.3, lesion=lesion)
    assert faint.sum() == pytest.approx(clear.sum(), rel=0.15) and clear.sum() > 0.8 * (RADIUS < 10).sum()


@either_kind
def test_nothing_is_drawn_below_the_threshold(lesion):
    assert not found(0.55, lesion=lesion)[0].any()


@pytest.mark.parametrize(("first", "second", "kept"), [(1, 0.6, True), (2, 0.6, True), (1, 0.55, False)])
def test_a_second_lesion_counts_from_the_threshold_however_clear_the_first_is(first, second, kept):
    assert found(first, second, lesion=True)[1].any() == kept
