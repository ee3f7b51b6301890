"""Faults that the operating system deals to the real command: kills, Ctrl-C, a full disk and a read-only folder."""

import signal
import subprocess
import sys

import pytest

from medcss import Site
from tests.helpers import linux, snapshot

pytestmark = linux

SIGNAL_AT_SYNC = """
import itertools, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.
syncs = itertools.count(1)
os.fsync = lambda file: next(syncs) == {sync} and os.kill(os.getpid(), {signal})
"""
KILL_AT_MASK = """
import os, pathlib
def kill_at_gzip(descriptor):
    file = pathlib.Path(f"/proc/self/fd/{descriptor}")
    if file.is_file() and file.read_bytes().startswith(bytes.fromhex("1f8b")):
        os.kill(os.getpid(), 9)
os.fsync = kill_at_gzip
"""
# A write beyond this limit fails just as one on a full disk does.
SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
# Permissions bind root too, once it has dropped its capabilities.
NO_PRIVILEGES = "import ctypes; ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522, 0), (ctypes.c_int * 6)())"


def command(prelude, *arguments):
    script = f"{prelude}\nfrom medcss.cli.main import main\nmain()"
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_a_predict_killed_while_it_writes_a_mask_leaves_nothing_of_it(taught, cohorts, tmp_path):
    done = command(KILL_AT_MASK, "predict", taught.store.path, cohorts["test"], "-o", tmp_path)
    assert done.returncode == -signal.SIGKILL
    assert {file.name for file in tmp_path.iterdir() if file.stem != ".medcss-outputs"} == {"labels.json"}


@pytest.mark.parametrize(("blow", "code"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_signal_in_mid_removal_leaves_the_old_site_and_no_lock(site, blow, code):
    before, prelude = snapshot(site.store.path), SIGNAL_AT_SYNC.format(sync=1, signal=int(getattr(signal, blow)))
    assert command(prelude, "remove", site.store.path, "--step", 0, "--yes").returncode == code
    assert snapshot(site.store.path) == before
    site.remove(0)


def test_an_import_that_fills_the_disk_says_so_and_changes_nothing(site, tmp_path):
    site.remove(1)
    site.export(bundle := tmp_path / "liver.medcss")
    receiver = Site.create(tmp_path / "receiver").store.path
    before = snapshot(receiver)
    done = command(SMALL_DISK, "import", receiver, bundle)
    assert done.returncode == 1 and "free space" in done.stderr
    assert snapshot(receiver) == before


def test_a_read_only_site_can_be_read_but_says_why_it_cannot_change(site):
    before = snapshot(site.store.path)
    for path in (site.store.path, *site.store.path.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    assert "liver" in command(NO_PRIVILEGES, "status", site.store.path).stdout
    done = command(NO_PRIVILEGES, "remove", site.store.path, "--step", 0, "--yes")
    assert done.returncode == 1 and "permissions" in done.stderr
    assert snapshot(site.store.path) == before
