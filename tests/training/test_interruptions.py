"""An interrupted `add` resumes."""

import subprocess
import sys

import pytest

from medcss import Site
from medcss.training import checkpoint
from tests.helpers import new_site, snapshot

SMALL = "[plan]\nbatch = 2\npatch = 16\npixel_mm = 8\n"


def stop_at(share):
    def progress(activity, done):
        if activity == "Training" and done >= share:
            raise KeyboardInterrupt

    return progress


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(checkpoint, "EVERY_SECONDS", 0)


@pytest.mark.parametrize("method", ["branch", "star", "pmcd"])
def test_the_same_add_resumes_and_ends_with_the_same_weights(cohorts, tmp_path, always_due, method):
    site, data = new_site(tmp_path / "site", method, SMALL), cohorts["test"]
    site.add(data, "liver,spine", iterations=2)
    site.add(data, "stomach", iterations=8)
    whole = site.store.steps[-1].read("weights"), site.store.steps[-1].read("statistics")
    site.remove(1)
    with pytest.raises(KeyboardInterrupt):
        site.add(data, "stomach", iterations=8, progress=stop_at(0.5))
    audit = Site.open(site.store.path).audit()
    assert audit.passed and len(audit.steps) == 1
    assert any(file.path == "checkpoint.safetensors" and file.tensors for file in audit.files)
    shares = []
    site.add(data, "stomach", iterations=8, progress=lambda what, done: what == "Training" and shares.append(done))
    assert shares == [0.5, 0.625, 0.75, 0.875]
    assert (site.store.steps[-1].read("weights"), site.store.steps[-1].read("statistics")) == whole
    assert not (site.store.path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("change", ["patients", "seed", "a flipped bit"])
def test_a_checkpoint_that_does_not_fit_is_not_resumed(cohorts, tmp_path, always_due, caplog, change):
    site = new_site(tmp_path / "site", "star", SMALL)
    with pytest.raises(KeyboardInterrupt):
        site.add(cohorts["test"], "liver", iterations=2, progress=stop_at(0.5))
    if change == "a flipped bit":
        data = bytearray((file := site.store.path / "checkpoint.safetensors").read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    site.add(cohorts["c" if change == "patients" else "test"], "liver", iterations=2, seed=int(change == "seed"))
    assert "starts afresh" in caplog.text and "resuming" not in caplog.text


def test_a_killed_add_leaves_the_old_site_and_no_lock(site, cohorts):
    before = snapshot(site.store.path)
    script = "import os, sys, medcss\n"
    script += "def die(activity, done): activity == 'Training' and os._exit(9)\n"
    script += "medcss.Site.open(sys.argv[1]).add(sys.argv[2], 'spine', progress=die)"
    assert subprocess.run([sys.executable, "-c", script, site.store.path, cohorts["test"]], check=False).returncode == 9
    assert snapshot(site.store.path) == before
    site.remove(0)
