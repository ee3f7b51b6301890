import io

import pytest

from medcss import Site
from medcss.errors import SiteError

from .synthetic import contents, receive, site_with, step


def test_nothing_of_the_step_is_left_but_its_ledger_lines(medcss, site, bundle):
    site.export(bundle, public=True)
    site.store.record_evaluation({0: {"liver": 0.9}, 1: {"liver": 0.9, "spleen": 0.654321}}, patients=5)
    kept = {name: data for name, data in contents(site.store.path / "steps").items() if name.startswith("0-")}
    result = medcss("remove", site.store.path, "--step", 1, "--json").json
    assert result == {
        "steps": [1],
        "structures": ["spleen"],
        "exported_to": ["public"],
        "decoders": [],
        "shared_with": [],
    }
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


@pytest.fixture
def chain(site):
    """Step 2 improves step 0's liver, and step 3 improves that."""
    for seed in (2, 3):
        sources = tuple(s.record.id for s in site.store.steps if "liver" in s.record.names)
        site.store.add_step(*step("liver", seed=seed, sources=sources))
    return site


def test_decoders_trained_on_from_a_step_go_with_it_and_their_statistics_stay(medcss, chain):
    before, erased = contents(chain.store.path / "steps"), chain.store.steps[2].record.id
    assert (
        "decoders of the steps that were trained on from it (3)"
        in medcss("remove", chain.store.path, "--step", 2, code=1).err
    )
    assert contents(chain.store.path / "steps") == before
    assert medcss("remove", chain.store.path, "--step", 2, "--yes", "--json").json["decoders"] == [3]
    gone = ("2-statistics", "2-weights", "3-weights")
    assert contents(chain.store.path / "steps") == {
        name: data for name, data in before.items() if not name.startswith(gone)
    }
    later = Site.open(chain.store.path).store.steps[-1].record
    assert (later.decoders, later.dice) == ((), {}) and erased not in later.model_dump_json()
    assert chain.audit().passed and [found.stores for found in chain.audit().steps][-1] == ("prototypes", "moments")


def test_the_audit_counts_the_patients_of_a_decoders_sources(chain):
    patients = {file.path: file.patients for file in chain.audit().files}
    assert (patients["steps/3-weights.safetensors"], patients["steps/3-statistics.safetensors"]) == (36, 12)


def test_a_structure_leaves_every_step_and_no_trace_of_its_name(medcss, site, bundle):
    site.store.add_step(*step("aorta", "spleen", seed=5))
    site.export(bundle, public=True)
    site.store.record_evaluation({2: {"liver": 0.9, "spleen": 0.8}}, patients=5)
    result = medcss("remove", site.store.path, "--structure", "Spleen", "--json").json
    assert (result["steps"], result["shared_with"], result["structures"]) == ([1], [2], ["spleen"])
    assert site.status().structures == {"liver": 1, "aorta": 3} and site.audit().passed
    assert not [name for name, data in contents(site.store.path).items() if b"spleen" in data]
    assert site.store.steps[-1].statistics().moments[0].structures == ("aorta",)


def test_a_renamed_structure_keeps_its_value_and_its_numbers(medcss, site, bundle):
    site.export(bundle, public=True)
    before = site.store.steps[0].statistics().prototypes["liver"].sums
    for old, new in (("liver", "Leber"), ("leber", "hepar")):
        medcss("rename", site.store.path, old, new)
    assert site.status().structures == {"hepar": 1, "spleen": 2} and site.audit().passed
    assert (site.store.steps[0].statistics().prototypes["hepar"].sums == before).all()
    assert not [name for name, data in contents(site.store.path).items() if b"liver" in data or b"eber" in data]
    assert site.export(bundle, public=True).steps[0].structures == ("hepar",)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("rename", "liver", "SPLEEN"), "already a structure"),
        (("rename", "heart", "cor"), "Its structures are: liver, spleen"),
        (("rename", "liver", " "), "printable characters"),
        (("rename", "liver", "Smith^John 12345678"), "the new name"),
        (("remove",), "either --step"),
        (("remove", "--step", 0, "--structure", "liver"), "either --step"),
    ],
)
def test_a_wrong_change_of_mind_changes_nothing(medcss, site, arguments, cause):
    before = contents(site.store.path)
    assert cause in medcss(arguments[0], site.store.path, *arguments[1:], code=1).err
    assert contents(site.store.path) == before


@pytest.mark.parametrize("change", [("rename", "aorta", "artery"), ("remove", "--structure", "aorta")])
def test_an_earlier_bundle_still_restores_a_changed_step(medcss, site, bundle, change):
    site.store.add_step(*step("aorta", "heart", seed=5))
    site.export(bundle)
    medcss(change[0], site.store.path, *change[1:])
    (site.store.path / "steps/2.1-statistics.safetensors").unlink()
    assert receive(site, bundle).steps[-1].outcome == "restored" and site.audit().passed
