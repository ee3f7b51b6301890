"""Plans, grids, splits and batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from medcss.config import PlanChoices
from medcss.evaluation.split import hold_out
from medcss.io.boxes import bounding_box, whole
from medcss.io.volume import Labels, Mask, Volume
from medcss.phantom import patient
from medcss.preprocessing.case import CONTEXT, PreprocessedCase
from medcss.preprocessing.fingerprint import Fingerprint, is_single
from medcss.preprocessing.grid import Axes, CroppedArray, Grid, resample
from medcss.preprocessing.plan import Preprocessing
from medcss.preprocessing.planner import make_plan
from medcss.training.loader import BatchLoader
from tests.helpers import mixture_of
from tests.io.phantom import AXIS_ORDERS, phantom, reorder


def labelled(masks):
    return Labels({name: Mask.of(mask) for name, mask in masks.items()})


def plan_of(image, masks):
    return make_plan([Fingerprint.of(image, labelled(masks))], PlanChoices(), "cpu")


def ball(spacing, radius_mm, modality="CT"):
    shape = np.round(100 / np.array(spacing)).astype(int)
    inside = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) * spacing - 50, axis=-1) < radius_mm
    array = np.where(inside, 60, -1000) if modality == "CT" else np.where(inside, 700, 3)
    return Volume(array[None], np.diag([*spacing, 1]), modality), {"ball": inside}


@pytest.mark.parametrize(("order", "signs"), AXIS_ORDERS)
def test_a_mask_comes_back_exactly_in_every_axis_order(order, signs):
    image, masks = phantom()
    array, affine = reorder(masks["organ"], image.affine, order, signs)
    turned, mask = Volume(array[None], affine), Mask.of(array)
    axes = Axes.of(turned, 2)
    view = Preprocessing(modality="CT", channels=1, slice_axis=2, slice_mm=2.5, pixel_mm=0.95)
    grid = Grid.of(turned, axes, whole(axes.apply(array).shape), view)
    back = grid.inverse(grid.forward(mask.box, mask.inside))
    assert back.box == mask.box
    np.testing.assert_array_equal(back.values, mask.inside)


@given(st.tuples(*[st.integers(2, 30)] * 3))
def test_resampling_a_box_equals_resampling_the_whole(new):
    dense, box = torch.zeros(9, 12, 7), (slice(2, 6), slice(0, 5), slice(4, 7))
    dense[box] = torch.rand(4, 5, 3, generator=torch.Generator().manual_seed(0))
    part, found = resample(CroppedArray(box, dense[box]), dense.shape, new), torch.zeros(new)
    found[part.box] = part.values
    expected = torch.nn.functional.interpolate(dense[None], new[1:], mode="bilinear", antialias=True)[0]
    expected = torch.nn.functional.interpolate(expected.movedim(1, 0)[None], new[::2], mode="bilinear", antialias=True)[
        0
    ]
    torch.testing.assert_close(found, expected.movedim(0, 1), atol=1e-5, rtol=0)


def test_cohorts_of_one_kind_arrive_at_one_view():
    assert plan_of(*ball((0.9, 0.9, 2.0), 12)).view == plan_of(*ball((1.2, 1.2, 3.0), 13)).view


def test_a_small_structure_gets_finer_pixels_than_a_large_one():
    small, large = (plan_of(*ball((1, 1, 1), radius)) for radius in (3, 40))
    assert (small.view.pixel_mm, small.view.zoom, small.sparse_search) == (1, 2, False)
    assert (large.view.pixel_mm, large.view.zoom, large.sparse_search) == (2, 1, True)


@pytest.mark.parametrize(("spacing", "axis"), [((5, 1, 1), 0), ((1, 4, 1), 1), ((1, 1, 5), 2), ((4, 4, 2), 2)])
def test_slices_lie_in_the_plane_of_acquisition(spacing, axis):
    assert plan_of(*ball(spacing, 20)).view.slice_axis == axis


def test_ct_is_known_by_its_air():
    image, masks = ball((2, 2, 2), 20)
    assert plan_of(replace(image, modality=None), masks).view.modality == "CT"
    assert plan_of(*ball((2, 2, 2), 20, "MR")).view.hounsfield == ()


def test_mr_looks_the_same_at_any_scale():
    image, masks = ball((2, 2, 2), 20, "MR")
    array = image.array * np.random.default_rng(0).uniform(0.5, 1, image.shape)
    dim, bright = (
        PreprocessedCase.of(replace(image, array=array * k), plan_of(image, masks).view).image for k in (0.01, 1e4)
    )
    torch.testing.assert_close(dim, bright, atol=0.01, rtol=0)


def test_paired_organs_under_one_name_are_not_single():
    image, masks = patient(0)
    survey = Fingerprint.of(image, labelled(masks | {"kidneys": masks["left_kidney"] | masks["right_kidney"]}))
    assert is_single([survey], "liver") and not is_single([survey], "kidneys")


@given(st.lists(st.sets(st.sampled_from("abc")), min_size=1, max_size=40), st.integers(0, 99))
def test_holding_out_leaves_every_structure_most_of_its_patients(structures, seed):
    patients = {str(n): names for n, names in enumerate(structures)}
    held = hold_out(patients, 0.1, seed)
    assert len(held) <= (len(patients) >= 5) * np.ceil(0.1 * len(patients))
    for name in "abc":
        assert 3 * sum(name in patients[p] for p in held) <= sum(name in names for names in structures)


def test_batches_favour_the_structure_keep_its_side_and_mark_the_unknown():
    image, masks = patient(0)
    plan = plan_of(image, {"spine": masks["spine"]})
    marked = replace(image, array=np.where(masks["left_kidney"], 3000, ndimage.gaussian_filter(image.array, 3))[:1])
    cohort = mixture_of(
        PreprocessedCase.of(marked, plan.view).with_labels(labelled({"left_kidney": masks["left_kidney"]}))
    )
    sampler = BatchLoader(
        cohort, ["left_kidney", "liver"], plan.model_copy(update={"batch": 64}), seed=[0], device=torch.device("cpu")
    )
    batch = next(sampler.batches())
    inside = batch.targets[:, 0] > 0.99
    assert inside.any((1, 2)).float().mean() > 0.5
    assert batch.images[:, CONTEXT.index(0)][inside].min() > 2.5
    assert batch.images[:, -2][inside].max() < 0
    assert batch.annotated[:, 0].all() and not batch.known[:, 1].any()


@pytest.mark.parametrize(("spacing", "planes"), [((1, 1, 1), 3), ((4, 4, 2.5), 3), ((1, 1, 6), 1)])
def test_three_planes_are_learned_only_from_nearly_cubic_voxels(spacing, planes):
    image, masks = ball(spacing, 8)
    assert plan_of(replace(image, array=np.maximum(image.array, -90)), masks).planes == planes


@pytest.mark.parametrize("plane", range(3))
def test_a_turned_scan_keeps_its_labels_and_outline_on_its_voxels(plane):
    image, masks = patient(0)
    only = replace(image, array=np.where(masks["liver"], 100, -1000)[None])
    view = Preprocessing(modality="CT", channels=1, hounsfield=(0,), slice_axis=2, slice_mm=6, pixel_mm=4)
    scan = PreprocessedCase.of(only, view).with_labels(labelled(masks)).turned(plane)
    for index in range(scan.shape[0]):
        bright = scan.inputs([index], whole(scan.shape[1:]))[0, CONTEXT.index(0)] > 0
        assert bright.equal(scan.labels(["liver"], index, whole(scan.shape[1:]))[0] > 0.5)
        assert scan.outline.within([index]) == bounding_box(bright.numpy())


def test_across_the_slices_the_scans_end_does_not_look_like_skin():
    image, masks = patient(0)
    view = Preprocessing(modality="CT", channels=1, hounsfield=(0,), slice_axis=2, slice_mm=6, pixel_mm=4)
    scan = PreprocessedCase.of(image, view).with_labels(labelled(masks)).turned(1)
    window = (slice(-3, scan.shape[1] + 3), slice(0, scan.shape[2]))
    inputs, ignored = scan.inputs([20], window)[0], scan.labels(["spine"], 20, window)[-1]
    assert inputs[:, 0].equal(inputs[:, 3]) and inputs[:, -1].equal(inputs[:, -4])
    assert ignored.mean(1).tolist() == [1] * 3 + [0] * scan.shape[1] + [1] * 3
