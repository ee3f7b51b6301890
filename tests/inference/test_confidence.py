"""Confidence and notes, and which pieces of an organ are kept."""

import numpy as np
import pytest
import torch

from medcss.inference.confidence import EXPONENT, assessed, recalibrated
from medcss.inference.member import KnownStructure
from medcss.inference.postprocessing import StructurePrediction, candidates
from medcss.io.boxes import whole
from medcss.io.volume import Volume
from medcss.preprocessing.grid import CroppedArray

IMAGE = Volume(np.zeros((20, 20, 20)), np.diag([10.0, 10, 10, 1]))
ORGAN = KnownStructure(1, single=True, fixed_place=True, prototypes=(), log_volume=(np.log(64), 0.1))


def cube(start, side, inside=1.0, outside=0.0):
    values = torch.full(IMAGE.shape, outside)
    values[(slice(start, start + side),) * 3] = inside
    return CroppedArray(whole(IMAGE.shape), values)


def judged(probability, dropped=False):
    return assessed(StructurePrediction.of(probability, IMAGE.shape), ORGAN, IMAGE, dropped=dropped)


def test_confidence_follows_the_dice_that_the_probabilities_expect():
    expected = 2 * 64 * 0.75 / (64 + 64 * 0.75 + (8000 - 64) * 2**-9)
    assert judged(cube(5, 4, 0.75, 2**-9)).confidence == pytest.approx(expected**EXPONENT, abs=1e-3)
    assert (judged(cube(5, 4)).confidence, judged(cube(5, 4, 0.4)).confidence) == (1, 0)


@pytest.mark.parametrize(
    ("probability", "dropped", "notes"),
    [
        (cube(5, 4), False, ()),
        (cube(5, 0), False, ("empty",)),
        (cube(5, 4), True, ("pieces dropped",)),
        (cube(5, 6), False, ("volume unlike training",)),
        (cube(16, 4), False, ("cut by the scan's edge",)),
    ],
)
def test_notes(probability, dropped, notes):
    assert judged(probability, dropped).notes == notes


def test_calibration_moves_towards_what_the_held_out_patients_show():
    few, many = (recalibrated(1, confidence=0.9, dice=0.81, patients=n) for n in (1, 10_000))
    assert 1 < few < 1.2 and many == 2 and recalibrated(1.5, 0.8, 0.8, patients=5) == 1.5


@pytest.mark.parametrize(("mm", "fixed_place", "voxels"), [(1, True, 91), (10, True, 64), (10, False, 91)])
def test_a_large_second_piece_of_an_organ_is_dropped_only_if_it_lies_far_away(mm, fixed_place, voxels):
    both = CroppedArray(whole(IMAGE.shape), cube(1, 4).values + cube(14, 3).values)
    assert next(candidates(both, (mm,) * 3, single=True, fixed_place=fixed_place)).probability.values.sum() == voxels
