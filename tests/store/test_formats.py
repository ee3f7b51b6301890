"""Sites and bundles of each format, which every release must open with the same predictions. Never regenerate them.

Each site learned the phantom's liver with a narrow decoder. That of format 2 was then corrected, and renamed. To keep
the files small, G was cut to its first 256 features. The key in `home` is a throwaway, made only to open
these bundles.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from medcss import Site
from medcss.memory.moments import Moments
from medcss.models.device import Hardware
from medcss.models.random_features import SIZE, RandomFeatures
from medcss.store.folder import StoredStep
from tests.helpers import overlap, voxels

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
MAPS = [(11, 16), (64, 16), (64, 8), (128, 4), (256, 2)]


@pytest.fixture(autouse=True)
def whole_moments(monkeypatch):
    """Fill the cut moments up with features that are unrelated to all else, and leave the ridge as it was."""

    def filled(moments):
        size = len(moments.targets)
        block = np.zeros((size, size))
        block[np.triu_indices(size)] = moments.gram
        gram = np.mean(block.diagonal() - block[0] ** 2 / block[0, 0]) * np.eye(SIZE)
        gram[:size, :size] = block
        return Moments.of(moments.structures, gram, np.pad(moments.targets, ((0, SIZE - size), (0, 0))))

    def statistics(step, read=StoredStep.statistics):
        return replace(stored := read(step), moments=tuple(map(filled, stored.moments)))

    monkeypatch.setattr(StoredStep, "statistics", statistics)


def test_every_random_feature_is_that_of_format_1():
    """The fixture holds each feature's mean over these cells."""
    random = np.random.RandomState(0)
    images, *stages = (torch.tensor(random.randn(1, width, side, side)).float() for width, side in MAPS)
    features = RandomFeatures([64, 64, 128, 256], 9, 2, Hardware(torch.device("cpu"), torch.float32))
    levels = features.at(features.maps(images, stages), torch.ones(1, 16, 16).nonzero())
    np.testing.assert_allclose(levels.mean(0), np.load(V1 / "features.npy"), atol=0.05)


def test_a_decoder_of_format_1_is_taught_again(tmp_path, cohorts):
    site = Site.open(shutil.copytree(V1 / "site", tmp_path / "site"))
    assert site.add(cohorts["test"], "liver", iterations=4).improved == ("liver",)
    assert json.loads((tmp_path / "site/site.json").read_text())["format"] == 2 and site.audit().passed
    site.predict(V1 / "scan.nii.gz", tmp_path / "masks")
    assert overlap(voxels(tmp_path / "masks/scan.nii.gz") > 0, voxels(V1 / "from-site.nii.gz") > 0) > 0.9


# Border voxels vary with the processor. A bundle's also vary with which slices share a window, as that shifts the
# encoder's grid.
@pytest.mark.parametrize(("source", "least"), [("site", 0.99), ("bundle", 0.98)])
@pytest.mark.parametrize("format", ["v1", "v2"])
def test_each_format_opens_with_the_same_predictions(tmp_path, monkeypatch, format, source, least):
    monkeypatch.setenv("MEDCSS_HOME", str(shutil.copytree(V1 / "home", tmp_path / "home")))
    fixture = V1.with_name(format)
    if source == "site":
        site = Site.open(shutil.copytree(fixture / "site", tmp_path / "site"))
    else:
        (site := Site.create(tmp_path / "site")).import_bundles([fixture / "site.medcss"])
    assert site.audit().passed
    assert site.predict(V1 / "scan.nii.gz", tmp_path / "masks").labels == {"liver": 1}
    assert overlap(voxels(tmp_path / "masks/scan.nii.gz") > 0, voxels(fixture / f"from-{source}.nii.gz") > 0) > least
