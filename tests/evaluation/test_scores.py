import numpy as np
import pytest
from scipy import ndimage

from medcss.evaluation.bootstrap import interval
from medcss.evaluation.metrics import score
from medcss.io.volume import Labels, Mask


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("shape", [(24, 20, 16), (40, 30)])
def test_scores_are_monais(shape):
    import torch
    from monai import metrics

    noise = (ndimage.gaussian_filter(field, 2) for field in np.random.default_rng(0).normal(size=(2, *shape)))
    a, b = (field > np.quantile(field, 0.8) for field in noise)
    spacing = [0.7, 1.1, 2.5]
    ours = score(Mask.of(np.atleast_3d(a)), Labels({"": Mask.of(np.atleast_3d(b))}), "", spacing, 2)
    pair, options = (torch.tensor(a[None, None]), torch.tensor(b[None, None])), {"spacing": spacing[: len(shape)]}
    theirs = (
        metrics.compute_dice(*pair),
        metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        metrics.compute_surface_dice(*pair, class_thresholds=[2], **options),
    )
    assert [ours.dice, ours.hd95, ours.surface_dice] == pytest.approx(list(map(float, theirs)), rel=1e-5)


def test_intervals_cover_the_true_mean_although_a_patients_scans_are_alike():
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(300):
        patients = random.normal(0.8, 0.05, 10)
        low, high = interval((str(n), "liver", dice) for n, dice in enumerate(patients) for _ in range(5))
        covered.append(low < 0.8 < high)
        widths.append(high - low)
    assert 0.92 <= np.mean(covered) <= 0.98
    assert np.mean(widths) == pytest.approx(2 * 2.262 * 0.05 / np.sqrt(10), rel=0.1)  # Student's


def test_structures_count_equally_and_two_patients_give_no_interval():
    common = [(str(n), "liver", 0.9) for n in range(60)]
    assert interval([*common, *((str(n), "tumour", 0.1) for n in range(20))]) == pytest.approx((0.5, 0.5))
    assert interval([*common[:2], *common[:2], ("c", "liver", None)]) is None
