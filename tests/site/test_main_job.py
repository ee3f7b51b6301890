"""Add, predict, evaluate and status, through the command line and the API."""

import csv
import json
import subprocess
import sys
import time

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from medcss import Site
from medcss.errors import TrainingError
from medcss.io.volume import Volume
from medcss.phantom import patient
from medcss.steps import trainer
from medcss.training import budget, loop
from tests.helpers import assert_same_masks, edited, masks_of, new_site, overlap, voxels
from tests.io.phantom import AXIS_ORDERS, reorder, save

NAMES = ["liver", "right_kidney", "left_kidney"]


def test_a_site_learns_step_by_step_and_shows_it(medcss, site, cohorts, tmp_path):
    scores = medcss("evaluate", site.store.path, cohorts["test"], "--json", "-o", tmp_path / "scores.csv").json
    assert list(scores["structures"]) == NAMES
    for structure in scores["structures"].values():
        assert structure["dice"] > 0.85 and structure["hd95_mm"] < 10 and structure["surface_dice"] > 0.5
    rows = list(csv.DictReader((tmp_path / "scores.csv").open(encoding="utf-8-sig")))
    assert [float(row["dice"]) for row in rows] == [case["dice"] for case in scores["cases"]]
    status = medcss("status", site.store.path, "--json").json
    assert status["structures"] == {"liver": 1, "right_kidney": 2, "left_kidney": 3}
    assert [list(row) for row in status["dice_after_step"].values()] == [NAMES[:1], NAMES]
    assert [(step["patients"], step["held_out"]) for step in status["steps"]] == [(11, 2), (6, 1)]
    assert status["steps"][0]["dice"]["liver"] > 0.85
    assert f"{scores['structures']['liver']['dice']:.3f}" in medcss("status", site.store.path).out
    assert "HD95" in medcss("evaluate", site.store.path, cohorts["test"], "--per-case").out
    medcss("audit", site.store.path)


def test_predict_writes_masks_on_the_input_grid(medcss, taught, cohorts, tmp_path):
    medcss("predict", taught.store.path, cohorts["test"], "-o", tmp_path, "--overlay")
    image, truth = patient(1)
    written = nibabel.load(tmp_path / "phantom_001.nii.gz")
    np.testing.assert_array_equal(written.affine, image.affine)
    volumes = {
        (r["case"], r["structure"]): r for r in csv.DictReader((tmp_path / "volumes.csv").open(encoding="utf-8-sig"))
    }
    for name, value in json.loads((tmp_path / "labels.json").read_text()).items():
        assert overlap(np.asarray(written.dataobj) == value, truth[name]) > 0.85
        assert float(volumes["phantom_001", name]["volume_ml"]) == pytest.approx(truth[name].sum() * 0.096, rel=0.25)
    assert (tmp_path / "phantom_001.png").read_bytes().startswith(b"\x89PNG")


def test_a_later_step_changes_no_voxel_of_an_earlier_one(site):
    both = masks_of(site)
    site.remove(1)
    assert_same_masks(masks_of(site), {"liver": both["liver"]})


def test_after_a_removal_the_site_predicts_as_if_the_step_had_never_been_added(site, cohorts, tmp_path):
    never = Site.create(tmp_path / "never")
    never.add(cohorts["b"], "right_kidney,left_kidney", iterations=120)
    site.remove(0)
    assert_same_masks(masks_of(site), masks_of(never))
    assert site.status().structures == {"right_kidney": 2, "left_kidney": 3}


@pytest.mark.parametrize(("order", "signs"), AXIS_ORDERS[3::8])
def test_axis_order_does_not_change_the_segmentation(taught, order, signs):
    image, _ = patient(0)
    array, affine = reorder(image.array[0], image.affine, order, signs)
    expected = {name: reorder(mask, image.affine, order, signs)[0] for name, mask in masks_of(taught).items()}
    assert_same_masks(masks_of(taught, Volume(array[None], affine)), expected)


def test_a_finer_scan_comes_back_on_its_own_grid(taught):
    image, truth = patient(0)
    zoom = (2.5, 2.5, 3)
    finer = ndimage.zoom(image.array[0], zoom, order=1, grid_mode=True, mode="nearest")
    found = masks_of(taught, Volume(finer[None], image.affine / [*zoom, 1]))
    for name in NAMES:
        assert overlap(found[name], ndimage.zoom(truth[name], zoom, order=0, grid_mode=True, mode="nearest")) > 0.8


@pytest.fixture
def ticking(monkeypatch):
    """A clock that ticks once for each look at it, so that the machine's speed plays no part."""
    ticks = iter(np.arange(time.monotonic(), time.monotonic() + 1e4, 0.25))
    monkeypatch.setattr(time, "monotonic", lambda: float(next(ticks)))
    assert budget.time is loop.time is time


def test_minutes_bound_the_whole_step(cohorts, tmp_path, monkeypatch, ticking):
    monkeypatch.setattr(trainer, "LEAST_ITERATIONS", 10)
    started = time.monotonic()
    step = Site.create(tmp_path / "site").add(cohorts["c"], "liver", minutes=0.5)
    assert 20 < time.monotonic() - started <= 30
    assert step.iterations > 10


def test_statistics_segment_if_the_minutes_are_too_few_for_a_decoder(cohorts, tmp_path, caplog, ticking):
    site = Site.create(tmp_path / "site")
    assert site.add(cohorts["c"], "liver", minutes=0.25).iterations == 0
    assert "statistics alone segment liver" in caplog.text
    assert Site.open(tmp_path / "site").evaluate(cohorts["test"], "liver").mean_dice > 0.85
    assert not list(site.store.path.rglob("*weights*")) and site.audit().passed


@pytest.mark.parametrize(("method", "unlabelled"), [("star", None), ("branch", "test")])
def test_too_few_minutes_are_refused_where_only_a_network_will_do(method, unlabelled, cohorts, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "train", lambda *_: trainer.LEAST_ITERATIONS - 1)
    site = Site.create(tmp_path / "site", method=method)
    with pytest.raises(TrainingError, match="too short"):
        site.add(cohorts["c"], "liver", minutes=60, unlabelled=cohorts.get(unlabelled))
    assert not site.status().steps


def test_several_channels_of_mr_are_learned(cohorts, tmp_path):
    def two_channels(listing):
        listing["modality"] = {"0": "T1", "1": "T2"}
        for number, case in enumerate(listing["training"]):
            image = nibabel.load(case["image"])
            informative = (np.asarray(image.dataobj) + 1100.0).clip(0, 1400) * 10 ** (number - 1)
            array = np.stack([np.random.default_rng(number).random(image.shape), informative], axis=-1)
            case["image"] = str(
                save(tmp_path / f"mr{len(listing['training'])}_{number}.nii.gz", array.astype("f"), image.affine)
            )

    site = new_site(tmp_path / "site")
    step = site.add(edited(cohorts["c"], tmp_path, two_channels), "spine", iterations=60)
    assert (step.plan.view.channels, step.plan.view.hounsfield) == (2, ())
    assert site.evaluate(edited(cohorts["test"], tmp_path, two_channels)).mean_dice > 0.7


def test_separate_masks_equal_the_apis(medcss, taught, cohorts, tmp_path):
    medcss(
        "predict", taught.store.path, cohorts["test"].parent / "images/phantom_000.nii.gz", "-o", tmp_path, "--separate"
    )
    assert_same_masks(
        {name: voxels(tmp_path / "phantom_000" / f"{name}.nii.gz") > 0 for name in NAMES}, masks_of(taught)
    )


@pytest.mark.parametrize("command", ["--help", "status", "audit"])
def test_reporting_commands_start_without_torch(taught, command):
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from medcss.cli.main import main; main()"
    arguments = [command] if command.startswith("-") else [command, str(taught.store.path)]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False\n")
