import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from medcss import Site
from medcss.errors import SiteError
from medcss.memory.prototype import Prototype
from medcss.memory.statistics import Statistics
from tests.helpers import linux
from tests.privacy.synthetic import contents, site_with, step


@pytest.fixture
def store(tmp_path):
    return site_with(tmp_path / "sité with spaces", "liver", "spleen").store


def test_a_step_comes_back_exactly(store):
    record, statistics, weights = step("zygoma", "aorta", method="star")
    weights["encoder.turned"] = np.arange(6, dtype=np.float32).reshape(2, 3).T
    store.add_step(record, statistics, weights)
    stored = Site.open(store.path).store.steps[-1]
    assert (stored.number, stored.record, stored.imported, stored.public) == (2, record, False, False)
    assert list(stored.statistics().prototypes) == ["zygoma", "aorta"]
    assert stored.statistics().background == 123_456_789
    sums = statistics.prototypes["aorta"].sums.astype(np.float32)
    np.testing.assert_array_equal(stored.statistics().prototypes["aorta"].sums, sums, strict=True)
    assert stored.weights().keys() == weights.keys()
    for name, array in stored.weights().items():
        np.testing.assert_array_equal(array, weights[name], strict=True)


def test_moments_come_back_exactly_and_need_no_weights(store):
    record, statistics, weights = step("b", "a", method="moments")
    stored = store.add_step(record, statistics, weights)
    (before,), (after,) = statistics.moments, stored.statistics().moments
    assert (after.structures, bool(stored.weights())) == (("b", "a"), False)
    np.testing.assert_array_equal(after.gram, before.gram.astype(np.float32))
    np.testing.assert_array_equal(after.targets, before.targets.astype(np.float32))


def test_statistics_that_are_not_finite_are_not_stored(store):
    before = contents(store.path)
    with pytest.raises(SiteError, match="not finite"):
        store.add_step(step("aorta")[0], Statistics({"aorta": Prototype(np.full(8, np.nan))}), None)
    assert contents(store.path) == before


def test_numbers_and_values_are_never_given_again(store):
    Site(store).remove(1)
    assert store.add_step(*step("aorta")).number == 2
    assert store.values == {"liver": 1, "aorta": 3}
    store.add_step(*step("Spleen", "LIVER"))
    assert store.values == {"liver": 1, "Spleen": 2, "aorta": 3}


def test_create_refuses_a_folder_with_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SiteError, match="not an empty folder"):
        Site.create(tmp_path)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@linux
def test_a_folder_that_existed_becomes_private(tmp_path):
    tmp_path.chmod(0o777)
    Site.create(tmp_path)
    assert tmp_path.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("part", ["statistics", "weights"])
def test_a_damaged_or_missing_file_is_named(store, part):
    file = store.path / "steps" / f"1-{part}.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(SiteError, match=f"1-{part}.safetensors: damaged"):
        getattr(store.steps[1], part)()
    file.unlink()
    with pytest.raises(SiteError, match=f"1-{part}.safetensors: missing"):
        getattr(store.steps[1], part)()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace('"patients": 12', '"patients": 13'),
        lambda text: text.replace('"patients": 12', '"patients": "many"'),
        lambda text: text.replace('"format": 2,', '"format": 2, "note": "hidden",'),
        lambda text: text.replace('"format": 2,', '"format": 1,'),
        lambda text: text[:200],
        lambda text: "[" * 100_000,
        lambda text: "[]",
    ],
)
def test_a_damaged_index_is_named(store, damage):
    file = store.path / "site.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(SiteError, match=r"site\.json: damaged"):
        Site.open(store.path)


def test_a_newer_format_is_refused(store):
    (store.path / "site.json").write_text(json.dumps({"format": 3, "anything": "else"}))
    with pytest.raises(SiteError, match=r"format 3.*Upgrade"):
        Site.open(store.path)


def test_a_second_writer_is_refused_until_the_first_is_dead(store):
    code = "import sys, medcss\nwith medcss.Site.open(sys.argv[1]).store.writing(): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, store.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(SiteError, match="another medcss"):
            store.add_step(*step("aorta"))
        writer.kill()
    assert store.add_step(*step("aorta")).number == 2


def test_a_second_writer_in_the_same_process_is_refused(store):
    with store.writing(), pytest.raises(SiteError, match="another medcss"):
        Site.open(store.path).remove(0)


def test_a_writer_sees_what_others_wrote_since_it_opened(store):
    Site.open(store.path).store.add_step(*step("aorta"))
    store.add_step(*step("colon"))
    assert list(store.values) == ["liver", "spleen", "aorta", "colon"]


def test_a_read_only_site_fails_before_any_work(store, monkeypatch):
    def deny(**_):  # permissions do not bind root, who runs most containers
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", deny)
    with pytest.raises(SiteError, match="cannot be written"), store.writing():
        pytest.fail("the work began")


def test_the_sweep_takes_erased_steps_and_spares_files_that_medcss_did_not_write(store):
    Site(store).remove(1)
    for name in ("steps/1-weights.safetensors", "steps/mine.safetensors", "notes.part"):
        (store.path / name).write_text("x")
    with store.writing():
        left = {name for name, data in contents(store.path).items() if data == b"x"}
    assert left == {"steps/mine.safetensors", "notes.part"}


@pytest.mark.parametrize("since", ["add", "public export"])
def test_an_older_index_costs_no_newer_file(medcss, store, tmp_path, since):
    index, site = store.path / "site.json", Site(store)
    older = index.read_bytes()
    store.add_step(*step("aorta")) if since == "add" else site.export(tmp_path / "a.medcss", public=True)
    newer = index.read_bytes()
    index.write_bytes(older)
    before = contents(store.path)
    for change in (
        lambda: store.record_evaluation({0: {"liver": 0.9}}, 3),
        lambda: store.add_step(*step("colon")),
        lambda: site.remove(0),
        lambda: site.export(tmp_path / "b.medcss", public=True),
    ):
        with pytest.raises(SiteError, match="older than the files beside it"):
            change()
    assert contents(store.path) == before
    assert "older than" in medcss("status", store.path).err
    assert "older than" in medcss("audit", store.path, code=1).out
    index.write_bytes(newer)
    assert site.audit().passed
    index.write_bytes(older)
    for file in store.path.glob("steps/2-*" if since == "add" else "steps/*-noisy*"):
        file.rename(tmp_path / file.name)
    assert store.add_step(*step("colon")).number == 2 and site.audit().passed


def test_the_draft_of_a_killed_add_does_not_condemn_the_steps_that_an_older_index_lacks(store):
    older = (store.path / "site.json").read_bytes()
    store.add_step(*step("aorta"))
    following = store.index.with_step(step("colon")[0], {"statistics": b"x"})
    (store.path / store.index.draft).write_text(following.as_text())
    (store.path / "site.json").write_bytes(older)
    with pytest.raises(SiteError, match="older than"), store.writing():
        pass
    assert len(list(store.path.glob("steps/2-*"))) == 2


def test_a_missing_index_is_no_reason_to_run_init(store):
    (store.path / "site.json").unlink()
    with pytest.raises(SiteError, match=r"missing\. .* restore all of it"):
        Site.open(store.path)


@linux
def test_each_file_and_its_name_are_on_the_disk_before_the_commit_and_erasure_after_it(store, monkeypatch):
    def state(descriptor):
        folder = Path(f"/proc/self/fd/{descriptor}").resolve()
        if folder.is_dir():
            synced.append((folder.name, len(list(store.path.glob("steps/*"))), len(Site.open(store.path).store.steps)))

    synced = []
    monkeypatch.setattr("os.fsync", state)
    store.add_step(*step("aorta"))
    assert synced[-2:] == [("steps", 6, 2), (store.path.name, 6, 3)]
    Site(store).remove(2)
    assert (store.path.name, 6, 2) in synced[-3:] and synced[-1] == ("steps", 4, 2)


def test_an_open_site_sees_what_others_changed(store):
    site, other = Site(store), Site.open(store.path)
    other.store.add_step(*step("aorta"))
    other.remove(0)
    config = store.path / "config.toml"
    config.write_text(config.read_text().replace('"branch"', '"moments"'))
    assert (site.status().structures, site.status().method) == ({"spleen": 2, "aorta": 3}, "moments")


def test_scores_of_a_step_erased_meanwhile_are_not_recorded(store):
    Site.open(store.path).remove(1)
    store.record_evaluation({0: {"liver": 0.9}, 1: {"liver": 0.9, "spleen": 0.8}}, patients=5)
    evaluation = Site.open(store.path).store.evaluation
    assert (evaluation.dice, evaluation.patients) == ({0: {"liver": 0.9}}, 5)
