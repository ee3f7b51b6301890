"""The manual's commands and Python run as they are written, but for a shorter budget."""

import re
import shlex
from pathlib import Path

import pytest

from medcss.config import Config
from medcss.phantom import patient
from medcss.records import Record
from tests.helpers import write_separate
from tests.io.export import write_export

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (place := tmp_path / "Hôpital général").mkdir()
    monkeypatch.chdir(place)
    return place


def export(folder, seeds, names):
    for seed in seeds:
        image, masks = patient(seed)
        write_export(folder / str(seed), image, {name: masks[name] for name in names}, patient_id=f"P{seed}")


@pytest.mark.parametrize(("page", "first_cohort"), [("README.md", 11), ("docs/tutorial.md", 2)])
def test_commands(medcss, folder, page, first_cohort):
    export(folder / "export", range(first_cohort), ["liver"])
    export(folder / "export-2", [20, 21], ["right_kidney", "left_kidney"])
    export(folder / "test", [30], ["liver", "left_kidney"])
    export(folder / "corrected", [32], ["liver"])
    for name in ("new-patient", "new-patients"):
        export(folder / name, [31], [])
    commands = [line for line in blocks(page, "sh").splitlines() if line.startswith("medcss ")]
    assert len(commands) >= 6
    for command in commands:
        medcss(*shlex.split(command.replace("--minutes 3", "--iterations 2"), comments=True)[1:])
    assert list((folder / "contours").glob("*.rtstruct.dcm")) and (folder / "audit.html").is_file()


def test_python(folder):
    for seed, name in enumerate(("cohort_a", "cohort_b", "test", "scans")):
        write_separate(folder / name, [patient(seed)])
    image = patient(9)[0]
    names = {"array": image.array[0], "affine": image.affine}
    exec(blocks("docs/reference.md", "python").replace("minutes=3", "iterations=2"), names)
    assert names["liver"].shape == image.shape and len(names["prediction"].cases) == 1


def test_every_setting_is_documented():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    for name, value in Config():
        for key in type(value).model_fields if isinstance(value, Record) else [name]:
            assert re.search(rf"`\[?{key}\b", page), key


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
