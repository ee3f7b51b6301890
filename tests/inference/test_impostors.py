"""A large piece beside an organ goes only if both its look and the organ's volume speak against it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from medcss.inference import ensemble, slices
from medcss.inference.member import EnsembleMember, KnownStructure
from medcss.io.volume import Volume
from medcss.memory.prototype import Prototype
from tests.inference.test_inference import CPU, VIEW, bone, ellipsoid

ORGAN, OTHER = ellipsoid((25, 50, 24), (15, 15, 15)), ellipsoid((70, 50, 24), (18, 18, 18))
BOTH = ORGAN | OTHER


def at(angle):
    return Prototype.of(np.array([[math.cos(angle), math.sin(angle)]])).as_one_patient()


def predict(monkeypatch, *, usual, angle=0.5, fixed_place=True):
    """The larger piece lies at `angle` from the prototype, and all else at 0.2. Any of them passes as the organ."""
    embedder = SimpleNamespace(embed=lambda mask: at(angle if mask.voxels == OTHER.sum() else 0.2))
    monkeypatch.setattr(ensemble, "MaskEmbedder", lambda *_: embedder)
    log_volume = None if usual is None else (math.log(usual.sum() / 1000), 0.2)
    known = {"spleen": KnownStructure(1, True, fixed_place, [at(0)], log_volume)}
    inferer, model = slices.SliceInferer(VIEW, lambda *_: [], CPU), slices.SlicePredictor(["spleen"], bone, stride=4)
    image = Volume(np.where(BOTH, 1000, -100)[None], np.eye(4), "CT")
    return ensemble.Ensemble(1, lambda _: [EnsembleMember(VIEW, inferer, model, known)], lambda: None).predict(image)


def test_an_unlike_piece_that_makes_the_organ_too_large_is_dropped_and_reported(monkeypatch):
    prediction = predict(monkeypatch, usual=ORGAN)
    np.testing.assert_array_equal(prediction.structures["spleen"].mask.full(), ORGAN)
    assert prediction.dropped_ml == {"spleen": pytest.approx((OTHER.sum() / 1000,))}


@pytest.mark.parametrize(
    "doubt",
    [
        {"usual": BOTH},
        {"usual": OTHER},
        {"usual": None},
        {"usual": ORGAN, "angle": 0.25},
        {"usual": ORGAN, "fixed_place": False},
        {"usual": ORGAN, "fixed_place": None},
    ],
    ids=["came apart", "too small without it", "unknown volume", "as alike", "lesion", "perhaps a lesion"],
)
def test_otherwise_both_pieces_stay(monkeypatch, doubt):
    np.testing.assert_array_equal(predict(monkeypatch, **doubt).structures["spleen"].mask.full(), BOTH)
