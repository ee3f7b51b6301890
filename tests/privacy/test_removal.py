import io

import pytest

from medcss import Site
from medcss.errors import SiteError

from .synthetic import contents, site_with


def test_nothing_of_the_step_is_left_but_its_ledger_lines(medcss, site, bundle):
    site.export(bundle, public=True)
    site.store.record_evaluation({0: {"liver": 0.9}, 1: {"liver": 0.9, "spleen": 0.654321}}, patients=5)
    kept = {name: data for name, data in contents(site.store.path / "steps").items() if name.startswith("0-")}
    result = medcss("remove", site.store.path, "--step", 1, "--json").json
    assert result == {"steps": [1], "structures": ["spleen"], "exported_to": ["public"]}
    assert contents(site.store.path / "steps") == kept
    index = (site.store.path / "site.json").read_text()
    assert "0.654321" not in index and "spleen" not in index
    assert Site.open(site.store.path).store.evaluation.dice == {0: {"liver": 0.9}}
    assert site.audit().passed


def test_later_independent_steps_stay_but_not_their_scores(site):
    site.store.record_evaluation({0: {"liver": 0.9}, 1: {"liver": 0.9, "spleen": 0.8}}, patients=5)
    site.remove(0)
    assert (site.store.values, site.store.evaluation) == ({"spleen": 2}, None)


@pytest.mark.parametrize("method", ["star", "pmcd"])
def test_steps_trained_on_from_it_go_too_but_only_with_consent(medcss, tmp_path, method):
    site = site_with(tmp_path / "site", "a", "b", "c", "d", method=method)
    with pytest.raises(SiteError, match=r"\(2, 3\)"):
        site.remove(1)
    assert "(2, 3)" in medcss("remove", site.store.path, "--step", 1, code=1).err
    assert len(Site.open(site.store.path).store.steps) == 4
    assert "Erased step 1, 2, 3" in medcss("remove", site.store.path, "--step", 1, "--yes").out
    assert Site.open(site.store.path).store.values == {"a": 1}


def test_a_terminal_is_always_asked(medcss, site, monkeypatch):
    monkeypatch.setattr("sys.stdin", answer := io.StringIO("n\n"))
    monkeypatch.setattr(answer, "isatty", lambda: True)
    medcss("remove", site.store.path, "--step", 0, code=1)
    assert len(Site.open(site.store.path).store.steps) == 2


def test_an_unknown_step_is_refused_with_those_that_exist(medcss, site):
    assert "Its steps are: 0, 1" in medcss("remove", site.store.path, "--step=-1", code=1).err


def test_a_damaged_step_can_be_removed(site):
    (site.store.path / "steps" / "0-weights.safetensors").unlink()
    site.remove(0)
    assert site.audit().passed
