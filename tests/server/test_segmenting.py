"""Masks, through MONAI Label's own client and a real server."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from medcss.io.formats import nrrd
from medcss.phantom import patient
from medcss.server.inference import renumbered
from tests.helpers import voxels
from tests.server.conftest import refusal, submit, write_label, write_scan

AS_SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
LABELS = {"liver": 1, "right_kidney": 2, "left_kidney": 3}


def part(name, content, filename="scan.nii"):
    return (
        f'--b\r\nContent-Disposition: form-data; name="{name}"; filename="{filename}"\r\n\r\n'.encode()
        + content
        + b"\r\n"
    )


def test_info_has_what_slicer_reads(server):
    client = server.client()
    info = client.info()
    assert not client.auth_enabled() and not info.get("config")
    assert info["labels"] == list(LABELS) and info["models"]["medcss"]["labels"] == LABELS
    assert info["models"]["medcss"]["type"] == "segmentation" and "minutes" in info["trainers"]["medcss"]["config"]
    assert client.train_status(check_if_running=True) is False


def test_the_served_mask_is_predicts_however_the_scan_comes(server, taught, tmp_path):
    scan, client = write_scan(tmp_path / "Müller, J.nii.gz", 0), server.client()
    [case] = taught.predict(scan, tmp_path / "masks").cases
    expected = SimpleITK.ReadImage(case.files[0])
    assert set(np.unique(voxels(case.files[0]))) == {0, 1, 2, 3}

    file, report = client.infer("medcss", "any", {}, file=scan)
    np.testing.assert_array_equal(voxels(file), voxels(case.files[0]))
    assert report["label_names"] == LABELS and report["volumes_ml"] == pytest.approx(case.volumes_ml)

    SimpleITK.WriteImage(SimpleITK.ReadImage(scan), other_format := str(tmp_path / "scan.nrrd"), useCompression=True)
    session = client.create_session(other_format)["session_id"]
    client.upload_image(scan, "2: Abdomen 5mm/../é")
    for image_id, session_id in (("unknown", session), ("2: Abdomen 5mm/../é", None)):
        served = SimpleITK.ReadImage(client.infer("medcss", image_id, dict(AS_SLICER), session_id=session_id)[0])
        assert served.GetPixelID() == SimpleITK.sitkUInt8 and served.IsSameImageGeometryAs(expected)
        np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(served), SimpleITK.GetArrayFromImage(expected))

    assert client.get_session(session)
    client.remove_session(session)
    assert client.get_session(session) == {}  # On this, Slicer sends the scan again.


def test_slicer_set_to_seg_nrrd_gets_and_submits_named_segments(server, tmp_path):
    client, scan = server.client("layers"), str(tmp_path / "scan.seg.nrrd")
    SimpleITK.WriteImage(SimpleITK.ReadImage(write_scan(tmp_path / "scan.nii", 60)), scan)
    client.upload_image(scan, "CT")
    mask, _ = client.infer("medcss", "CT", dict(AS_SLICER))
    assert mask.endswith(".seg.nrrd") and [s.name for s in nrrd.read_segments(Path(mask))] == list(LABELS)
    # A person who submits it unchanged has approved it.
    assert client.save_label("CT", mask, params={"label_info": [{"name": "other"}]})["drawn"] == list(LABELS)


def test_values_close_the_gap_of_a_removed_structure(taught):
    result = taught.predictor().segment(patient(0)[0], "liver,left_kidney")
    served = renumbered(result)
    assert served.values == {"liver": 1, "left_kidney": 2} and (result.label_map == 3).any()
    np.testing.assert_array_equal(served.label_map, np.minimum(result.label_map, 2))


def test_eight_clients_that_use_one_name_each_get_their_own_mask_despite_broken_ones(server, taught, tmp_path):
    scans = [write_scan(tmp_path / f"{seed}.nii", seed) for seed in range(50, 58)]
    clients, body = [server.client(f"user-{n}") for n in range(8)], part("file", Path(scans[0]).read_bytes()) + b"--b--"
    head = f"POST /infer/medcss HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM['Content-Type']}\r\n"

    def segment(client):
        with socket.create_connection(server.address) as dropped:
            sent = body if client is clients[0] else body[: len(body) // 2]
            dropped.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + sent)
        assert server.request("POST", "/infer/medcss", body[:-9], FORM)[0] == 400
        return voxels(client.infer("medcss", "CT", {})[0])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda client, scan: client.upload_image(scan, "CT"), clients, scans))
        masks = list(threads.map(segment, clients))
    assert len({mask.tobytes() for mask in masks}) == 8
    for seed, mask in enumerate(masks, start=50):
        np.testing.assert_array_equal(mask, taught.segment(patient(seed)[0]).label_map)
    assert "does not hold this scan" in refusal(server.client("stranger").infer, "medcss", "CT", {})
    assert "failed" not in server.log


def test_a_refused_scan_does_not_leave_its_name_to_the_patient_before(server, tmp_path):
    client = server.client("refused")
    client.upload_image(write_scan(tmp_path / "first.nii", 61), "CT")
    (broken := tmp_path / "second.nii").write_bytes((tmp_path / "first.nii").read_bytes()[:5000])
    assert "truncated" in refusal(client.upload_image, str(broken), "CT")
    assert "does not hold this scan" in refusal(client.infer, "medcss", "CT", {})


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (b"{}", {"Content-Type": "application/json"}, 400, "no boundary"),
        (b"nonsense", FORM, 400, "multipart"),
        (part("file", b"1") * 2 + b"--b--", FORM, 400, "a scan is one file"),
        (b"".join(part(n, b"") for n in range(99)) + b"--b--", FORM, 400, "more than 16 parts"),
        (part("file", b"", "x" * 20_000) + b"--b--", FORM, 400, "multipart"),
        (part("params", b"[" * 100_000) + b"--b--", FORM, 400, "params: Invalid JSON"),
        (part("params", b'{"result_extension": "/x"}') + b"--b--", FORM, 400, "params.result_extension"),
        (part("file", b"DICM", "scan.dcm") + b"--b--", FORM, 422, ".nii.gz"),
        (part("file", b"") + b"--b--", FORM, 422, "not NIfTI"),
        (part("file", bytes(3_000_000)) + b"--b--", FORM, 413, "larger than 3 MB"),
        ([part("file", bytes(3_000_000))], FORM, 413, "larger than 3 MB"),  # chunked, so of no declared length
        (None, {}, 404, "does not hold this scan"),
    ],
    ids=range(12),
)
def test_a_malformed_request_gets_a_clear_error(server, body, headers, status, message):
    code, reply = server.request("POST", "/infer/medcss", body, headers)
    assert code == status and message in reply["detail"]


def test_an_empty_segment_is_absent_only_if_a_person_erased_it(server, tmp_path):
    client, names = server.client("eraser"), ["liver", "Left Kidney", "spleen"]  # The phantom has only the first.
    first = submit(client, tmp_path, 62, names)
    assert (first["drawn"], first["absent"], first["unlabelled"]) == (["liver"], [], ["left_kidney", "spleen"])

    session = client.create_session(write_scan(tmp_path / "uncompressed.nii", 62))["session_id"]
    client.infer("medcss", "", {}, session_id=session)
    afresh = submit(client, tmp_path, 62, ["spine", "Liver"])
    assert (afresh["drawn"], afresh["absent"], afresh["unlabelled"]) == (["spine"], [], ["liver"])

    client.infer("medcss", "", {}, session_id=session)
    second = submit(client, tmp_path, 62, names)
    assert (second["drawn"], second["absent"], second["unlabelled"]) == (["liver"], ["left_kidney"], ["spleen"])
    assert second["scan"] == first["scan"] and second["replaced"] and not first["replaced"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["liver"], "none for the value(s) 2"),
        (["liver", "Liver"], "both 'liver'"),
        (["liver", "Segment_2"], "does not say which structure"),
        (["liver", "GTV MRN 4711"], "patient number"),
        (["liver", "a\x1b[2Jb"], "printable"),
    ],
)
def test_a_label_with_unusable_names_is_refused_at_once(server, tmp_path, names, message):
    client = server.client("names")
    client.upload_image(write_scan(tmp_path / "scan.nii", 63), "CT")
    label, _ = write_label(tmp_path / "label.nii", 63, ["liver", "spine"])
    assert message in refusal(client.save_label, "CT", label, params={"label_info": [{"name": n} for n in names]})
    assert "4711" not in server.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Sec-Fetch-Site": "none"}, 200),
        ({"Host": "rebound.example"}, 421),
        ({"Host": "127.0.0.1.rebound.example"}, 421),
        ({"Host": "localhost@rebound.example"}, 421),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_a_web_page_cannot_drive_it(server, headers, status):
    assert server.request("GET", "/info/", headers=headers)[0] == status
    assert server.request("POST", "/train/medcss", b"[", headers)[0] == (400 if status == 200 else status)
