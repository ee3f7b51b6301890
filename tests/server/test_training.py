"""Submit and Train, through MONAI Label's own client and a real server."""

import os
import re
import shutil
import signal
from pathlib import Path

import nibabel
import numpy as np
import pytest

from medcss import Site
from medcss.io.formats.nrrd import Segment
from medcss.phantom import patient
from medcss.server.errors import RequestError
from medcss.server.submission import Submission
from medcss.server.training import _chosen_structures
from tests.helpers import linux, overlap, voxels
from tests.server.conftest import finished, refusal, submit, wait_until, write_label, write_scan

MARKER = "ZEBRA-QUOKKA"


def marked_scan(folder, seed):
    """With the marker in its name, its header and its voxels, and too large for Starlette to keep in memory."""
    image, _ = patient(seed)
    array = np.asfortranarray(image.array[0])
    array[:6, 0, 0] = np.frombuffer(MARKER.encode(), "<i2")
    file = nibabel.Nifti1Image(array, image.affine)
    file.header["descrip"] = MARKER
    (path := folder / f"{MARKER}.nii").write_bytes(file.to_bytes() + MARKER.encode() * 200_000)
    return str(path)


def test_the_loop_of_segment_correct_and_train_leaves_nothing_of_a_patient(serve, site, tmp_path):
    server = serve(site.store.path)
    client, scan = server.client(MARKER), marked_scan(tmp_path, 70)
    assert "Submit one first" in refusal(client.train_start, "medcss", {})
    before = voxels(client.infer("medcss", MARKER, {}, session_id=client.create_session(scan)["session_id"])[0])
    client.upload_image(scan, MARKER)
    label, params = write_label(tmp_path / f"{MARKER}-label.nii", 70, ["liver", "spine", "stomach"])
    client.save_label(MARKER, label, params=params)
    submit(client, tmp_path, 71, ["spine"], image_id=MARKER)  # Another patient under the same name replaces nothing.
    refusal(client.infer, MARKER, MARKER, {})
    server.request("PUT", f"/datastore/?image={MARKER}", MARKER, {"Content-Type": "multipart/form-data; boundary=b"})

    options = client.info()["trainers"]["medcss"]["config"] | {"structures": "spine"}
    assert "Choose from: liver, spine, stomach" in refusal(
        client.train_start, "medcss", options | {"structures": "spleen"}
    )
    assert client.train_start("medcss", options | {"iterations": 1_000_000})["status"] == "RUNNING"
    assert "being trained" in refusal(client.train_start, "medcss", options)
    wait_until(lambda: "Training" in client.train_status()["details"])
    np.testing.assert_array_equal(voxels(client.infer("medcss", "", {}, file=scan)[0]), before)
    assert client.train_status(check_if_running=True)
    assert client.train_stop()["status"] == "STOPPED"
    assert len(site.status().steps) == 2 and client.info()["datastore"]["completed"] == 2

    client.train_start("medcss", options | {"iterations": 40, "structures": "liver,spine"})
    status = finished(client)
    assert (
        status["status"] == "DONE"
        and "learned liver, spine from 2 scan(s). 1 label(s) still wait" in status["details"][-1]
    )
    assert [held["drawn"] for held in client.datastore()["scans"]] == [["stomach"]]
    mask, report = client.infer("medcss", "new", {}, file=write_scan(tmp_path / "new.nii", 72))
    for name in ("liver", "spine"):
        assert overlap(voxels(mask) == report["label_names"][name], patient(72)[1][name]) > 0.7
    np.testing.assert_array_equal(voxels(mask), site.segment(patient(72)[0]).label_map)

    server.signal(signal.SIGTERM)
    assert server.wait() == 0 and "1 submitted label(s) were dropped" in server.log
    assert MARKER not in server.log and "Traceback" not in server.log and site.audit().passed
    for file in (*server.folder.rglob("*"), *server.site.rglob("*")):
        assert MARKER not in file.name and (file.is_dir() or MARKER.encode() not in file.read_bytes())


def test_uploads_open_no_file_for_writing(serve, tmp_path):
    """A spooled upload has no name and is gone afterwards, so only the system calls show it."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = tmp_path / "trace"
    tracing = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=open,openat,creat", f"--output={trace}"]
    server = serve(Site.create(tmp_path / "site").store.path, wrapper=tracing)
    client, scan = server.client(), marked_scan(tmp_path, 70)
    client.create_session(scan)
    client.upload_image(scan, MARKER)
    label, params = write_label(tmp_path / "label.nii.gz", 70, ["spine"])
    assert client.save_label(MARKER, label, params=params)["drawn"] == ["spine"]
    server.signal(signal.SIGTERM)
    server.wait()
    calls = trace.read_text()
    assert "site.json" in calls and MARKER not in calls
    assert re.findall(r".*(?:O_WRONLY|O_RDWR|creat\().*", calls) == []


@linux
def test_labels_outlast_the_cap_a_failed_training_and_one_ctrl_c(serve, tmp_path):
    site = Site.create(tmp_path / "site")
    size = Path(write_scan(tmp_path / "scan.nii.gz", 80)).stat().st_size
    server = serve(site.store.path, "--memory", 2.5 * size / 1e6)
    client = server.client()
    assert client.info()["models"] == {} and "no structure yet" in refusal(
        client.infer, "medcss", "", {}, file=str(tmp_path / "scan.nii.gz")
    )
    submit(client, tmp_path, 80, ["liver"])
    submit(client, tmp_path, 81, ["liver"])
    assert re.search("507.*2 untrained label.*Press Train", refusal(submit, client, tmp_path, 82, ["liver"]))

    client.train_start("medcss", {"seed": -1})
    assert finished(client)["status"] == "ERROR" and "-1 is out of range" in client.info()["description"]
    client.train_start("medcss", {})
    children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children")
    wait_until(children.read_text)
    os.kill(int(children.read_text()), signal.SIGKILL)  # as the system does when memory runs out
    assert re.search("ended unexpectedly.* 2 label.* still wait", finished(client)["details"][-1])

    server.signal(signal.SIGINT)
    server.wait_for("2 submitted label(s) are not trained yet")
    assert server.request("DELETE", "/datastore/?scan=1")[1]["completed"] == 1
    assert submit(client, tmp_path, 82, ["liver"])["datastore"]["completed"] == 2
    for number in (2, 3):
        server.request("DELETE", f"/datastore/?scan={number}")
    server.signal(signal.SIGINT)
    assert server.wait() == 0 and "dropped" not in server.log


def test_a_label_that_only_erases_is_trained_on_if_a_decoder_can_learn_from_it():
    erased = Submission(None, (Segment("liver", 0, 1), Segment("cyst", 0, 2)), frozenset({"liver", "cyst"}), ())
    assert _chosen_structures([(None, erased)], "", str, erasable={"liver"}) == ("liver",)
    with pytest.raises(RequestError, match="only what is absent"):
        _chosen_structures([(None, erased)], "", str, erasable=())
