"""Mirroring keeps sides and places true, and the config can name MONAI's transforms."""

import numpy as np
import pytest
import torch

from medcss.config import NamedTransform, PlanChoices
from medcss.errors import ConfigError
from medcss.io.volume import Labels, Mask
from medcss.methods.batch import Batch
from medcss.phantom import patient
from medcss.preprocessing.case import CONTEXT, PreprocessedCase, input_channels
from medcss.preprocessing.fingerprint import Fingerprint
from medcss.preprocessing.planner import decoder_plan
from medcss.training.cutmix import cutmix
from medcss.training.loader import BatchLoader
from medcss.training.patches import PatchSampler
from tests.helpers import mixture_of

KIDNEYS = ["right_kidney", "left_kidney"]


def labelled(seed, names):
    image, masks = patient(seed)
    masks |= {"bone": image.array[0] > 400, "1002": masks["left_kidney"], "2002": masks["right_kidney"]}
    return image, Labels({name: Mask.of(masks[name]) for name in names})


def plan_for(names, **choices):
    return decoder_plan(
        [Fingerprint.of(*labelled(seed, names)) for seed in range(3)], names, PlanChoices(**choices), "cpu"
    )


@pytest.mark.parametrize(
    ("names", "mirror"),
    [
        (KIDNEYS, (1, 0)),
        (["1002", "bone", "2002"], (2, 1, 0)),
        (["liver"], ()),
        (["bone"], ()),
        (["1002"], ()),
        ([*KIDNEYS, "liver"], ()),
    ],
)
def test_organs_are_mirrored_only_with_their_twins(names, mirror):
    assert plan_for(names).mirror == mirror and not plan_for(names, mirror=False).mirror


def case_of(plan, names):
    image, labels = labelled(0, names)
    return PreprocessedCase.of(image, plan.view).with_labels(labels)


def test_a_mirrored_twin_lies_on_its_own_side_in_every_plane():
    plan = plan_for(KIDNEYS, planes=3, batch=96)
    case = case_of(plan, KIDNEYS).only(["left_kidney"])
    windows, annotated = PatchSampler([case], KIDNEYS, plan, np.random.default_rng(0), False).cut(pinned=False)
    right, inputs = windows[:, len(CONTEXT)], input_channels(plan.view)
    assert (right[windows[:, inputs] > 0.5] > 0).all() and (right[windows[:, inputs + 1] > 0.5] < 0).all()
    assert (annotated.sum(1) == 1).all() and 30 < annotated[:, 0].sum() < 66
    assert not windows[:, inputs : inputs + 2][~torch.from_numpy(annotated)].any()


def first_batch(*transforms):
    plan = plan_for(["liver"], batch=2)
    mixture = mixture_of(case_of(plan, ["liver"]))
    loader = BatchLoader(mixture, ["liver"], plan, seed=[0], device=torch.device("cpu"), transforms=transforms)
    return next(loader.batches())


def test_a_named_transform_changes_the_intensities_alone_and_repeats():
    noise = NamedTransform(name="RandGaussianNoise", arguments={"prob": 1.0, "std": 1.0})
    plain, noisy = first_batch(), first_batch(noise)
    assert torch.equal(noisy.images, first_batch(noise).images)
    assert (plain.images != noisy.images).any(0).flatten(1).any(1).tolist() == [True] * len(CONTEXT) + [False] * 2
    assert torch.equal(plain.targets, noisy.targets)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("RandFlip", {}, "none of MONAI"),
        ("SaveImage", {}, "none of MONAI"),
        ("RandBiasField", {"size": 1}, "cannot run"),
    ],
)
def test_other_transforms_are_refused(name, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        first_batch(NamedTransform(name=name, arguments=arguments))


def test_autocast_does_not_blur_the_warp():
    with torch.autocast("cpu", torch.bfloat16):
        inside = first_batch().images
    assert torch.equal(inside, first_batch().images)


def test_cutmix_moves_pixels_with_their_labels_and_with_what_is_known_of_them():
    numbers = torch.arange(16.0)[:, None, None, None]
    batch = Batch(numbers.expand(16, 3, 8, 8), numbers.expand(16, 2, 8, 8), numbers, numbers.expand(16, 1, 8, 8))
    images, *labels = cutmix(batch, np.random.default_rng(0))
    assert all(torch.equal(part[:, 0], images[:, 0]) for part in labels)
    taken = (images != numbers).float().mean((1, 2, 3))
    assert 3 < taken.count_nonzero() < 13 and taken.max() < 0.5
