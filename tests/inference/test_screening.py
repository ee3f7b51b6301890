"""In a large scan, a model looks closely only if its search saw something like one of its structures."""

from types import SimpleNamespace

import numpy as np
import pytest

from medcss.inference import ensemble, slices
from medcss.inference.member import EnsembleMember, KnownStructure
from medcss.io.volume import Volume
from medcss.memory.prototype import Prototype
from tests.inference.test_inference import CPU, VIEW, bone, ellipsoid

ORGAN = ellipsoid((24, 24, 24), (22, 22, 20))
STRAY = ellipsoid((105, 100, 32), (9, 9, 12))
LIKE, UNLIKE = (Prototype.of(row[None]).as_one_patient() for row in np.eye(2))


@pytest.fixture(autouse=True)
def every_scan_is_large_and_every_mask_alike(monkeypatch):
    monkeypatch.setattr(slices, "SCREENED_FROM", 0)
    monkeypatch.setattr(ensemble, "MaskEmbedder", lambda *_: SimpleNamespace(embed=lambda mask: LIKE))


def predict(prototypes, names=None, *, organs=True, inside=ORGAN):
    """The prediction of one model that sees the organ as each structure, and the batches that it read."""
    read = []

    def encode(images, view):
        read.append(images.shape)
        return []

    def everywhere(images, stages):
        return bone(images, stages).expand(-1, len(prototypes), -1, -1)

    model = slices.SlicePredictor(list(prototypes), everywhere, stride=16, organs=organs)
    known = {name: KnownStructure(1, True, True, [prototype]) for name, prototype in prototypes.items()}
    member = EnsembleMember(VIEW, slices.SliceInferer(VIEW, encode, CPU), model, known)
    image = Volume(np.where(inside, 1000, -100)[None], np.eye(4), "CT")
    return ensemble.Ensemble(1, lambda _: [member], lambda: None).predict(image, names), read


def test_foreign_anatomy_costs_only_the_search_and_is_reported():
    prediction, read = predict({"a": UNLIKE, "b": UNLIKE})
    assert prediction.unlike and prediction.silenced == ("a", "b")
    assert sum(shape[0] for shape in read) == len([0, 16, 32, 48, 49])


def test_one_familiar_structure_earns_a_close_look_whether_or_not_it_is_asked_for():
    prediction, read = predict({"a": UNLIKE, "b": LIKE})
    assert prediction.structures["b"].mask.voxels == ORGAN.sum()
    assert predict({"a": UNLIKE, "b": LIKE}, ["a"])[1] == read


def test_a_lesion_always_gets_a_close_look():
    assert predict({"a": UNLIKE}, organs=False)[1] == predict({"a": LIKE})[1]


def test_a_far_stray_of_a_familiar_organ_costs_nothing():
    prediction, read = predict({"a": LIKE}, inside=ORGAN | STRAY)
    assert prediction.structures["a"].mask.voxels == ORGAN.sum() and "a" in prediction.dropped_ml
    assert read == predict({"a": LIKE})[1]


def test_an_organ_is_found_whole_beside_something_foreign_that_is_far_larger(monkeypatch):
    by_size = SimpleNamespace(embed=lambda mask: LIKE if mask.voxels < ORGAN.sum() / 2 else UNLIKE)
    monkeypatch.setattr(ensemble, "MaskEmbedder", lambda *_: by_size)
    assert predict({"a": LIKE}, inside=ORGAN | STRAY)[0].structures["a"].mask.voxels == STRAY.sum()
