"""Nothing of a patient is in any byte that medcss leaves behind."""

import hashlib
import tempfile

import numpy as np
import pydicom
import pytest

from medcss.phantom import patient
from medcss.privacy.bundle import unpack, verify
from medcss.privacy.keys import own_identity
from tests.helpers import new_site, snapshot
from tests.io.export import write_export

NAME, ID = "Zzyzx^Quorra", "MRN-7741905"
PATTERN = np.array([311, -77, 902, 145, -403, 618, 29, 733], np.int16)


def traces(export):
    """Every form in which a name, an ID, a UID, a date or the planted pixels might have been stored."""
    first = min(export.glob("0/CT/*"))
    tags = pydicom.dcmread(first)
    texts = ["Zzyzx", "Quorra", ID, tags.StudyInstanceUID, tags.PatientBirthDate, export.name]
    texts += [hashlib.sha256(data).hexdigest()[:16] for data in (f"{ID}0".encode(), first.read_bytes())]
    found = [text.encode(encoding) for text in texts for encoding in ("utf-8", "utf-16-le")]
    for values in (PATTERN, PATTERN + 1024, np.arcsinh((PATTERN - 40) / 100)):
        types = ("<f2", "<f4", "<f8") if values.dtype.kind == "f" else ("<i2", "<f2", "<f4", "<f8")
        found += [row.astype(kind).tobytes() for row in (values, values[::-1]) for kind in types]
    return found


@pytest.mark.parametrize("method", ["branch", "star"])
def test_a_planted_name_and_pixel_pattern_are_nowhere(medcss, tmp_path, monkeypatch, method):
    export, left = tmp_path / "export-of-quorra", tmp_path / "left"
    for number in range(3):
        image, masks = patient(number)
        image.array[0, 44:52, 30:38, 13:17] = PATTERN[:, None, None]
        image.array[0, 36, 24:32, 13] = image.array[0, 36, 36, 8:16] = PATTERN
        write_export(
            export / str(number), image, {"liver": masks["liver"]}, patient_id=f"{ID}{number}", patient_name=NAME
        )
    wanted = traces(export)
    assert sum(any(trace in data for data in snapshot(export).values()) for trace in wanted) >= 5
    for folder in ("tmp", "home", "cwd"):
        (left / folder).mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(left / "tmp"))
    monkeypatch.setenv("MEDCSS_HOME", str(left / "home"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.chdir(left / "cwd")

    site = new_site(left / "site", method).store.path
    (site / "policy.toml").write_text("min_patients = 3")
    medcss("add", site, export, "--iterations", 3)
    medcss("evaluate", site, export)
    medcss("predict", site, export, "-o", tmp_path / "masks", "--format", "rtstruct")
    medcss("export", site, "-o", left / "site.medcss")
    medcss("audit", site, "-o", left / "audit.html")

    parcels = unpack(verify(left / "site.medcss", [own_identity().public]), own_identity())
    stored = [*snapshot(left).values(), *(p.data + p.record.model_dump_json().encode() for p in parcels)]
    stored.append(" ".join(map(str, snapshot(left))).encode())
    assert [trace for trace in wanted if any(trace in data for data in stored)] == []
    assert not snapshot(left / "tmp") and not snapshot(left / "cwd")
