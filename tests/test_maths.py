"""Prototypes, the closed form, metrics and membership tests, against slow references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from medcss.engine.metrics import Score, score
from medcss.io.volume import Mask
from medcss.memory.moments import RIDGE, Moments
from medcss.memory.prototype import NORM_CLIP, Prototype
from medcss.models.random_features import gram
from medcss.privacy.leakage import leakage, prototype_leakage

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.integers(1, 29))
def test_prototypes_merge_into_the_statistics_of_all_features(seed, cut):
    features = np.random.default_rng(seed).uniform(0, 5, (30, 6))
    merged = Prototype.of(features[:cut]) + Prototype.of(features[cut:])
    norms = np.linalg.norm(features, axis=1)
    units = features / norms[:, None]
    direction = units.sum(0) / np.linalg.norm(units.sum(0))
    np.testing.assert_allclose(merged.direction, direction)
    np.testing.assert_allclose(merged.spread, np.sqrt(((units - direction) ** 2).mean(0)))
    assert (merged.count, merged.norm_mean, merged.norm_std) == pytest.approx((30, norms.mean(), norms.std(ddof=1)))


@given(seeds, st.floats(1e-3, 1e6))
def test_one_patient_adds_a_bounded_vector(seed, scale):
    sums = Prototype.of(np.random.default_rng(seed).normal(1, 1, (9, 6)) * scale).as_one_patient().sums
    sizes = [*sums[:4], np.linalg.norm(sums[4:10]), np.linalg.norm(sums[10:])]
    assert np.all(np.array(sizes) <= np.array([1, NORM_CLIP, NORM_CLIP**2, 1, 1, 1]) + 1e-9)


def test_the_closed_form_is_calibrated_ridge_regression():
    random = np.random.default_rng(0)
    phi = np.column_stack([np.ones(200), random.normal(size=(200, 7))])
    y = (phi[:, 1:5] > 0.3).astype(float)
    moments = Moments.of(["a", "b"], phi.T @ phi, phi.T @ y)
    ridge = RIDGE * 200 * phi.var(0).mean() + 1e-5 * (phi**2).sum(0).mean()
    padded = np.vstack([phi, np.sqrt(ridge) * np.eye(8)])
    weights = np.linalg.lstsq(padded, np.vstack([y, np.zeros((8, 4))]))[0]
    weights /= [(phi @ weights)[y[:, n] > 0, n].mean() for n in range(4)]
    np.testing.assert_allclose(moments.solve(), weights)
    np.testing.assert_allclose(moments.only(["b"]).solve(), weights[:, 2:])
    some = Moments.of(["a"], phi[:9].T @ phi[:9], phi[:9].T @ y[:9, :2])
    expected = np.mean([row @ np.linalg.inv(padded.T @ padded) @ row for row in phi[:9]])
    assert moments.leverage([some]) == pytest.approx([expected])


def test_the_product_of_bytes_is_exact():
    levels = torch.randint(0, 128, (1001, 70), generator=torch.Generator().manual_seed(0))
    assert torch.equal(gram(levels.bfloat16()).long(), levels.T @ levels)


@given(seeds)
def test_metrics(seed):
    random, spacing = np.random.default_rng(seed), np.array([0.7, 1.3, 2.5])
    noise = ndimage.gaussian_filter(random.normal(size=(2, 14, 11, 8)), (0, 1.5, 1.5, 1.5))
    a, b = (field > np.quantile(field, 0.8) for field in noise)
    surfaces = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (a, b)]
    there, back = cdist(*surfaces).min(1), cdist(*surfaces).min(0)
    found = score(Mask.of(a), Mask.of(b), None, spacing.tolist(), 2)
    assert found.dice == pytest.approx(2 * (a & b).sum() / (a.sum() + b.sum()))
    assert found.hd95_mm == pytest.approx(max(np.percentile(there, 95), np.percentile(back, 95)), rel=1e-5)
    assert found.surface_dice == pytest.approx(((there <= 2).sum() + (back <= 2).sum()) / (len(there) + len(back)))


def test_empty_and_ignored_masks():
    empty, dot, bar = np.zeros((3, 5, 5, 5), bool)
    dot[2, 2, 2] = bar[2, 2, 2:] = True

    def scored(*arrays):
        return score(*(None if array is None else Mask.of(array) for array in arrays), [1, 1, 1], 1)

    assert scored(empty, empty, None) == Score(None, None, None)
    assert scored(empty, dot, None) == scored(dot, empty, None) == Score(0, None, 0)
    assert scored(dot, bar, bar & ~dot) == Score(1, 0, 1)


def test_auc_counts_pairs_and_its_interval_narrows():
    few = leakage("weights", np.array([3.0, 2, 1, 0]), [1, -1])
    many = leakage("weights", np.array([3.0, 2, 1, 0] * 50), [1, -1] * 50)
    assert few.auc == many.auc == round(6.5 / 8, 2)
    assert few.low < many.low < many.auc < many.high < few.high


def test_the_attack_on_prototypes_finds_members_and_only_members():
    random = np.random.default_rng(0)
    members, others, strangers = random.normal(5, 1, (3, 20, 256))
    assert prototype_leakage(members.mean(0), members, others).auc > 0.85
    assert 0.3 < prototype_leakage(strangers.mean(0), members, others).auc < 0.7
