"""The search reads little of a scan, and finds what reading all of it would. Here the reader is a threshold."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from medcss.inference.slices import SlicePredictor, SliceSearch
from medcss.io.volume import Volume
from medcss.models.device import Hardware
from medcss.preprocessing.case import CONTEXT, PreprocessedCase
from medcss.preprocessing.plan import STRIDES, Preprocessing

SHAPE = (120, 110, 50)
VIEW = Preprocessing(modality="CT", channels=1, hounsfield=(0,), slice_axis=2, slice_mm=1, pixel_mm=1)
CPU = Hardware(torch.device("cpu"), torch.float32)


def bone(images, stages):
    return (images[:, [CONTEXT.index(0)]] > 2).float()


def search(inside, read=bone, **options):
    """The probabilities on the scan's own axes, and the share of its voxels that went through the encoder."""
    scan, pixels = PreprocessedCase.of(Volume(np.where(inside, 1000, 0)[None], np.eye(4), "CT"), VIEW), []

    def encode(images):
        pixels.append(images[:, 0].numel())
        return []

    (found,) = SliceSearch(scan, VIEW.zoom, encode, CPU).predict([SlicePredictor(["bone"], read, **options)])
    patch, probabilities = scan.grid.inverse(found["bone"].probability()), np.zeros(inside.shape)
    probabilities[patch.box] = patch.values
    return probabilities, sum(pixels) / inside.size


def ellipsoid(centre, radii):
    return (
        sum(((axis - c) / r) ** 2 for axis, c, r in zip(np.indices(SHAPE, sparse=True), centre, radii, strict=True)) < 1
    )


ellipsoids = st.builds(
    ellipsoid,
    st.tuples(*(st.integers(0, n - 1) for n in SHAPE)),
    st.tuples(st.integers(2, 50), st.integers(2, 50), st.integers(9, 20)),
)


@settings(max_examples=20)
@given(st.lists(ellipsoids, min_size=1, max_size=3), st.sampled_from(STRIDES), st.sampled_from([1, 3]))
def test_all_that_is_thicker_than_the_stride_is_found_exactly(shapes, stride, planes):
    inside = np.logical_or.reduce(shapes)
    np.testing.assert_allclose(search(inside, stride=stride, planes=planes)[0], inside, atol=1e-3)


def test_a_structure_that_widens_between_the_searched_slices_is_not_cut_off():
    inside = ellipsoid((20, 20, 24), (4, 4, 20)) | ellipsoid((60, 20, 24), (50, 4, 3))
    np.testing.assert_array_equal(search(inside, stride=16)[0], inside)


def test_a_sliver_at_the_scans_end_is_found():
    inside = ellipsoid((50, 50, 49), (9, 9, 1))
    np.testing.assert_array_equal(search(inside, stride=16)[0], inside)


def test_two_small_structures_far_apart_cost_less_than_one_reading_of_the_scan():
    inside = ellipsoid((10, 10, 20), (4, 4, 10)) | ellipsoid((110, 100, 20), (4, 4, 10))
    assert search(inside, stride=8, planes=3)[1] < 0.6


def test_the_other_planes_outvote_the_first_unless_the_scan_is_a_thin_slab():
    def in_axial_slices_only(images, stages):
        right, front = images[:, -2:].unbind(1)
        return bone(images, stages) * bool(right.std((1, 2)).min() > 0.05 and front.diff(dim=1).abs().median() > 0)

    inside = ellipsoid((60, 55, 25), (8, 8, 8))
    assert search(inside, in_axial_slices_only, stride=4, planes=3)[0][inside] == pytest.approx(1 / 3, abs=1e-3)
    thin = inside[..., 22:28]
    np.testing.assert_array_equal(search(thin, in_axial_slices_only, stride=4, planes=3)[0], thin)


def test_what_an_organ_passes_over_is_counted():
    speck = ellipsoid((100, 90, 32), (2, 2, 1))
    case = PreprocessedCase.of(
        Volume(1000 * (ellipsoid((20, 20, 24), (8, 8, 20)) | speck)[None], np.eye(4), "CT"), VIEW
    )
    (found,) = SliceSearch(case, VIEW.zoom, lambda _: [], CPU).predict([SlicePredictor(["bone"], bone, 16, 3, True)])
    assert found["bone"].passed_over == speck.sum()


def test_specks_cost_an_organ_no_close_looks_and_it_is_found_whole():
    organ = ellipsoid((20, 20, 24), (8, 8, 20))
    specks = np.zeros(SHAPE, bool)
    specks[70::20, 10::30, ::16] = True
    (found, cost), (_, full_cost) = (search(organ | specks, stride=16, planes=3, organs=o) for o in (True, False))
    assert (found[organ] > 0.999).all() and cost < 0.5 * full_cost
