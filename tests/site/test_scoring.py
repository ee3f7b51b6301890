"""Knowing how good it is: `evaluate`, `compare` and `validate` share one scorer."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from medcss import Volume, compare, validate
from medcss.errors import ConfigError, DataError, OutputError
from medcss.steps import fitting
from tests.helpers import snapshot
from tests.io.export import write_export
from tests.io.phantom import save
from tests.thresholds import MILLILITRE, bright, scan


def mask(path, ml, value=1):
    return save(Path(path), (bright(ml) // 9 * value).astype(np.uint8), MILLILITRE)


def datalist(patients="abc"):
    """Each scan's liver is 60 ml, and `Thresholds` finds 20, 30, 40 ml and so on."""
    entries = [
        {"image": str(scan(f"i/{n}.nii", 20 + 10 * n)), "label": str(mask(f"l/truth{n}.nii", 60)), "patient": patient}
        for n, patient in enumerate(patients)
    ]
    Path("data.json").write_text(json.dumps({"labels": {"0": "background", "1": "liver"}, "training": entries}))
    return "data.json"


@pytest.mark.parametrize(
    "options", [{}, {"separate": True}, {"format": "nrrd"}, {"format": "rtstruct"}, {"format": "seg"}]
)
def test_compare_gives_the_sites_own_masks_the_scores_of_evaluate(medcss, untrained, options):
    site = untrained("liver")
    for n, ml in enumerate((30, 45, 90)):
        write_export(
            Path(f"data/{n}"), Volume(bright(ml), MILLILITRE, "CT"), {"Liver": bright(60) > 0}, patient_id=f"P{n}"
        )
    site.predict("data", "out", **options)
    theirs = medcss("compare", "out", "data", "--json").json
    ours = medcss("evaluate", "site", "data", "--json").json
    assert theirs["structures"]["Liver"] == ours["structures"]["liver"] and not theirs["failures"]
    low, high = ours["mean_dice_interval"]
    assert low < ours["mean_dice"] == pytest.approx((2 / 3 + 6 / 7 + 4 / 5) / 3) and ours["mean_dice"] < high


def test_compare_reads_nnunet_totalsegmentator_and_a_second_reader(medcss, untrained, caplog):
    data = datalist()
    for n in range(3):
        mask(f"nnunet/{n}.nii.gz", 20, value=5), mask(f"bare/{n}.nii.gz", 20, value=5)
        mask(f"total/{n}/segmentations/hepar.nii.gz", 20), mask(f"reader/truth{n}.nii.gz", 20)
    Path("nnunet/dataset.json").write_text(json.dumps({"labels": {"background": 0, "spleen": 1, "Liver": 5}}))
    Path("names.toml").write_text('structures.liver.aliases = ["hepar"]')
    assert compare("nnunet", data).mean_dice == compare("bare", data, values="liver=5").mean_dice == 0.5
    assert compare("total", data, config="names.toml").mean_dice == compare("reader", data).mean_dice == 0.5
    assert compare(data, data).mean_dice == 1 and "read as in the data set" in caplog.text
    assert "It has: hepar" in medcss("compare", "total", data, code=1).err
    Path("nnunet/1.nii.gz").unlink()
    result = medcss("compare", "nnunet", data, code=1)
    assert "has no masks of 1" in result.err and "Mean Dice: 0.500" in result.out
    with pytest.raises(OutputError, match="one of the inputs"):
        compare("nnunet", data, csv="nnunet/0.nii.gz", overwrite=True)
    with pytest.raises(DataError, match="no masks of these cases"):
        compare("total/0", data)


def test_distances_in_a_picture_are_in_pixels(medcss, untrained):
    for folder, width in (("data/images", 9), ("data/labels", 9), ("masks", 6)):
        Path(folder).mkdir(parents=True)
        Image.fromarray(np.pad(np.ones((9, width), np.uint8), ((2, 2), (2, 12 - width)))).save(f"{folder}/a.png")
    command = ("compare", "masks", "data", "--structures", "head=1")
    head = medcss(*command, "--json").json["structures"]["head"]
    assert (head["hd95_mm"], head["hd95_pixels"], head["one_empty"]) == (None, 3, 0)
    assert "mm" not in medcss(*command).out


def test_the_sites_own_masks_are_labels_only_once_they_are_reviewed(medcss, untrained):
    untrained("liver").predict(scan("data/images/a.nii", 30), "data/labels")
    assert "--reviewed" in medcss("evaluate", "site", "data", code=1).err
    assert medcss("evaluate", "site", "data", "--reviewed", "--json").json["mean_dice"] == 1


def test_without_history_only_the_site_as_it_stands_is_scored(untrained):
    site, data = untrained("liver", "spleen"), datalist()
    quick = site.evaluate(data, history=False)
    assert list(quick.dice_after_step) == [1] and not site.status().dice_after_step
    assert site.evaluate(data).structures == quick.structures and list(site.status().dice_after_step) == [0, 1]


def test_validate_never_trains_on_the_patient_that_it_scores_and_stores_nothing(medcss, untrained, monkeypatch):
    step, data, trained = untrained("liver").store.steps[0], datalist("aabcdd"), []
    monkeypatch.setattr(fitting, "fit_step", lambda request: trained.append(request) or step)
    before = snapshot(Path())
    done = medcss("validate", data, "--folds", 3, "--iterations", 7, "--json").json
    assert sorted(score["case"] for score in done["cases"]) == list("012345") and done["patients"] == 4
    for request, fold in zip(trained, done["folds"], strict=True):
        assert {case.patient for case in request.dataset.cases} == set("abcd") - {"aabcdd"[int(n)] for n in fold}
        assert request.budget.iterations == 7 and request.checkpoint is None
    assert snapshot(Path()) == before
    with pytest.raises(ConfigError, match="Give 2 to 4"):
        validate(data, folds=5)
    Path("i/5.nii").write_text("damaged")
    assert "5.nii" in medcss("validate", data, code=1).err and len(trained) == 3
