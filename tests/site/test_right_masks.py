"""Ways in which a mask could be silently wrong."""

import shutil

import numpy as np
import pytest
import torch

from medcss import Site
from medcss.config import PlanChoices, load_config
from medcss.errors import ConfigError, DataError, LabelMixUpError, PolicyError
from medcss.inference.postprocessing import candidates
from medcss.inference.slices import PlaneProbabilities
from medcss.io.boxes import whole
from medcss.io.names import mirrored
from medcss.io.volume import Labels, Mask, SkippedSlices, Volume
from medcss.models import device
from medcss.phantom import patient
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.fingerprint import Fingerprint, has_fixed_place
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.interpolation import interpolate_labels
from medcss.preprocessing.planner import make_plan
from medcss.training import checkpoint
from medcss.training.loader import BatchLoader
from tests.helpers import edited, masks_of, mixture_of, new_site, overlap, write_separate
from tests.training.test_interruptions import SMALL, stop_at

PLACES_MM = [(-60, 30, 10), (50, -20, -20), (10, 40, 30), (-30, -30, -10), (70, 20, 0)]


def with_lesions(seed, *lesions):
    """Each lesion is a centre and a diameter, in mm."""
    image, _ = patient(seed)
    points = np.moveaxis(np.indices(image.shape), 0, -1) * image.spacing + image.affine[:3, 3]
    balls = [np.linalg.norm(points - centre, axis=-1) < diameter / 2 for centre, diameter in lesions]
    image.array[0][np.any(balls, axis=0)] = 350
    return image, balls


def survey(image, masks, **unknown):
    return Fingerprint.of(image, Labels({name: Mask.of(mask) for name, mask in masks.items()}, **unknown))


def swap_sides(listing):
    listing["labels"] |= {"2": "left_kidney", "3": "right_kidney"}


@pytest.mark.parametrize(("method", "iterations"), [("branch", 60), ("moments", None)])
def test_one_lesion_a_patient_in_training_does_not_limit_prediction_to_one(tmp_path, method, iterations):
    cases = [with_lesions(seed, (place, 40)) for seed, place in enumerate(PLACES_MM[:4], start=1)]
    site = new_site(tmp_path / "site", method, settings="[plan]\nbatch = 6\npatch = 32\n")
    data = write_separate(tmp_path / "data", [(image, {"lesion": ball}) for image, (ball,) in cases])
    site.add(data, iterations=iterations)
    image, balls = with_lesions(0, *zip(PLACES_MM[:3], (40, 20, 20), strict=True))
    found = masks_of(site, image)["lesion"]
    assert min(found[ball].mean() for ball in balls) > 0.3


def test_an_organ_has_a_fixed_place_and_a_lesion_has_none():
    cases = [with_lesions(seed, (place, 40)) for seed, place in enumerate(PLACES_MM)]
    surveys = [survey(image, patient(n)[1] | {"lesion": ball}) for n, (image, (ball,)) in enumerate(cases)]
    assert [has_fixed_place(surveys, name) for name in ("liver", "left_kidney", "lesion")] == [True, True, False]
    assert has_fixed_place(surveys[:2], "liver") is None


@pytest.mark.parametrize(("apart_mm", "diameters", "fixed"), [(9, (40, 40, 40), None), (9, (24, 40, 60), False)])
def test_three_patients_whose_organ_lies_a_little_apart_do_not_make_it_a_lesion(apart_mm, diameters, fixed):
    cases = [with_lesions(0, ((n * apart_mm, 0, 0), mm)) for n, mm in enumerate(diameters)]
    assert has_fixed_place([survey(image, {"it": ball}) for image, (ball,) in cases], "it") is fixed


@pytest.mark.parametrize(("fixed_place", "dropped"), [(True, (2, 3)), (None, (3,)), (False, ())])
def test_only_an_organ_loses_pieces_that_the_network_is_sure_of(fixed_place, dropped):
    values = torch.zeros(1, 1, 60)
    values[..., :40], values[..., 45:47], values[..., 50:53] = 0.99, 0.99, 0.6
    first = next(candidates(CroppedArray(whole(values.shape), values), (1, 1, 1), single=True, fixed_place=fixed_place))
    assert first.dropped == dropped
    assert (first.probability.values > 0.5).sum() == 45 - sum(dropped)


def test_dropped_pieces_and_empty_masks_are_reported(taught, caplog, monkeypatch):
    found = PlaneProbabilities.probability

    def with_a_stray_and_no_kidneys(evidence):
        patch = found(evidence)
        if (patch.values > 0.5).sum() < 2000:
            return CroppedArray(patch.box, 0 * patch.values)
        patch.values[0, 0, 0] = 1
        return patch

    monkeypatch.setattr(PlaneProbabilities, "probability", with_a_stray_and_no_kidneys)
    taught.segment(patient(0)[0])
    assert "stray pieces were dropped: liver (1, 0.10 ml)" in caplog.text
    assert "not found, so left empty: right_kidney, left_kidney" in caplog.text


def test_the_thinnest_structure_sets_the_search_stride():
    image = Volume(np.zeros((1, 40, 8, 80)), np.eye(4), "CT")
    masks = {str(n): np.zeros(image.shape, bool) for n in range(12)}
    for n, mask in enumerate(masks.values()):
        mask[3 * n : 3 * n + 3, 2:6, 2 : 78 if n else 5] = True
    choices = PlanChoices(slice_mm=1)
    assert make_plan([survey(image, masks)] * 3, choices, "cpu").stride == 1
    del masks["0"]
    assert make_plan([survey(image, masks)] * 3, choices, "cpu").stride == 16


def test_a_checkpoint_from_before_a_corrected_mix_up_is_not_resumed(cohorts, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint, "EVERY_SECONDS", 0)
    site, sides = new_site(tmp_path / "site", settings=SMALL), "right_kidney,left_kidney"
    with pytest.raises(KeyboardInterrupt):
        site.add(edited(cohorts["test"], tmp_path, swap_sides), sides, iterations=2, progress=stop_at(0.5))
    site.add(cohorts["test"], sides, iterations=2)
    assert "starts afresh" in caplog.text and "resuming" not in caplog.text


def test_swapped_sides_stop_an_add_unless_confirmed(medcss, site, cohorts, tmp_path):
    swapped = edited(
        cohorts["a"], tmp_path, lambda listing: swap_sides(listing) or listing.update(training=listing["training"][:5])
    )
    command = ("add", site.store.path, swapped, "--structures", "right_kidney,left_kidney", "--iterations", 2)
    assert "'right_kidney' matches the site's 'left_kidney'" in " ".join(medcss(*command, code=1).err.split())
    assert len(Site.open(site.store.path).status().steps) == 2
    step = medcss(*command, "--yes", "--json").json
    assert step["dice_before"]["left_kidney"] < 0.1 and step["device"]


def test_one_case_with_a_wrong_value_is_found_in_a_cohort(site, tmp_path):
    cases = [
        (image, {"left_kidney": masks["right_kidney" if n == 3 else "left_kidney"]})
        for n, (image, masks) in enumerate(map(patient, range(50, 56)))
    ]
    with pytest.raises(LabelMixUpError, match="s3: the label 'left_kidney' matches the site's 'right_kidney'"):
        site.add(write_separate(tmp_path / "data", cases), iterations=2)


def test_poor_overlap_alone_is_a_correction(site, tmp_path):
    image, masks = patient(50)
    site.add(write_separate(tmp_path / "data", [(image, {"liver": masks["stomach"]})]), iterations=2)
    assert len(site.status().steps) == 3


def test_add_scores_what_predict_will_use(site, tmp_path):
    cases = [(image, {"liver": masks["liver"]}) for image, masks in map(patient, range(50, 55))]
    step = site.add(write_separate(tmp_path / "data", cases), iterations=2)
    scores = [overlap(masks_of(site, image)["liver"], masks["liver"]) for image, masks in cases]
    assert step.dice_before["liver"] > 0.85 and min(scores) - 0.01 < step.dice["liver"] < max(scores) + 0.01


@pytest.mark.parametrize(
    ("first", "second", "twins"),
    [
        ("left_kidney", "Kidney_R", True),
        ("ctx-lh-insula", "ctx-rh-insula", True),
        ("LeftLung", "lung right", True),
        ("left_kidney", "Kidney_L", False),
        ("L1", "L2", False),
        ("liver", "river", False),
    ],
)
def test_names_that_differ_in_their_side(first, second, twins):
    assert mirrored(first, second) == twins


def thinned(mask, every):
    return mask & (np.arange(mask.shape[2]) % every == 0)


@pytest.mark.parametrize("method", ["branch", "moments"])
def test_skipped_slices_are_not_learned_as_stripes(tmp_path, method):
    cases = [(image, {"spine": thinned(masks["spine"], 4)}) for image, masks in map(patient, range(1, 4))]
    site = new_site(tmp_path / "site", method, "[plan]\nbatch = 6\npatch = 32\nplanes = 3\n")
    site.add(data := write_separate(tmp_path / "data", cases), iterations=60)
    assert overlap(masks_of(site)["spine"], patient(0)[1]["spine"]) > 0.8
    assert site.evaluate(data).mean_dice > 0.8


@pytest.mark.parametrize("how", ["skipped", "ignored"])
def test_unlabelled_slices_do_not_change_the_plan(how):
    image, masks = patient(0)
    skipped = SkippedSlices(2, np.arange(image.shape[2]) % 3 > 0)
    unknown = {"skipped": {"liver": skipped}} if how == "skipped" else {"ignored": skipped.mask(image.shape)}
    full, sparse = (
        survey(image, {"liver": masks["liver"]}),
        survey(image, {"liver": thinned(masks["liver"], 3)}, **unknown),
    )
    assert sparse.shapes["liver"].pieces == 1
    assert sparse.shapes["liver"].depth_mm == pytest.approx(full.shapes["liver"].depth_mm, rel=0.15)
    assert make_plan([sparse], PlanChoices(), "cpu") == make_plan([full], PlanChoices(), "cpu")


def test_interpolated_labels_count_less_and_for_that_structure_alone():
    image, masks = patient(0)
    skipped = {"spine": SkippedSlices(2, np.arange(image.shape[2]) % 4 > 0)}
    labels = Labels({"spine": Mask.of(thinned(masks["spine"], 4)), "liver": Mask.of(masks["liver"])}, skipped=skipped)
    plan = make_plan([Fingerprint.of(image, labels)], PlanChoices(planes=1, batch=64), "cpu")
    cohort = mixture_of(PreprocessedCase.of(image, plan.view).with_labels(interpolate_labels(labels, image.spacing)))
    batch = next(BatchLoader(cohort, ["spine", "liver"], plan, seed=[0], device=torch.device("cpu")).batches())
    spine, liver = batch.known.amin((2, 3)).mean(0)
    assert 0.5 < spine < 0.95 and liver == 1


def test_a_label_off_the_body_does_not_count_towards_the_smallest_cohort(tmp_path):
    cases = [(image, {"spine": masks["spine"]}) for image, masks in map(patient, range(3))]
    cases[0][1]["spine"][:] = False
    cases[0][1]["spine"][:3, :3] = True
    site = new_site(tmp_path / "site", "moments")
    (site.store.path / "policy.toml").write_text("min_patients = 3")
    site.add(write_separate(tmp_path / "data", cases))
    with pytest.raises(PolicyError, match="only 2 patients"):
        site.export(tmp_path / "spine.medcss")


def test_the_same_cohort_is_known_in_another_precision(taught, cohorts, tmp_path, monkeypatch):
    site = Site.open(shutil.copytree(taught.store.path, tmp_path / "site"))
    own = device.Hardware.of(site.store.config)
    other = device.Hardware(own.device, torch.float32 if own.dtype == torch.bfloat16 else torch.bfloat16)
    monkeypatch.setattr(device.Hardware, "of", lambda _: other)
    with pytest.raises(DataError, match="these very patients"):
        site.add(cohorts["b"], "left_kidney", iterations=2, trust_labels=True)


def test_a_gpu_that_torch_cannot_run_is_not_picked(monkeypatch, caplog):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(device, "_best_device", device._best_device.__wrapped__)
    assert device.Hardware.of(load_config()).device.type == "cpu" and "no kernel image" in caplog.text
    with pytest.raises(ConfigError, match="cannot run on this GPU"):
        device.Hardware.of(load_config().model_copy(update={"device": "cuda"}))
