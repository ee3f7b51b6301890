import os
import shutil

import numpy as np
import pytest
import typer

from medcss import Site
from medcss.errors import BundleError, SiteError
from medcss.privacy.keys import own_identity

from .synthetic import contents, receive, site_with, step


def outcomes(result):
    return [received.outcome for received in result.steps]


def test_a_bundle_travels_between_two_users(medcss, become, site, other, bundle):
    bob, alice = become("bob"), become("alice")
    assert medcss("key").out.strip() == alice
    assert medcss("export", site.store.path, "-o", bundle, "--for", bob, "--json").json["recipient"] == bob
    assert b"liver" not in bundle.read_bytes()
    become("bob")
    assert "spleen" in medcss("import", other.store.path, bundle, "--from", alice).out
    for sent, got in zip(site.store.steps, Site.open(other.store.path).store.steps, strict=True):
        assert (got.record, got.read("statistics")) == (sent.record.for_bundle(), sent.read("statistics"))
        assert got.imported and not (got.weights() or got.record.decoders or got.record.dice)


def test_a_sender_must_be_trusted_beforehand(medcss, become, site, other, bundle):
    bob, carol, alice = become("bob"), become("carol"), become("alice")
    site.export(bundle, recipient=bob)
    become("bob")
    for flags in ((), ("--from", carol)):
        message = medcss("import", other.store.path, bundle, *flags, code=1).err
        assert "not one that you trust" in message and alice not in message


def test_only_the_recipient_can_read_it(become, site, other, bundle):
    alice = become("alice")
    site.export(bundle)
    become("bob")
    with pytest.raises(BundleError, match="not yours"):
        receive(other, bundle, sender=alice)


def test_a_mistyped_key_is_refused(medcss, become, site, bundle):
    key = become("alice")
    for typed in (key[:-1], key[:20] + ("a" if key[20] != "a" else "b") + key[21:], "", "schlüssel"):
        assert "mistyped" in medcss("export", site.store.path, "-o", bundle, "--for", typed, code=1).err
    assert not bundle.exists()


def test_the_secret_key_is_private_and_never_replaced(medcss, become, tmp_path):
    become("alice")
    file = tmp_path / "homes" / "alice" / "secret.key"
    assert os.name == "nt" or file.stat().st_mode & 0o077 == 0
    file.write_text("damaged")
    assert "not a medcss secret key" in medcss("key", code=1).err
    assert file.read_text() == "damaged"


def test_a_lost_key_is_not_replaced_until_the_user_says_so(medcss, become, site, other, bundle, tmp_path):
    old, home = become("alice"), tmp_path / "homes" / "alice"
    site.export(bundle)
    (home / "secret.key").unlink()
    assert "secret key is missing" in medcss("key", code=1).err
    assert (
        "secret key is missing"
        in medcss("export", site_with(tmp_path / "new", "a").store.path, "-o", bundle, code=1).err
    )
    shutil.rmtree(home)
    assert "last bundle was signed by" in medcss("export", site.store.path, "-o", bundle, code=1).err
    assert "restore" in medcss("import", other.store.path, bundle, "--from", old, code=1).err
    assert not home.exists()
    assert "made a new secret key" in medcss("key").err
    assert "signed by another key" in medcss("export", site.store.path, "-o", bundle).err


def test_the_key_leaves_the_roaming_profile(become, tmp_path, monkeypatch):
    key = become("roaming")
    monkeypatch.delenv("MEDCSS_HOME")
    monkeypatch.setattr(
        typer, "get_app_dir", lambda _, roaming: tmp_path / "homes" / ("roaming" if roaming else "local")
    )
    assert own_identity().public == key
    assert [file.parent.name for file in tmp_path.rglob("secret.key")] == ["local"]


@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_one_bundle_needs_no_list(site, other, bundle, kind):
    site.export(bundle)
    assert outcomes(other.import_bundles(kind(bundle))) == ["added", "added"]


def test_an_imported_step_shows_nothing_that_was_measured_on_the_senders_weights(medcss, other, bundle, tmp_path):
    sender, (record, *parts) = site_with(tmp_path / "sender"), step("liver")
    leakage = (*record.leakage, record.leakage[0].model_copy(update={"target": "weights"}))
    sender.store.add_step(record.model_copy(update={"leakage": leakage}), *parts)
    sender.export(bundle)
    receive(other, bundle)
    assert "0.812" in medcss("status", sender.store.path).out
    assert "0.812" not in medcss("status", other.store.path).out + medcss("status", other.store.path, "--json").out
    assert [found.target for found in other.audit().steps[0].leakage] == ["prototypes"]
    assert other.audit().not_tested[0].endswith("from its moments.")


def test_no_step_is_counted_twice(site, other, bundle):
    site.export(bundle)
    assert outcomes(receive(other, bundle, bundle)) == ["added", "added", "already here", "already here"]
    site.store.add_step(*step("aorta"))
    site.export(bundle)
    assert outcomes(receive(other, bundle)) == ["already here", "already here", "added"]
    before = contents(site.store.path)
    assert outcomes(receive(site, bundle)) == ["already here"] * 3
    assert contents(site.store.path) == before


def test_imported_steps_are_not_passed_on(site, other, bundle):
    site.export(bundle)
    receive(other, bundle)
    with pytest.raises(SiteError, match="not passed on"):
        other.export(bundle)
    other.store.add_step(*step("aorta"))
    sent = other.export(bundle)
    assert ([s.structures for s in sent.steps], list(sent.withheld)) == ([("aorta",)], [0, 1])


def test_structures_take_the_receivers_spelling(site, bundle, tmp_path):
    site.export(bundle)
    (tmp_path / "names.toml").write_text('[structures.Milz]\naliases = ["spleen"]')
    other = Site.create(tmp_path / "other", config=tmp_path / "names.toml")
    other.store.add_step(*step("LIVER"))
    receive(other, bundle)
    assert other.store.values == {"LIVER": 1, "Milz": 2}
    statistics, original = other.store.steps[2].statistics(), site.store.steps[1].statistics()
    assert statistics.moments[0].structures == ("Milz",)
    np.testing.assert_array_equal(statistics.prototypes["Milz"].sums, original.prototypes["spleen"].sums)
    assert other.audit().passed


def test_one_refused_bundle_stops_them_all(site, other, bundle, tmp_path):
    site.export(bundle)
    before = contents(other.store.path)
    with pytest.raises(BundleError, match="no such file"):
        receive(other, bundle, tmp_path / "absent.medcss")
    with pytest.raises(BundleError, match="another encoder"):
        receive(other, bundle, encoder="f" * 64)
    assert contents(other.store.path) == before and not other.store.steps


def test_a_site_that_trains_its_encoder_takes_no_foreign_steps(site, bundle, tmp_path):
    site.export(bundle)
    with pytest.raises(BundleError, match="star site trains its encoder"):
        receive(site_with(tmp_path / "star", method="star"), bundle)


@pytest.mark.parametrize("method", ["branch", "star", "pmcd"])
def test_a_bundle_restores_its_own_sites_statistics(tmp_path, bundle, method):
    site = site_with(tmp_path / "site", "liver", "spleen", "aorta", method=method)
    site.export(bundle)
    steps = site.store.path / "steps"
    before = contents(steps)
    (steps / "0-statistics.safetensors").unlink()
    (steps / "2-statistics.safetensors").write_text("damaged")
    assert outcomes(receive(site, bundle)) == ["restored", "already here", "restored"]
    assert contents(steps) == before and site.audit().passed


@pytest.mark.parametrize("method", ["branch", "star"])
def test_a_star_bundle_needs_the_matching_weights(tmp_path, bundle, method):
    site_with(tmp_path / "site", "liver", method="star").export(bundle)
    with pytest.raises(BundleError, match="weights that this site does not have"):
        receive(site_with(tmp_path / "other", "liver", method=method), bundle)


def test_export_neither_replaces_other_files_nor_writes_into_the_site(medcss, site, tmp_path):
    (tmp_path / "scan.nii").write_text("precious")
    before = contents(tmp_path)
    for target in (tmp_path / "scan.nii", tmp_path / "scan.nii" / "x", tmp_path):
        assert str(target) in medcss("export", site.store.path, "-o", target, code=1).err
    assert "inside the site" in medcss("export", site.store.path, "-o", site.store.path / "x.medcss", code=1).err
    assert contents(tmp_path) == before
