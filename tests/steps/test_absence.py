"""A correction that only erases a false positive."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from medcss import Site
from medcss.errors import DataError, LabelMixUpError
from medcss.io.check import check_dataset
from medcss.io.dataset import read_dataset
from medcss.phantom import SHAPE, patient
from medcss.steps.absence import least_change
from medcss.training.merging import drift
from tests.helpers import assert_same_masks, edited, masks_of, nephrectomy, overlap, write_separate

ERASED = {"left_kidney": np.zeros(SHAPE, bool)}


def copy_of(site, folder):
    return Site.open(shutil.copytree(site.store.path, folder / "site"))


def patients_by_file(site):
    report = site.audit()
    assert report.passed
    return {file.path: file.patients for file in report.files if file.path.startswith("steps/2")}


@pytest.fixture(scope="module")
def erased(taught, tmp_path_factory):
    site = copy_of(taught, folder := tmp_path_factory.mktemp("erased"))
    return site, site.add(write_separate(folder / "data", [(nephrectomy(60), ERASED)]), "left_kidney", iterations=4)


@pytest.fixture(scope="module")
def mixed(taught, tmp_path_factory):
    """One patient has a spine drawn and a kidney erased, and another only has the kidney erased."""
    site = copy_of(taught, folder := tmp_path_factory.mktemp("mixed"))
    cases = [(nephrectomy(60), ERASED | {"spine": patient(60)[1]["spine"]}), (nephrectomy(61), ERASED)]
    return site, site.add(write_separate(folder / "data", cases), "left_kidney,spine", iterations=1, trust_labels=True)


def test_the_false_positive_goes_and_the_true_structure_and_all_others_stay(taught, erased):
    before, after = (masks_of(site, nephrectomy(60)) for site in (taught, erased[0]))
    assert after.pop("left_kidney").sum() < 0.25 * before.pop("left_kidney").sum()
    assert_same_masks(before, after)
    assert overlap(masks_of(erased[0])["left_kidney"], patient(0)[1]["left_kidney"]) > 0.9


def test_it_keeps_weights_alone_and_counts_its_patient(medcss, erased, tmp_path):
    site, step = copy_of(erased[0], tmp_path), erased[1]
    assert (step.absent, step.improved, step.patients) == (("left_kidney",), ("left_kidney",), 1)
    assert patients_by_file(site) == {"steps/2-weights.safetensors": 6 + 1}
    assert "(absent)" in medcss("status", site.store.path).out
    assert "only what is absent" in site.export(tmp_path / "site.medcss").withheld[2]


def test_it_is_renamed_and_erased_like_any_correction(taught, erased, tmp_path):
    site = copy_of(erased[0], tmp_path / "a")
    assert site.rename("left_kidney", "Kidney_L").steps[2].absent == ("Kidney_L",)
    assert site.remove(1, cascade=True).steps == (1, 2) and site.audit().passed
    (site := copy_of(erased[0], tmp_path / "b")).remove(2)
    assert site.store.index.steps == taught.store.index.steps and site.audit().passed


def test_beside_a_drawn_structure_it_is_in_no_statistics_and_in_no_bundle(mixed, tmp_path):
    site, step = copy_of(mixed[0], tmp_path), mixed[1]
    assert (step.structures, step.absent, step.patients) == (("spine", "left_kidney"), ("left_kidney",), 2)
    assert patients_by_file(site)["steps/2-statistics.safetensors"] == 1
    (site.store.path / "policy.toml").write_text("min_patients = 2\n")
    assert "only 1 patients" in site.export(tmp_path / "two.medcss").withheld[2]
    (site.store.path / "policy.toml").write_text("min_patients = 1\n")
    site.export(bundle := tmp_path / "one.medcss")
    (receiver := Site.create(tmp_path / "receiver")).import_bundles(bundle)
    received = receiver.status().steps[2]
    assert (received.structures, received.patients) == (("spine",), 1)
    with pytest.raises(DataError, match="'left_kidney' has no labelled voxel"):
        receiver.add(mixed[0].store.path.parent / "data", "left_kidney")


@pytest.mark.parametrize(
    ("removal", "structures", "patients", "statistics"),
    [
        ({"structure": "spine"}, ("left_kidney",), 2, False),
        ({"structure": "left_kidney"}, ("spine",), 1, True),
        ({"step": 1}, ("spine",), 1, True),
    ],
)
def test_either_half_of_such_a_step_can_go(mixed, tmp_path, removal, structures, patients, statistics):
    (site := copy_of(mixed[0], tmp_path)).remove(**removal, cascade=True)
    step = site.status().steps[-1]
    assert (step.structures, step.patients, site.store.steps[-1].has_statistics) == (structures, patients, statistics)
    assert len(patients_by_file(site)) == 1 + statistics
    assert (site.store.steps[-1].record.plan == mixed[0].store.steps[-1].record.plan) == statistics


def test_an_empty_label_teaches_nothing_unless_it_is_meant_and_plausible(site, tmp_path):
    image, masks = patient(60)
    data = write_separate(tmp_path / "data", [(image, ERASED | {"spleen": ERASED["left_kidney"]})])
    with pytest.raises(DataError, match=r"'left_kidney' has no labelled voxel.*name it with --structures"):
        site.add(data)
    with pytest.raises(DataError, match=r"'spleen' has no labelled voxel.*Check its value"):
        site.add(data, "spleen,left_kidney")
    with pytest.raises(LabelMixUpError, match="looks like the true structure"):
        site.add(data, "left_kidney", iterations=1)
    gone = replace(image, array=np.where(masks["left_kidney"], 20, image.array).astype(np.int16)[..., 16:])
    with pytest.raises(DataError, match="no false positive to correct"):
        site.add(
            write_separate(tmp_path / "gone", [(gone, {"left_kidney": ERASED["left_kidney"][..., 16:]})]), "left_kidney"
        )
    assert len(site.status().steps) == 2


@pytest.mark.parametrize(
    ("listed", "erasable", "accepted"), [(2, ["cyst"], True), (1, ["cyst"], False), (2, [], False)]
)
def test_a_datalist_states_absence_by_listing_it_for_every_case(cohorts, tmp_path, listed, erasable, accepted):
    def with_cyst(listing):
        listing["labels"] = {"0": "background", "9": "cyst"}
        for case in listing["training"][:listed]:
            case["annotated"] = ["cyst"]

    dataset = read_dataset(edited(cohorts["test"], tmp_path, with_cyst))
    assert (not check_dataset(dataset, erasable=erasable).problems) == accepted


@pytest.mark.parametrize(("needed", "taken"), [(0.04, 0.04), (0.5, 0.1)])
def test_the_change_is_the_least_that_is_needed_and_never_passes_its_bound(needed, taken):
    old = {"conv.weight": np.ones((1, 2, 1, 1)), "gram.conv": np.array([1.0, 0, 1])}
    merged = old | {"conv.weight": 2 * old["conv.weight"]}
    weights, left = least_change(old, merged, 0.1, lambda weights: 100 * (drift(old, weights) < needed))
    assert drift(old, weights) == pytest.approx(taken, abs=0.005) and left == (needed > 0.1)
