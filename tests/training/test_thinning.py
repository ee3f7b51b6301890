"""How the seconds for the moments are shared among a cohort's scans."""

import math
import time

import pytest

from medcss.training.thinning import Thinning


def densities(monkeypatch, seconds, scans, rarest):
    """With a clock by which a scan in full takes one second."""
    thinning, given = Thinning(seconds, scans, rarest), []
    monkeypatch.setattr(time, "monotonic", lambda: sum(given))
    for _ in range(scans):
        with thinning.scan() as density:
            given.append(density)
    return given


@pytest.mark.parametrize("seconds", [math.inf, 40])
def test_with_time_to_spare_every_scan_is_sampled_in_full(monkeypatch, seconds):
    assert densities(monkeypatch, seconds, 40, 40) == [1] * 40


def test_scans_share_a_short_time_evenly(monkeypatch):
    assert densities(monkeypatch, 14, 40, 40) == pytest.approx([1, *[1 / 3] * 39])


@pytest.mark.parametrize(("scans", "rarest", "least"), [(40, 40, 0.3), (40, 24, 0.5), (40, 3, 1), (400, 400, 0.1)])
def test_no_structure_is_left_with_too_few_samples(monkeypatch, scans, rarest, least):
    assert min(densities(monkeypatch, -1, scans, rarest)) == least
