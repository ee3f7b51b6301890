"""Knowing what to review: confidence and notes in every output, and the pages in a real browser."""

import csv
import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

from medcss import Volume
from medcss.errors import OutputError
from medcss.site import review
from tests.helpers import snapshot, voxels
from tests.io.export import write_export
from tests.io.phantom import save
from tests.privacy.synthetic import site_with, step
from tests.thresholds import MILLILITRE, bright, scan

HOSTILE = '<b>x</b>"><img src=x>'


def table(folder="out"):
    with Path(folder, "volumes.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path_factory.mktemp('browser')}"]
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*flags, *as_root, *(f"--disable-{name}" for name in quiet)):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


def cells(browser, selector):
    return browser.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)


def test_a_foreign_scan_comes_first_and_the_maps_hold_the_masks(medcss, taught, cohorts, tmp_path):
    scans, out = shutil.copytree(cohorts["test"].parent / "images", tmp_path / "in"), tmp_path / "out"
    for file in sorted(scans.iterdir())[1:]:
        file.unlink()
    source = nibabel.load(scans / "phantom_000.nii.gz")
    nibabel.Nifti1Image(source.get_fdata()[:, :, 13:], source.affine).to_filename(scans / "short.nii.gz")
    command = ("predict", taught.store.path, scans, "-o", out, "--probabilities", "--separate")
    done = medcss(*command, "--json").json
    whole, short = done["cases"]
    assert done["worst_first"] == ["short", "phantom_000"] and 0.7 < whole["confidence"]["liver"] < 1
    assert "cut by the scan's edge" in short["notes"]["liver"] and "liver" not in whole["notes"]
    rows = table(out)
    assert list(rows[0]) == ["case", "structure", "volume_ml", "confidence", "note"] and rows[0]["case"] == "short"
    assert {row["structure"]: float(row["confidence"]) for row in rows[3:]} == whole["confidence"]
    printed = medcss(*command).out
    assert printed.index("short") < printed.index("cut by the scan's edge") < printed.index("phantom_000")
    maps = voxels(out / "phantom_000.probabilities/liver.nii.gz")
    np.testing.assert_array_equal(maps > 0.5, voxels(out / "phantom_000/liver.nii.gz"))
    assert len(np.unique(maps)) > 100 and 0 <= maps.min() < maps.max() <= 1


def test_the_report_has_the_folders_cases_worst_first_and_names_stay_text(medcss, untrained, browser, monkeypatch):
    untrained(HOSTILE)
    monkeypatch.setattr(review, "MAX_SHOWN", 2)
    scan("in/a.nii", 90), scan("in/b.nii", 30)
    assert "report.html" in medcss("predict", "site", "in", "-o", "<i>out", "--report").out
    medcss("predict", "site", scan("c.nii", 60), "-o", "<i>out")
    browser.get(Path(shutil.copy("<i>out/report.html", "moved.html")).resolve().as_uri())
    assert cells(browser, "h1") == ["<i>out"]
    assert cells(browser, "#cases td:nth-child(2)") == ["b", "c", "a"]
    assert cells(browser, "article td.name") == [HOSTILE] * 2 and not cells(browser, "td b, h1 i, script")
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 500)") == [True]
    assert "No picture" in cells(browser, "#case-2")[0]
    browser.find_element("link text", "c").click()
    assert cells(browser, ":target h3")[0].startswith("2. c")


def test_the_page_of_scores_shows_the_worst_masks_first(medcss, untrained, browser):
    untrained(HOSTILE)
    for name, found in {"a": 60, "b": 20, "c": 40}.items():
        scan(f"data/images/{name}.nii", found), save(Path(f"data/labels/{name}.nii"), bright(60) // 9, MILLILITRE)
    medcss("evaluate", "site", "data", "--structures", f"{HOSTILE}=1", "--report", "scores.html")
    browser.get(Path("scores.html").resolve().as_uri())
    assert cells(browser, "h3") == [f"{c}: {HOSTILE}Dice {d:.3f}" for c, d in (("b", 0.5), ("c", 0.8), ("a", 1))]
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 500)") == [True] * 3
    assert cells(browser, "#structures td")[0] == HOSTILE and "0.767" in cells(browser, ".figures")[0]


def test_a_second_run_changes_nothing_and_an_edited_report_is_kept(medcss, untrained):
    site = untrained("liver")
    site.predict(scan("a.nii", 3), "out", report=True, probabilities=True)
    before = snapshot(Path("out"))
    assert site.predict("a.nii", "out", report=True, probabilities=True).cases[0].up_to_date
    assert snapshot(Path("out")) == before
    Path("out/report.html").write_text("mine")
    assert "was changed" in medcss("predict", "site", "a.nii", "-o", "out", "--report", code=1).err
    site.predict(scan("a.nii", 4), "out")
    assert Path("out/report.html").read_text() == "mine" and not Path("out/a.probabilities").exists()


def test_chosen_structures_keep_their_values_and_are_no_result_for_all(medcss, untrained):
    site = untrained("liver", "left_kidney")
    medcss("predict", "site", scan("a.nii", 3), "-o", "out", "--structures", "Left Kidney")
    assert set(np.unique(voxels("out/a.nii.gz"))) == {0, 2} and [row["structure"] for row in table()] == ["left_kidney"]
    assert not site.predict("a.nii", "out").cases[0].up_to_date and len(table()) == 2
    assert "Choose from" in medcss("predict", "site", "a.nii", "-o", "out", "--structures", "x", code=1).err


def test_260_structures_fit_the_terminal_the_table_and_the_picture(medcss, untrained):
    untrained().store.add_step(*step(*(f"region {number}" for number in range(260))))
    printed = medcss("predict", "site", scan("a.nii", 30), "-o", "out", "--report").out
    assert len(printed.splitlines()) < 80 and max(map(len, printed.splitlines())) < 120 and len(table()) == 260
    width, height = Image.open("out/a.png").size
    assert height < width


def test_a_picture_is_measured_in_pixels_and_a_cine_frame_by_frame(medcss, untrained):
    untrained("liver")
    Path("in").mkdir()
    Image.fromarray(bright(60).reshape(10, 12).astype(np.uint8)).save("in/flat.png")
    save(Path("in/cine.nii"), np.stack([bright(ml) for ml in (50, 20, 40, 45, 48)], axis=-1), MILLILITRE)
    options = ("-o", "out", "--overlay", "--probabilities", "--json")
    [cine], [flat] = (medcss("predict", "site", file, *options).json["cases"] for file in sorted(Path("in").iterdir()))
    assert (flat["volumes_ml"], flat["sizes"], flat["size_unit"]) == ({}, {"liver": 60}, "pixels")
    assert [(row["volume_ml"], row["pixels"], row["frame"]) for row in table()] == [
        *((f"{ml}.0", "", str(frame)) for frame, ml in enumerate((50, 20, 40, 45, 48))),
        ("", "60", ""),
    ]
    assert cine["frame"] == 1 and voxels("out/cine.nii.gz").sum(axis=(0, 1, 2)).tolist() == [50, 20, 40, 45, 48]
    np.testing.assert_array_equal(voxels("out/cine.probabilities/liver.nii.gz"), voxels("out/cine.nii.gz"))
    assert np.asarray(Image.open("out/flat.png")).sum() == 60 and Path("out/flat.overlay.png").is_file()


def test_append_keeps_the_structure_sets_own_contours(medcss, untrained):
    import pydicom

    untrained("liver")
    write_export(Path("in"), Volume(bright(60), MILLILITRE, "CT"), {"PTV": bright(30) > 0})
    [file] = medcss("predict", "site", "in", "-o", "out", "--append", "--json").json["cases"][0]["files"]
    assert [roi.ROIName for roi in pydicom.dcmread(file).StructureSetROISequence] == ["PTV", "liver"]
    assert "RTSTRUCT" in medcss("predict", "site", "in", "-o", "out", "--append", "--format", "seg", code=1).err


def test_a_renamed_structure_goes_on_in_its_folder_but_another_cannot_take_its_value(untrained):
    site = untrained("liver", "spleen")
    site.predict(scan("a.nii", 3), "out")
    site.rename("liver", "Leber")
    assert not site.predict(scan("b.nii", 4), "out").failures
    assert json.loads(Path("out/labels.json").read_text()) == {"Leber": 1, "spleen": 2}
    other = site_with(Path("other"), "aorta")
    other.store.add_step(site.store.steps[1].record, *step("spleen")[1:])
    with pytest.raises(OutputError, match="1 is Leber, not aorta"):
        other.predict("b.nii", "out")
