"""Protocols and layouts."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from medcss.protocols.layouts import class_names, read_photos
from medcss.protocols.splits import keep_images


@pytest.mark.parametrize("dataset", ["voc", "ade"])
def test_images_per_step_equal_the_published_lists(medcss, real_data, dataset):
    lists = real_data / "protocols"
    protocols = json.loads((lists / "counts.json").read_text())[dataset]
    assert len(protocols) >= 5
    for protocol, settings in protocols.items():
        for setting, expected in settings.items():
            options = ("--protocol", protocol, "--setting", setting, "--dry-run", "--json")
            steps = medcss("benchmark", dataset, lists / dataset, *options).json
            assert [step["images"] for step in steps] == expected["training_images_per_step"], (protocol, setting)


@pytest.mark.parametrize(("setting", "images"), [("overlapped", [12, 6, 6]), ("disjoint", [4, 4, 6])])
def test_a_dry_run_counts_a_folders_images(medcss, voc, setting, images):
    command = ("benchmark", "voc", voc, "--protocol", "18-1", "--setting", setting, "--dry-run")
    assert [step["images"] for step in medcss(*command, "--json").json] == images
    assert "18, from aeroplane to sofa" in medcss(*command).out


def test_real_ade_pairs_are_read(real_data):
    root = real_data / "ADEChallengeData2016"
    photos, names = read_photos("ade", root, "validation"), class_names("ade", root)
    assert len(photos) == 3
    assert len(set(names)) == 151
    assert photos[0].read()[0].size == (683, 512)
    assert {"2 building", "3 sky"} <= {names[value] for value in photos[0].classes()}


def test_kept_images_come_from_every_class_in_turn():
    kept = keep_images([range(100), [100, 101], [], [101, 102]], 6, seed=0)
    assert len(set(kept)) == 6
    assert {100, 101, 102} < set(kept)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--protocol", "15-2"), "does not split 20 classes"),
        (("--protocol", "25-1"), "15-1, 10-1"),
        (("--protocol", "10-0"), "Expected A-B"),
        (("--protocol", "10-5-4"), "Expected A-B"),
        (("--protocol", "15-1"), "step 1 has no training image"),
        (("--method", "stars"), "star-m"),
        (("--setting", "both"), "overlapped or disjoint"),
        (("--method", "moments", "--preset", "paper"), "Choose one of: small"),
        (("--method", "mib", "--ablation", "no-sad"), "star or pmcd"),
        (("--method", "pmcd", "--ablation", "no-sad"), "kd-only"),
    ],
)
def test_a_wrong_option_says_what_was_expected(medcss, voc, tmp_path, options, expected):
    assert expected in medcss("benchmark", "voc", voc, "--protocol", "18-1", "-o", tmp_path, *options, code=1).err


@pytest.mark.parametrize(
    ("dataset", "protocol", "expected"),
    [
        ("voc", "15-1", "JPEGImages"),
        ("ade", "50-50", "annotations/"),
        ("medical", "a/b", "step0.json"),
        ("x", "1", "voc"),
    ],
)
def test_a_wrong_root_says_what_was_expected(medcss, tmp_path, dataset, protocol, expected):
    assert expected in medcss("benchmark", dataset, tmp_path, "--protocol", protocol, "--dry-run", code=1).err


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (
            lambda path: Image.fromarray(np.full((40, 48), 21, np.uint8)).save(path),
            "value 21. Expected one channel of 0 to 20",
        ),
        (lambda path: Image.new("RGB", (48, 40)).save(path), "holds colours"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "no readable picture"),
        (lambda path: path.unlink(), "is missing"),
    ],
)
def test_a_spoilt_label_is_named_before_any_training(medcss, voc, tmp_path, spoil, expected):
    root = shutil.copytree(voc, tmp_path / "voc")
    spoil(root / "SegmentationClass" / "p15.png")
    error = medcss("benchmark", "voc", root, "--protocol", "18-1", "--dry-run", code=1).err
    assert "p15.png" in error
    assert expected in error


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("bone/vessel/x", "up to 2 steps"),
        ("bone/", "up to 2 steps"),
        ("bone/Bone", "two steps"),
        ("15-1", "bone, vessel"),
    ],
)
def test_a_wrong_medical_protocol_is_refused(medcss, scans, protocol, expected):
    assert expected in medcss("benchmark", "medical", scans, "--protocol", protocol, "--dry-run", code=1).err


@pytest.mark.parametrize("method", ["star-m", "mib"])
def test_a_site_refuses_the_methods_of_benchmarks(medcss, tmp_path, method):
    assert "no method for a site" in medcss("init", tmp_path / "site", "--method", method, code=1).err
