"""Each loss against a slow, obvious version of its equation."""

import itertools
import math

import numpy as np
import pytest
import torch

from medcss.memory.prototype import Prototype
from medcss.methods.batch import Batch
from medcss.methods.losses import EDGE_CONTRAST, NEIGHBOURS, bce, gated_crf, marginal_cross_entropy, soft_dice
from medcss.methods.pmcd import distillation, momentum_update, prototype_contrast
from medcss.methods.softmax import against_rival, new_class_ce, pool_unknown, unbiased_background_ce
from medcss.methods.star import Counts, Replay, correct_counts, mbce, ocfm, sad

B, H, W = 2, 3, 4
PIXELS = list(itertools.product(range(B), range(H), range(W)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def maps(channels):
    return torch.randn(B, channels, H, W, dtype=torch.float64)


def coins(channels):
    return (maps(channels) > 0).double()


def s(z):
    return 1 / (1 + math.exp(-z))


def unit(vector):
    return vector / vector.norm()


def test_bce_weighs_positives_and_skips_the_unknown():
    z, y, known = maps(2), coins(2), coins(2)
    for c, found in enumerate(bce(z, y, known, positive_weight=4)):
        terms = [(z[b, c, i, j], y[b, c, i, j]) for b, i, j in PIXELS if known[b, c, i, j]]
        assert found == pytest.approx(
            -sum(4 * math.log(s(z)) if y else math.log(1 - s(z)) for z, y in terms) / len(PIXELS)
        )


def test_soft_dice_sees_only_what_is_known():
    p, y, known = maps(1).sigmoid(), coins(1), coins(1)
    p_, y_ = p[known > 0], y[known > 0]
    assert soft_dice(p, y, known).item() == pytest.approx(1 - (2 * p_ @ y_ + 1) / (p_.sum() + y_.sum() + 1))


def test_gated_crf():
    p, intensities, unknown = torch.rand(3, B, 2, 8, 9, dtype=torch.float64)
    expected = torch.zeros(2, dtype=torch.float64)
    for b, c, i, j, (down, right) in itertools.product(range(B), range(2), (3, 4), (3, 4, 5), NEIGHBOURS):
        contrast = ((intensities[b, :, i, j] - intensities[b, :, i + down, j + right]) ** 2).mean()
        here, there = p[b, c, i, j], p[b, c, i + down, j + right]
        differ = here * (1 - there) + there * (1 - here)
        expected[c] += unknown[b, c, i, j] * math.exp(-contrast / EDGE_CONTRAST**2 / 2) * differ / len(NEIGHBOURS)
    torch.testing.assert_close(gated_crf(p, intensities, unknown), expected)


def test_mbce():
    image, replayed, z, background, rho = torch.rand(2), torch.randn(7, 2), maps(2), coins(1), 2.5
    shares, expected = torch.rand(7), 0
    for c in range(2):
        l_rep = np.average([-math.log(1 - s(v)) for v in replayed[:, c]], weights=shares)
        l_bg = np.mean([-math.log(1 - s(z[b, c, i, j])) for b, i, j in PIXELS if background[b, 0, i, j]])
        w_rep, w_bg = shares.sum() / len(PIXELS), rho * background.sum() / len(PIXELS)
        expected += (image[c] + w_rep * l_rep + w_bg * l_bg) / (1 + w_rep + w_bg)
    assert mbce(image, replayed, shares, z, background, rho).item() == pytest.approx(expected.item())


def test_mbce_with_nothing_to_replay_or_repeat_is_the_image_loss():
    assert mbce(torch.tensor([0.25, 0.5]), torch.zeros(0, 2), torch.zeros(0), maps(2), 0 * coins(1), 3).item() == 0.75


def test_ocfm():
    f, old, m = maps(5), maps(5), maps(1).sigmoid()
    expected = sum(m[b, 0, i, j] * (f - old)[b, :, i, j].square().sum() for b, i, j in PIXELS) / (5 * m.sum())
    assert ocfm(f, old, m).item() == pytest.approx(expected.item())
    assert ocfm(f, old, 0 * m).item() == 0


def test_sad_with_a_class_that_is_absent():
    f, t, old = maps(5), coins(2), torch.stack([unit(torch.randn(5).double()) for _ in range(3)])
    t[:, 1] = 0
    centre = unit(sum(unit(f[b, :, i, j]) for b, i, j in PIXELS if t[b, 0, i, j]))
    assert sad(f, t, old).item() == pytest.approx((1 / min((centre - o).norm().item() for o in old) + 1) / 2)


def test_count_corrections():
    stored, seen = Counts({"a": 100, "b": 10}, 1000), Counts({"a": 30, "b": 20}, 400)
    assert correct_counts(stored, seen, 5, overlapped=False) == (stored, Counts({"a": 130, "b": 30}, 1400))
    assert correct_counts(stored, seen, 5, overlapped=True) == (
        Counts({"a": 70, "b": 0}, 750),
        Counts(stored.classes, 1150),
    )


def test_replay_follows_the_statistics_even_below_one_sample_an_iteration():
    prototype = Prototype.of(np.random.default_rng(0).uniform(1, 3, (200, 4)))
    rates = {"lesion": 0.25, "seen": 0, "organ": 1.5}
    replay = Replay.of(dict.fromkeys(rates, prototype), rates, torch.device("cpu"))
    assert replay.shares.tolist() == [0.25, 0.75, 0.75]
    drawn = torch.cat([replay.draw() for _ in range(400)]).numpy()
    mean = prototype.direction * prototype.norm_mean
    square = (prototype.direction**2 + prototype.spread**2) * (prototype.norm_mean**2 + prototype.norm_std**2)
    np.testing.assert_allclose(drawn.mean(0), mean, rtol=0.03)
    np.testing.assert_allclose(drawn.var(0), square - mean**2, rtol=0.15)


def test_distillation_is_the_sliced_kl_plus_a_penalty_on_new_classes():
    student, teacher = maps(5), maps(3)
    found = distillation(student, teacher, 2)
    for b, i, j in PIXELS:
        z, q = student[b, :, i, j] / 2, (teacher[b, :, i, j] / 2).softmax(0)
        expected = (q * (q / z[:3].softmax(0)).log()).sum() - math.log(1 - z.softmax(0)[3:].sum())
        assert found[b, 0, i, j].item() == pytest.approx(expected.item())


def test_prototype_contrast():
    anchors, classes, prototypes = torch.randn(6, 4), torch.tensor([0, 1, 2, 0, 1, 1]), torch.randn(3, 4)
    cos = np.array([[unit(a) @ unit(p) for p in prototypes] for a in anchors])
    expected = np.mean(
        [-math.log(math.exp(row[c] / 0.1) / np.exp(row / 0.1).sum()) for row, c in zip(cos, classes, strict=True)]
    )
    features, members = torch.cat([anchors, torch.randn(2, 4)]), torch.cat([torch.eye(3)[classes], torch.zeros(2, 3)])
    assert prototype_contrast(features, members, prototypes, 0.1).item() == pytest.approx(expected, rel=1e-5)
    with_absent = torch.cat([prototypes, torch.zeros(1, 4)])
    assert prototype_contrast(features, members, with_absent, 0.1).item() == pytest.approx(expected, rel=1e-5)
    lone = prototype_contrast(features, members.sum(1, keepdim=True), prototypes[:1], 0.1)
    assert lone.item() == pytest.approx(np.mean(1 - cos[:, 0]))
    assert prototype_contrast(features, 0 * members, prototypes, 0.1).item() == 0


def test_momentum_moves_only_the_classes_that_were_seen():
    moved = momentum_update(torch.ones(2, 1), torch.tensor([[22.0], [0]]), torch.tensor([2.0, 0]), 0.9)
    assert moved.flatten().tolist() == pytest.approx([0.9 + 0.1 * 11, 1])


def test_an_unannotated_class_is_neither_right_nor_wrong():
    z, annotated = maps(3), torch.tensor([1.0, 0]).view(1, 2, 1, 1)
    batch = Batch(maps(1), coins(2) * annotated, annotated, torch.ones(B, 1, H, W))
    log_p, p = pool_unknown(z, annotated).log_softmax(1), z.softmax(1)
    expected = -torch.where(batch.targets[:, 0] > 0, p[:, 1], p[:, 0] + p[:, 2]).log()
    torch.testing.assert_close((new_class_ce(log_p, batch) + unbiased_background_ce(log_p, batch))[:, 0], expected)


def test_against_rival_passes_a_half_just_at_the_argmax():
    z = maps(4)
    assert torch.equal(against_rival(z) > 0.5, z.argmax(1, keepdim=True) == torch.arange(1, 4).view(3, 1, 1))


def test_marginal_cross_entropy_pools_the_unknown_classes_with_the_background():
    random = torch.Generator().manual_seed(0)
    log_p, classes = (
        torch.randn(2, 4, 3, 3, generator=random).log_softmax(1),
        torch.randint(4, (2, 3, 3), generator=random),
    )
    targets = torch.nn.functional.one_hot(classes, 4).movedim(-1, 1)[:, 1:].float()
    known = torch.tensor([[1.0, 1, 1], [1, 0, 0]])[:, :, None, None].expand(2, 3, 3, 3)
    losses = []
    for n, row, column in np.ndindex(2, 3, 3):
        label, pooled = int(classes[n, row, column]), [0, 2, 3] if n else [0]
        losses.append(-log_p[n, pooled if label in pooled else [label], row, column].logsumexp(0))
    torch.testing.assert_close(marginal_cross_entropy(log_p, targets, known), torch.stack(losses).mean())
