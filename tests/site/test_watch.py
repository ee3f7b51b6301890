"""`predict --watch`: whole series only, each once, and again if late slices come."""

import gc
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pydicom
import pytest

from medcss import Volume
from medcss.io.arrivals import Inbox
from medcss.io.dataset import read_dataset
from medcss.phantom import patient
from tests.helpers import linux, overlap
from tests.io.export import write_export
from tests.privacy.synthetic import step
from tests.thresholds import MILLILITRE, Thresholds, bright, scan

PATIENCE_SECONDS = 120
PROGRAM = """
import signal
from medcss.cli.main import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests that run in the background inherit a deaf ear for it.
main()
"""


def series(name):
    """The files of a series that has yet to be sent, from its first slice to its last."""
    folder = write_export(Path("scanner", name), Volume(bright(120), MILLILITRE, "CT"), {}, patient_id=name)
    return sorted(folder.rglob("CT/*"), key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2])


def send(files):
    Path("in").mkdir(exist_ok=True)
    for file in files:
        shutil.copy(file, Path("in", "-".join(file.parts)))


@contextmanager
def watching(site, **options):
    """The results as they come. They end, and so fail the test, if one never does."""
    timer = threading.Timer(PATIENCE_SECONDS, (stop := threading.Event()).set)
    timer.start()
    try:
        yield site.watch("in", "in/out", settle_seconds=0.02, stop=stop, **options)
    finally:
        timer.cancel()


def volumes(prediction):
    return {case.name.split("_")[0]: round(case.volumes_ml["liver"]) for case in prediction.cases}


def test_a_series_waits_for_its_own_files_and_for_no_others(untrained):
    slow, quick = series("slow"), series("quick")
    inbox = Inbox(Path("in"), 10, by_study=False, without=Path("out"))

    def complete(now):
        return {case.patient: len(case.scan.files) for arrival in inbox.look(now) for case in arrival.cases(Path("in"))}

    send([*quick, *slow[:3]])
    assert complete(0) == complete(9) == {}
    send(slow[3:4])
    assert complete(10) == complete(19) == {"quick": 6}
    send(slow[4:])
    assert complete(21) == {"quick": 6} and complete(31) == {"quick": 6, "slow": 6}


def test_a_gap_gives_no_result_and_late_slices_a_new_one(untrained):
    files = series("a")
    send([*files[:2], *files[3:5]])
    with watching(untrained("liver")) as results:
        assert "a slice is missing" in str(next(results).failures) and not list(Path("in/out").glob("*.nii.gz"))
        send(files[2:3])
        assert volumes(next(results)) == {"a": 100}
        send(files[5:])
        assert volumes(next(results)) == {"a": 120} and len(list(Path("in/out").glob("*.nii.gz"))) == 1


def test_bad_cases_do_not_stop_it_and_a_new_step_takes_effect(untrained, monkeypatch):
    site, predict = untrained("liver"), Thresholds.predict
    monkeypatch.setattr(
        Thresholds, "predict", lambda self, image, _: predict(self, image) if image.array.any() else 1 / 0
    )
    send(series("a")), scan("in/blank.nii", 0)
    Path("in/bad.dcm").write_text("no slice"), Path("in/bad2.nii.gz").write_text("no scan")
    with watching(site) as results:
        first = [next(results) for _ in range(4)]
        assert sum(len(done.failures) for done in first) == 3 and {"a": 120} in map(volumes, first)
        site.store.add_step(*step("aorta"))
        scan("in/b.nii", 5)
        assert list(next(results).cases[0].volumes_ml) == ["liver", "aorta"]


def test_a_restart_neither_repeats_nor_loses_a_case(untrained):
    site = untrained("liver")
    send([*series("a"), *series("b")])
    with watching(site, format="rtstruct") as results:
        [first] = next(results).cases
    first.files[0].unlink()  # It was sent on to the planning system.
    with watching(site, format="rtstruct") as results:
        [second] = next(results).cases
        send(series("c"))
        [third] = next(results).cases
    assert {case.name[0] for case in (first, second)} == {"a", "b"} and third.name[0] == "c"
    assert not first.files[0].exists() and Path("in/out/volumes.csv").read_text().count("liver") == 3


def test_no_scan_stays_in_memory(untrained):
    for number in range(12):
        scan(f"in/{number}.nii", 1 + number)
    with watching(untrained("liver")) as results:
        gc.collect()
        before = sum(type(held) is Volume for held in gc.get_objects())
        assert sum(len(next(results).cases) for _ in range(12)) == 12
        assert sum(type(held) is Volume for held in gc.get_objects()) <= before + 1


@pytest.mark.parametrize(
    ("options", "message"), [(("nowhere", "-o", "out"), "no folder"), ((".", "-o", "."), "their own")]
)
def test_folders_that_cannot_be_watched_are_refused(medcss, untrained, options, message):
    untrained("liver")
    assert message in medcss("predict", "site", *options, "--watch", code=1).err


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@linux
@pytest.mark.skipif(not shutil.which("storescp"), reason="dcmtk is not installed")
def test_a_series_that_is_sent_to_storescp_comes_back_as_its_rtstruct(taught, tmp_path):
    image, masks = patient(0)
    scanner, inbox = write_export(tmp_path / "scanner", image, {}), tmp_path / "in"
    inbox.mkdir()
    receive = ("storescp", "--aetitle", "MEDCSS", "--sort-on-study-uid", "study", "--output-directory", inbox)
    medcss = (sys.executable, "-c", PROGRAM)
    options = ("-o", tmp_path / "out", "--format", "rtstruct", "--watch", "--settle", 1, "--json")
    with (
        ThreadPoolExecutor() as pool,
        socket.create_server(("127.0.0.1", 0)) as listener,  # By itself, storescp would listen on every interface.
        running("storescu", "-aec", "MEDCSS", "+sd", "+r", *listener.getsockname(), scanner),
        running(*medcss, "predict", taught.store.path, inbox, *options, stdout=subprocess.PIPE) as watcher,
    ):
        listener.settimeout(PATIENCE_SECONDS)
        with listener.accept()[0] as connection:
            subprocess.run([*receive, "--inetd"], stdin=connection, stdout=connection, check=True)
        [case] = json.loads(pool.submit(watcher.stdout.readline).result(PATIENCE_SECONDS))["cases"]
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(PATIENCE_SECONDS) == 0
    shutil.copy(case["files"][0], scanner)
    [received] = read_dataset(scanner, reviewed=True).cases
    liver = received.load_labels(received.load_image(), ["liver"]).masks["liver"].full()
    np.testing.assert_array_equal(liver, taught.segment(received.load_image()).masks["liver"].full())
    assert overlap(liver, masks["liver"]) > 0.8
