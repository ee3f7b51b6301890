"""The learning rate over a run."""

import pytest

from medcss.training.loop import schedule, share_of_cycle


@pytest.mark.parametrize(("spent", "share"), [(0, 0), (0.1, 0.5), (0.2, 0), (0.5, 0.75), (0.9, 0.75)])
def test_each_restart_begins_a_cycle(spent, share):
    assert share_of_cycle(spent, [0.2, 0.6]) == pytest.approx(share) and share_of_cycle(spent, []) == spent


def test_the_rate_has_decayed_before_a_restart_and_is_high_soon_after():
    before, after = (schedule(share_of_cycle(spent, [0.2]), warmup=0.05, start=0) for spent in (0.199, 0.24))
    assert before < 0.01 and after > 0.9
