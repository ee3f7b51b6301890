"""How the seconds for the moments are shared among a cohort's scans, and what a thinly sampled scan keeps."""

import math
import time

import numpy as np
import pytest

from medcss.io.volume import Labels, Mask
from medcss.phantom import patient
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.plan import Plan, Preprocessing
from medcss.training.points import sample_points
from medcss.training.thinning import Thinning


def densities(monkeypatch, seconds, scans, rarest):
    """With a clock by which a scan in full takes one second."""
    thinning, given = Thinning(seconds, scans, rarest), []
    monkeypatch.setattr(time, "monotonic", lambda: sum(given))
    for _ in range(scans):
        with thinning.scan() as density:
            given.append(density)
    return given


@pytest.mark.parametrize("seconds", [math.inf, 40])
def test_with_time_to_spare_every_scan_is_sampled_in_full(monkeypatch, seconds):
    assert densities(monkeypatch, seconds, 40, 40) == [1] * 40


def test_scans_share_a_short_time_evenly(monkeypatch):
    assert densities(monkeypatch, 14, 40, 40) == pytest.approx([1, *[1 / 3] * 39])


@pytest.mark.parametrize(("scans", "rarest", "least"), [(40, 40, 0.3), (40, 24, 0.5), (40, 3, 1), (400, 400, 0.1)])
def test_no_structure_is_left_with_too_few_samples(monkeypatch, scans, rarest, least):
    assert min(densities(monkeypatch, -1, scans, rarest)) == least


@pytest.mark.parametrize("density", [0.1, 0.4])
@pytest.mark.parametrize("radius", [4, 9])
def test_a_thinly_sampled_lesion_keeps_all_of_its_slices_and_its_weight(density, radius):
    image, _ = patient(1)
    offsets = np.moveaxis(np.indices(image.shape), 0, -1) - [36, 28, 12]
    lesion = np.linalg.norm(offsets * [1, 1, 2], axis=-1) < radius
    view = Preprocessing(modality="CT", channels=1, hounsfield=(0,), slice_axis=2, slice_mm=6, pixel_mm=2)
    case = PreprocessedCase.of(image, view).with_labels(Labels({"lesion": Mask.of(lesion)}))
    plan, target = Plan(view=view, patch=(8, 8), batch=2, any_orientation=True), case.targets["lesion"]
    inside = np.zeros(case.shape, bool)
    inside[target.box] = target.values > 0.5
    full, thin = (sample_points(case, ["lesion"], plan, share) for share in (1, density))
    assert len(thin) == pytest.approx(density * len(full), abs=3)
    assert set(thin[inside[*thin.T], 0]) == set(inside.nonzero()[0])
