"""Bundles that segment without weights, moments that merge, and steps that keep silent."""

import operator
from functools import reduce

import numpy as np
import pytest
from scipy import ndimage

from medcss import Site
from medcss.config import load_config
from medcss.inference import ensemble
from medcss.io.volume import Labels, Mask, Volume
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.phantom import patient
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.plan import Plan, Preprocessing
from medcss.steps import moments
from medcss.steps.models import ModelCache
from medcss.steps.step import FittedStep
from medcss.training import points
from medcss.training.moments import case_moments
from tests.helpers import assert_same_masks, edited, masks_of, new_site, overlap
from tests.io.phantom import save
from tests.privacy.synthetic import step as synthetic_step


def test_a_bundle_is_a_segmenter_without_weights(medcss, site, cohorts, tmp_path):
    assert "step 1" in medcss("export", site.store.path, "-o", tmp_path / "liver.medcss").err.lower()
    receiver = Site.create(tmp_path / "receiver")
    for _ in range(2):
        receiver.import_bundles([tmp_path / "liver.medcss"])
    (step,) = receiver.store.steps
    assert not step.weights()
    assert step.read("statistics") == site.store.steps[0].read("statistics")
    assert len(step.read("statistics")) < 10e6
    assert receiver.evaluate(cohorts["test"]).structures["liver"].dice > 0.85


def test_merged_moments_equal_pooled_moments(cohorts, tmp_path):
    def part(name, cases):
        return edited(
            cohorts["b"], tmp_path / name, lambda listing: listing.update(training=listing["training"][cases])
        )

    merged, pooled = (Site.create(tmp_path / name, method="moments") for name in ("merged", "pooled"))
    merged.add(part("first", slice(2)), "left_kidney")
    merged.add(part("rest", slice(2, None)), "left_kidney")
    pooled.add(cohorts["b"], "left_kidney")
    parts, whole = [step.statistics() for step in merged.store.steps], pooled.store.steps[0].statistics()
    summed = reduce(operator.add, (statistics.moments[0] for statistics in parts))
    np.testing.assert_allclose(summed.gram, whole.moments[0].gram, rtol=1e-6)
    np.testing.assert_allclose(summed.targets, whole.moments[0].targets, rtol=1e-6)
    prototype = reduce(operator.add, (statistics.prototypes["left_kidney"] for statistics in parts))
    np.testing.assert_allclose(prototype.sums, whole.prototypes["left_kidney"].sums, rtol=1e-6)
    assert_same_masks(masks_of(merged), masks_of(pooled))
    assert merged.status().structures == {"left_kidney": 1}


@pytest.mark.parametrize(
    ("orders", "pools"),
    [
        ([(), ("T1", "T2")], [[0, 1]]),
        ([("T2", "T1"), ("T1", "T2")], [[0], [1]]),
        ([(), ("T2", "T1"), ("T1", "T2")], [[0], [1], [2]]),
    ],
)
def test_unnamed_channels_merge_with_named_ones_if_there_is_one_order(monkeypatch, orders, pools):
    def with_names(number, names):
        record, statistics, _ = synthetic_step("liver", method="moments", seed=number)
        view = record.plan.view.model_copy(update={"channels": 2, "channel_names": names})
        changes = {"plan": record.plan.model_copy(update={"view": view}), "id": f"{number:032}"}
        return FittedStep(record.model_copy(update=changes), statistics, {})

    monkeypatch.setattr(moments, "_solve", lambda models, steps, weights: [[step.record.seed for step in steps]])
    assert moments.load(ModelCache(load_config()), [with_names(*given) for given in enumerate(orders)]) == pools


def test_new_patients_improve_a_known_structure(cohorts, tmp_path):
    site = Site.create(tmp_path / "site", method="moments")
    site.add(
        edited(cohorts["c"], tmp_path, lambda listing: listing.update(training=listing["training"][:1])), "stomach"
    )
    site.add(cohorts["b"], "stomach")
    before, after = site.evaluate(cohorts["test"]).dice_after_step.values()
    assert after["stomach"] > before["stomach"] + 0.01


def test_steps_whose_plans_differ_both_have_a_say(site, cohorts, tmp_path):
    other = new_site(tmp_path / "other", "moments", "[plan]\npixel_mm = 8")
    (other.store.path / "policy.toml").write_text("min_patients = 3")
    other.add(cohorts["c"], "liver")
    other.export(tmp_path / "coarse.medcss")
    alone = masks_of(site)["liver"]
    site.import_bundles([tmp_path / "coarse.medcss"])
    together = masks_of(site)["liver"]
    assert (together != alone).any() and overlap(together, patient(0)[1]["liver"]) > 0.85
    site.remove(2)
    assert (masks_of(site)["liver"] == alone).all()


def foreign():
    """A CT of no anatomy that the site knows: blobs at the organs' intensities."""
    image, _ = patient(0)
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(160, 160, 24)), (1.2, 1.2, 3))
    return Volume(np.where(blobs > -0.1, 130 + 900 * blobs, -1000).astype(np.int16)[None], image.affine, "CT")


def test_prototypes_keep_a_step_silent_on_other_anatomy(medcss, taught, tmp_path, monkeypatch):
    scan = save(tmp_path / "foreign.nii.gz", foreign().array[0], foreign().affine)
    result = medcss("predict", taught.store.path, scan, "-o", tmp_path / "masks", "--json")
    (case,) = result.json["cases"]
    assert case["unlike"] and case["silenced"] and not any(case["volumes_ml"].values())
    assert "unlike" in result.err
    monkeypatch.setattr(ensemble, "is_alike", lambda *_: True)
    assert any(mask.any() for mask in masks_of(taught, foreign()).values())


def test_a_step_for_another_modality_is_skipped_with_a_notice(medcss, site, cohorts, tmp_path):
    def as_mr(listing):
        listing["modality"] = {"0": "MR"}
        for number, case in enumerate(listing["training"]):
            image, _ = patient(40 + number)
            case["image"] = str(save(tmp_path / f"mr{number}.nii.gz", image.array[0] + 1200, image.affine))

    site.add(edited(cohorts["c"], tmp_path, as_mr), "spine", iterations=2)
    result = medcss("predict", site.store.path, cohorts["test"], "-o", tmp_path / "masks", "--json")
    assert "spine was skipped" in result.err
    assert all(list(case["skipped"]) == ["spine"] and case["volumes_ml"]["liver"] for case in result.json["cases"])


def test_leakage_is_measured_at_add_and_only_its_summary_is_stored(taught):
    leakage = {found.target: found for found in taught.store.steps[0].record.leakage}
    tested = {target: (found.members, found.others) for target, found in leakage.items()}
    assert tested == {"prototypes": (11, 11), "moments": (11, 11), "weights": (9, 2)}
    assert all(found.low <= found.auc <= found.high for found in leakage.values())
    assert leakage["moments"].auc > 0.7


def test_a_public_bundle_is_stored_but_does_not_segment(medcss, site, cohorts, tmp_path):
    site.export(tmp_path / "public.medcss", public=True)
    receiver = Site.create(tmp_path / "receiver").store.path
    medcss("import", receiver, tmp_path / "public.medcss")
    assert "imported, noisy" in medcss("status", receiver).out
    assert "no structure yet" in medcss("predict", receiver, cohorts["test"], "-o", tmp_path / "masks", code=1).err
    medcss("add", receiver, cohorts["c"], "--structures", "spine", "--iterations", 2)
    assert medcss("status", receiver, "--json").json["structures"].keys() == {"spine"}


def test_moments_from_narrow_windows_equal_those_from_whole_slices(monkeypatch):
    image, masks = patient(0)
    view = Preprocessing(modality="CT", channels=1, hounsfield=(0,), slice_axis=2, slice_mm=6, pixel_mm=1)
    scan = PreprocessedCase.of(image, view).with_labels(Labels({"spine": Mask.of(masks["spine"])}))
    monkeypatch.setattr(points, "FAR_SLICES", 1)
    monkeypatch.setattr(points, "NEAR_SLICES", 2)
    frozen = FrozenEncoder(load_config())
    narrow = case_moments(scan, ["spine"], Plan(view=view, patch=(8, 8), batch=2), frozen).moments
    frozen.encoder.reach_cells = 1000
    whole = case_moments(scan, ["spine"], Plan(view=view, patch=(8, 8), batch=2), frozen).moments
    assert np.linalg.norm(narrow.gram - whole.gram) < 1e-3 * np.linalg.norm(whole.gram)


def test_a_thinly_sampled_patient_weighs_as_much_as_any_other():
    image, masks = patient(0)
    view = Preprocessing(modality="CT", channels=1, hounsfield=(0,), slice_axis=2, slice_mm=2.5, pixel_mm=2)
    scan = PreprocessedCase.of(image, view).with_labels(Labels({"liver": Mask.of(masks["liver"])}))
    plan, frozen = Plan(view=view, patch=(8, 8), batch=2), FrozenEncoder(load_config())
    full, thin = (case_moments(scan, ["liver"], plan, frozen, density).moments for density in (1, 0.25))
    assert thin.gram[0] == pytest.approx(full.gram[0], rel=0.01)
    assert 0 < np.linalg.norm(thin.gram - full.gram) < 0.15 * np.linalg.norm(full.gram)
