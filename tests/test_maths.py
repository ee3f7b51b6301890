"""Prototypes, the closed form, metrics and membership tests, against slow references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch.nn import functional

from medcss.evaluation.metrics import Score, score
from medcss.io.volume import Labels, Mask, SkippedSlices
from medcss.memory.moments import RIDGE, Moments
from medcss.memory.prototype import NORM_CLIP, Prototype
from medcss.models.device import Hardware
from medcss.models.random_features import GRAM_ROWS, SCALES, RandomFeatures, gram
from medcss.models.resizing import Bilinear
from medcss.privacy.leakage import auc, leakage, prototype_auc
from medcss.training.optimisers import KERNEL_RATE, Muon, orthogonalise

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
    expected = [row @ np.linalg.inv(padded.T @ padded) @ row for row in phi[:9]]
    assert moments.leverage(phi[:9]) == pytest.approx(expected)


@pytest.mark.parametrize("vnni", sorted({False, torch.cpu._is_vnni_supported()}))
def test_the_product_of_bytes_is_exact(monkeypatch, vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    levels = torch.randint(0, 128, (1001, GRAM_ROWS + 70), generator=torch.Generator().manual_seed(0))
    products = (levels.T.double() @ levels.double()).numpy()
    np.testing.assert_array_equal(gram(levels.bfloat16()), products[np.triu_indices_from(products)])


@given(seeds)
def test_metrics(seed):
    random, spacing = np.random.default_rng(seed), np.array([0.7, 1.3, 2.5])
    noise = ndimage.gaussian_filter(random.normal(size=(2, 14, 11, 8)), (0, 1.5, 1.5, 1.5))
    a, b = (field > np.quantile(field, 0.8) for field in noise)
    surfaces = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (a, b)]
    there, back = cdist(*surfaces).min(1), cdist(*surfaces).min(0)
    found = score(Mask.of(a), Labels({"": Mask.of(b)}), "", spacing.tolist(), 2)
    assert found.dice == pytest.approx(2 * (a & b).sum() / (a.sum() + b.sum()))
    assert found.hd95 == pytest.approx(max(np.percentile(there, 95), np.percentile(back, 95)), rel=1e-5)
    assert found.surface_dice == pytest.approx(((there <= 2).sum() + (back <= 2).sum()) / (len(there) + len(back)))


def test_empty_and_ignored_masks():
    empty, dot, bar = np.zeros((3, 5, 5, 5), bool)
    dot[2, 2, 2] = bar[2, 2, 2:] = True

    def scored(found, truth, ignored):
        labels = Labels({"": Mask.of(truth)}, None if ignored is None else Mask.of(ignored))
        return score(Mask.of(found), labels, "", [1, 1, 1], 1)

    assert scored(empty, empty, None) == Score(None, None, None)
    assert scored(empty, dot, None) == scored(dot, empty, None) == Score(0, None, 0)
    assert scored(dot, bar, bar & ~dot) == Score(1, 0, 1)


def test_skipped_slices_count_in_no_score():
    found, truth = np.zeros((2, 20, 20, 11), bool)
    found[2:14, 2:18], truth[2:18, 2:18, ::5] = True, True
    labels = Labels({"": Mask.of(truth)}, skipped={"": SkippedSlices(2, np.arange(11) % 5 > 0)})
    assert score(Mask.of(truth.any(2, keepdims=True).repeat(11, 2)), labels, "", [1, 1, 1], 1) == Score(1, 0, 1)
    short = score(Mask.of(found), labels, "", [1, 1, 1], 1)
    assert (short.dice, short.hd95) == (pytest.approx(6 / 7), 4) and short.surface_dice < 0.8


def test_auc_counts_pairs_and_its_interval_narrows():
    few = leakage("weights", auc(np.array([3.0, 2, 1, 0]), [1, -1]), 4, 2)
    many = leakage("weights", auc(np.array([3.0, 2, 1, 0] * 50), [1, -1] * 50), 200, 100)
    assert few.auc == many.auc == round(6.5 / 8, 2)
    assert few.low < many.low < many.auc < many.high < few.high


def test_the_attack_on_prototypes_finds_members_and_only_members():
    random = np.random.default_rng(0)
    members, others, strangers = random.normal(5, 1, (3, 20, 256))
    assert prototype_auc(members.mean(0), members, others) > 0.85
    assert 0.3 < prototype_auc(strangers.mean(0), members, others) < 0.7


@pytest.mark.parametrize("shape", [(32, 99), (64, 576), (48, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    rotated = left.T @ orthogonalise(left * torch.logspace(0, -1.5, min(shape)) @ right) @ right.T
    torch.testing.assert_close(rotated, rotated.diag().diag(), atol=1e-4, rtol=0)
    assert rotated.diag().min() > 0.65 and rotated.diag().max() < 1.25


def test_muon_moves_kernels_by_their_orthogonalised_momentum_and_the_rest_as_adamw():
    torch.manual_seed(0)
    ours = torch.nn.Conv2d(5, 16, 3).to(memory_format=torch.channels_last)
    kernel, bias, momentum = ours.weight.detach().clone(), ours.bias.detach().clone(), 0
    muon = Muon(
        [{"params": list(ours.parameters()), "lr": torch.tensor(0.01)}],
        torch.float32,
        betas=(0.9, 0.99),
        weight_decay=0.1,
    )
    adamw = torch.optim.AdamW([bias], 0.01, (0.9, 0.99), weight_decay=0.1)
    for _ in range(3):
        gradient, bias.grad = torch.randn_like(kernel), torch.randn_like(bias)
        ours.weight.grad, ours.bias.grad = gradient.clone(), bias.grad.clone()
        muon.step()
        adamw.step()
        momentum = 0.9 * momentum + gradient
        kernel -= (
            0.01 * KERNEL_RATE * (0.1 * kernel + orthogonalise((gradient + 0.9 * momentum).flatten(1)).view_as(kernel))
        )
    torch.testing.assert_close([ours.weight, ours.bias], [kernel, bias])


def test_features_at_points_equal_those_of_whole_enlarged_maps():
    torch.manual_seed(0)
    images, stages = torch.randn(2, 4, 16, 24), [torch.randn(2, 3, 16 // n, 24 // n) for n in (1, 2, 8)]
    features = RandomFeatures([3] * 3, 2, 2, Hardware(torch.device("cpu"), torch.float32))
    parts = [functional.interpolate(functional.normalize(stage), (16, 24), mode="bilinear") for stage in stages]
    for n in SCALES:
        means = functional.pad(functional.avg_pool2d(images[:, :2], n, 1, n // 2, False, False), [n] * 4, "replicate")
        parts += [means[..., y : y + 16, x : x + 24] for y in (0, n, 2 * n) for x in (0, n, 2 * n)]
    inputs = torch.cat([*parts, images[:, 2:]], dim=1).movedim(1, -1).flatten(0, 2)
    found = features.at(features.maps(images, stages), torch.ones(2, 16, 24).nonzero())
    torch.testing.assert_close(found, (inputs @ features.projection + features.bias).clamp(0, 127), atol=0.501, rtol=0)


@pytest.mark.parametrize("size", [(10, 14), (33, 7), (2, 3)])
def test_the_gradient_of_resizing_by_products_is_torchs_own(size):
    maps, upstream = torch.randn(2, 3, 5, 7, requires_grad=True), torch.randn(2, 3, *size)
    results = Bilinear.apply(maps, size), functional.interpolate(maps, size, mode="bilinear")
    torch.testing.assert_close(*[(result, *torch.autograd.grad(result, maps, upstream)) for result in results])
