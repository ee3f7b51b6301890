"""A structure's name that identifies a patient is not stored, does not leave, and can be erased."""

import hashlib

import pytest

from medcss import Site
from medcss.errors import ConfigError, DataError, PolicyError
from medcss.io.dataset import read_dataset
from medcss.io.names import Spellings, fold
from medcss.io.style import Style
from medcss.privacy.audit import audit
from medcss.privacy.screening import identifiers_in_name
from medcss.site import exporting
from tests.helpers import edited

from .synthetic import contents, receive, site_with, step

NAME = "GTV Smith 1234567"
IDENTIFYING = [
    *(NAME, "Doe^Jane", "liver MRN 123456", "gtv_19640229", "ct.dcm", "liver 29.02.1964", "Smith.123456", "GTV_ID4711"),
    *("CTV 2021_03_14", "PTV 14-03-2021", "GTV 3/14/21", "GTV 14.03.21", "boost 14Mar2021", "GTV March 14, 2021"),
    *("GTV 943 476 5919", "123-45-6789", "Mrs Smith liver", "jane@clinic.example", "GTV １２３４５６７"),
]
ORDINARY = [
    *("PTV_7000", "PTV 54.25", "T1_T12", "ctx-lh-1002", "label_2035", "CTV_5040cGy", "label_12175", "PTV_5040_1800"),
    *("PTV 70/63/56", "Dose 47.500000[Gy]", "PTV-03", "LN_Neck_IIA_L", "Kidney, left", "MR GTV", "PTV_60Gy_30fx"),
    *("vertebrae_L1", "rib_left_12", "PTV 5 margin 10", "ring 1-2-3", "CTV 2-4-10", "pT2 tumour", "Thyroid_1000"),
]


def test_what_people_type_is_told_from_ordinary_names():
    assert [name for name in IDENTIFYING if not identifiers_in_name(name)] == []
    assert [name for name in ORDINARY if identifiers_in_name(name)] == []


def test_add_refuses_before_it_trains_and_the_alias_that_it_suggests_works(medcss, other, cohorts, tmp_path):
    data = edited(cohorts["test"], tmp_path, lambda listing: listing["labels"].update({"1": NAME}))
    before = contents(other.store.path)
    assert 'aliases = ["GTV *"]' in medcss("add", other.store.path, data, code=1).err
    assert contents(other.store.path) == before
    assert read_dataset(data, styles={"GTV": Style(aliases=["GTV *"])}).structures[0] == "GTV"


def test_a_wildcard_takes_no_name_that_is_known_and_no_other_word():
    styles = {"GTV": Style(aliases=["GTV *"]), "GTV node": Style(), "boost": Style(aliases=["* boost"])}
    spell = Spellings(styles, ["GTV_old"])
    names = ["gtv_Doe^Jane", "GTVn", "gtv-node", "GTV old"]
    assert list(map(spell, names)) == ["GTV", "GTVn", "GTV node", "GTV_old"]
    with pytest.raises(ConfigError, match="both 'GTV' and 'boost'"):
        spell("GTV boost")


def test_init_refuses_one_in_the_config(medcss, tmp_path):
    (tmp_path / "c.toml").write_text(f'[structures."{NAME}"]')
    assert "patient number" in medcss("init", tmp_path / "site", "--config", tmp_path / "c.toml", code=1).err
    assert not (tmp_path / "site").exists()


@pytest.mark.parametrize("public", [False, True])
def test_one_that_is_stored_already_fails_the_audit_and_neither_leaves_nor_enters(
    site, other, bundle, monkeypatch, public
):
    site.store.add_step(*step(NAME))
    before = contents(site.store.path)
    assert [check.name for check in site.audit().checks if not check.passed] == ["identifiers"]
    with pytest.raises(PolicyError, match="remove --step 2"):
        site.export(bundle, public=public)
    assert contents(site.store.path) == before and not bundle.exists()

    monkeypatch.setattr(exporting, "_require_clean", lambda *_: None)
    site.export(bundle, public=public)
    assert [check.name for check in audit(bundle).checks if not check.passed] == ["identifiers"]
    with pytest.raises(DataError, match="patient number"):
        receive(other, bundle)
    assert not other.status().steps
    (other.store.path / "config.toml").write_text('structures.GTV.aliases = ["GTV *"]')
    assert other.import_bundles(bundle).steps[2].structures == ("GTV",)
    assert other.audit().passed and not any(b"Smith" in data for data in contents(other.store.path).values())


@pytest.mark.parametrize("name", [NAME, "GTV Smith", "liver_4711"])
def test_removal_erases_a_name_and_reserves_its_value(tmp_path, name):
    site = site_with(tmp_path / "site", "liver", name, name)
    site.store.record_evaluation({0: {"liver": 0.9}, 1: {name: 0.8}, 2: {name: 0.8}}, patients=3)
    site.remove(2)
    assert site.status().structures == {"liver": 1, name: 2}
    site.remove(1)
    traces = [name, fold(name), hashlib.sha256(fold(name).encode()).hexdigest()[:8]]
    assert not any(trace.encode() in data for trace in traces for data in contents(site.store.path).values())
    assert site.store.index.names == ("liver", "erased_2") and site.audit().passed
    site.store.add_step(*step("aorta"))
    assert site.status().structures == {"liver": 1, "aorta": 3}


@pytest.mark.parametrize("name", ["liver", "Parotid_L", "right_kidney", "vertebrae_T12", "PTV_7000", "Leber"])
def test_plain_anatomy_and_a_name_in_the_config_get_their_value_back(tmp_path, name):
    (tmp_path / "c.toml").write_text("[structures.Leber]")
    site = Site.create(tmp_path / "site", config=tmp_path / "c.toml")
    site.store.add_step(*step(name))
    site.remove(0)
    site.store.add_step(*step("aorta", name))
    assert site.status().structures == {name: 1, "aorta": 2}


def test_a_name_that_an_earlier_removal_left_goes_with_the_next_change(site, bundle):
    index = site.store.index.model_copy(update={"names": ("liver", "spleen", fold(NAME))})
    (site.store.path / "site.json").write_text(index.as_text())
    assert not site.audit().passed
    site.export(bundle)
    assert site.audit().passed and site.store.index.names == ("liver", "spleen", "erased_3")
