"""medcss replaces or deletes only what it wrote itself, and an output folder accumulates.

The sites here have no trained network: each of their structures is whatever is brighter than the step's number.
"""

import csv
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from medcss.errors import DataError, OutputError
from medcss.io.atomic import atomic_path
from medcss.io.convert import convert
from medcss.io.dataset import find_scans
from medcss.io.outputs import predictions, record
from medcss.io.volume import Volume
from medcss.pictures import overlay
from medcss.steps import loading
from tests.helpers import linux, snapshot, voxels
from tests.io.export import write_export
from tests.io.phantom import save
from tests.privacy.synthetic import site_with, step
from tests.store.test_store_faults import FAULTS, Saboteur
from tests.thresholds import MILLILITRE, Thresholds, bright, scan

RECORD = ".medcss-outputs.jsonl"


@pytest.fixture(autouse=True)
def segmented(monkeypatch):
    """The scans that were segmented."""

    def draw(image, masks, path, **_):
        with atomic_path(path) as draft:
            draft.write_text(str({name: mask.voxels for name, mask in masks.items()}))

    monkeypatch.setattr(overlay, "draw_overlay", draw)
    monkeypatch.setattr(loading, "load_ensemble", Thresholds)
    monkeypatch.setattr(Thresholds, "seen", [], raising=False)
    return Thresholds.seen


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return site_with(Path("site"), "liver")


def volumes(folder="out"):
    with Path(folder, "volumes.csv").open(encoding="utf-8-sig") as file:
        return {row["case"]: float(row["volume_ml"]) for row in csv.DictReader(file) if row["structure"] == "liver"}


def visible(folder="out"):
    return {name.as_posix(): data for name, data in snapshot(Path(folder)).items() if not name.name.startswith(".")}


def test_a_case_that_is_up_to_date_is_reported_and_not_segmented(medcss, site, segmented):
    scan("in/a.nii.gz", 3), scan("in/b.nii.gz", 4)
    first = medcss("predict", "site", "in", "-o", "out", "--json").json["cases"]
    before = snapshot(Path("out"))
    second = medcss("predict", "site", "in", "-o", "out", "--json").json["cases"]
    assert second == [case | {"up_to_date": True} for case in first] and first[1]["volumes_ml"]["liver"] > 3.99
    assert "Skipped 2" in medcss("predict", "site", "in", "-o", "out").out
    assert (len(segmented), snapshot(Path("out"))) == (2, before)
    lines = map(json.loads, Path("out", RECORD).read_text().splitlines())
    [origin] = [line["origin"] for line in lines if line.get("file") == "a.nii.gz"]
    assert (origin["source"], origin["steps"]) == (str(Path("in/a.nii.gz").resolve()), [site.store.steps[0].record.id])


@pytest.mark.parametrize("change", ["scan", "steps", "config", "deleted mask"])
def test_a_result_is_redone_after_any_change(site, change):
    site.predict(file := scan("a.nii", 3), "out")
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    if change == "scan":
        os.utime(scan(file, 5), ns=times)
    elif change == "steps":
        site.store.add_step(*step("liver"))
    elif change == "config":
        Path("site/config.toml").write_text('structures.liver.colour = "#ff0000"')
    else:
        Path("out/a.nii.gz").unlink()
    assert not site.predict(file, "out").cases[0].up_to_date
    assert volumes() == {"a": voxels("out/a.nii.gz").sum()} == {"a": 5 if change == "scan" else 3}


def test_a_corrected_mask_is_kept_and_the_other_cases_go_on(medcss, site):
    scan("in/a.nii.gz", 3), scan("in/b.nii.gz", 4)
    site.predict("in", "out")
    corrected = scan("out/a.nii.gz", 7).read_bytes()
    scan("in/b.nii.gz", 5)
    message = medcss("predict", "site", "in", "-o", "out", code=1).err
    assert "a.nii.gz: was changed" in message and "--overwrite" in message
    assert (Path("out/a.nii.gz").read_bytes(), volumes()["b"]) == (corrected, 5)
    medcss("predict", "site", "in", "-o", "out", "--overwrite")
    assert voxels("out/a.nii.gz").sum() == 3


def test_ground_truth_is_kept_and_its_folder_gains_nothing(site):
    scan("data/images/a.nii.gz", 3), scan("data/labels/a.nii.gz", 7)
    before = visible("data")
    assert "no record of writing it" in site.predict("data/images", "data/labels").failures["a"]
    with pytest.raises(OutputError, match="one of the inputs"):
        site.predict("data", "data/labels", overwrite=True)
    assert (visible("data"), os.listdir("data/labels")) == (before, ["a.nii.gz"])  # noqa: PTH208


def test_no_scan_is_replaced_by_another_cases_mask(site):
    files = [str(scan(name, ml)) for name, ml in (("pre/scan.nii.gz", 3), ("post/scan.nii.gz", 4))]
    Path("list.json").write_text(json.dumps({"test": files}))
    before = visible("post")
    assert site.predict("pre", "post").failures
    site.predict("list.json", "post", overwrite=True)
    assert before.items() <= visible("post").items() and volumes("post") == {"pre_scan": 3, "post_scan": 4}
    Path("list.json").write_text(json.dumps({"test": [str(scan("x.nii", 1)), str(scan("link/y.nii", 2))]}))
    os.link("link/y.nii", "link/x.nii.gz")
    with pytest.raises(OutputError, match="one of the inputs"):
        site.predict("list.json", "link", overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_bad_scan_costs_its_own_old_result_and_nobody_elses_file(site, overwrite):
    scan("in/good.nii.gz", 3), scan("in/ours.nii.gz", 4)
    site.predict("in", "out", overlay=True)
    scan("out/theirs.nii.gz", 5)
    for name in ("ours", "theirs"):
        Path(f"in/{name}.nii.gz").write_text("no scan")
    assert set(site.predict("in", "out", overwrite=overwrite).failures) == {"ours", "theirs"}
    assert set(visible()) == {"good.nii.gz", "good.png", "theirs.nii.gz", "labels.json", "volumes.csv"}
    assert volumes() == {"good": 3}


def test_a_failure_keeps_a_result_that_is_still_true(site, monkeypatch):
    site.predict(scan("a.nii", 3), "out")
    before = visible()
    monkeypatch.setattr(overlay, "draw_overlay", lambda *_, **__: np.empty(1 << 50))
    assert site.predict("a.nii", "out", overlay=True).failures and visible() == before


def test_nothing_stale_stays_beside_a_new_mask(site, caplog):
    scan("a.nii", 3)
    for options in ({"overlay": True}, {"separate": True}, {"format": "nrrd"}):
        site.predict("a.nii", "out", **options)
    tables = {"labels.json", "volumes.csv"}
    assert set(visible()) == {"a.nii.gz", "a.png", "a/liver.nii.gz", "a.seg.nrrd", *tables}
    Path("out/a.seg.nrrd").write_text("corrected")
    site.predict(scan("a.nii", 4), "out")
    assert set(visible()) == {"a.nii.gz", "a.seg.nrrd", *tables} and not Path("out/a").exists()
    assert "a.seg.nrrd: is of an earlier prediction" in caplog.text


def test_namesakes_stay_apart_within_and_across_runs(site):
    files = [scan(f"{folder}/ct/image.nii.gz", ml) for folder, ml in zip("abc", (3, 4, 4), strict=True)]
    Path("list.json").write_text(json.dumps({"test": list(map(str, files))}))
    assert [case.name for case in find_scans("list.json")] == ["a_image", "b_image", "c_image"]
    for file in files:
        site.predict(file, "out")
    assert volumes() == {"image": 3, "b_image": 4, "c_image": 4}
    cases = site.predict("list.json", "out").cases
    assert [(case.name, case.source, case.up_to_date) for case in cases] == [
        (name, file.resolve(), True) for name, file in zip(("image", "b_image", "c_image"), files, strict=True)
    ]


def test_scans_and_results_that_were_moved_are_still_known(site):
    site.predict(scan("in/a.nii", 3), "out")
    Path("in").rename("scans"), Path("out").rename("masks")
    assert site.predict("scans", "masks").cases[0].up_to_date
    assert site.predict(scan("scans/a.nii", 4), "masks").cases[0].name == "a" and volumes("masks") == {"a": 4}


def test_a_series_with_late_slices_is_the_same_case(site):
    folder = write_export(Path("in"), Volume(bright(120)[None], MILLILITRE, "CT"), {})
    late = min(folder.rglob("CT/*"))
    late.rename("late")
    site.predict("in", "in")
    Path("late").rename(late)
    assert [site.predict("in", "in").cases[0].up_to_date for _ in range(2)] == [False, True]
    assert list(volumes("in").values()) == [120]


def test_masks_among_the_scans_are_no_scans(site):
    scan("in/a.nrrd", 3)
    for _ in range(2):
        assert [case.name for case in site.predict("in", "in").cases] == ["a"]


def test_two_runs_at_once_lose_nothing(site, monkeypatch):
    together, read = threading.Barrier(2, timeout=30), Thresholds.predict
    monkeypatch.setattr(Thresholds, "predict", lambda *given: (together.wait(), read(*given))[1])
    for folder, number in itertools.product("ab", range(8)):
        scan(f"{folder}/{number}.nii", 1 + number + 10 * (folder == "b"))
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda folder: site.predict(folder, "out"), "ab"))
    assert sorted(volumes().values()) == [*range(1, 9), *range(11, 19)]
    for case in (case for run in runs for case in run.cases):
        assert voxels(case.files[0]).sum() == volumes()[case.name] == voxels(case.source).sum() / 9


def test_labels_json_grows_and_never_changes_meaning(site):
    other = site_with(Path("other"), "spleen")
    site.predict(scan("in/a.nii", 3), "out")
    site.store.add_step(*step("aorta"))
    site.predict(scan("in/b.nii", 4), "out")
    before = visible()
    assert json.loads(before["labels.json"]) == {"liver": 1, "aorta": 2}
    for source, overwrite in (("in", False), ("in/a.nii", True)):
        with pytest.raises(OutputError, match="1 is liver, not spleen"):
            other.predict(source, "out", overwrite=overwrite)
    assert visible() == before
    Path("out/labels.json").unlink()
    with pytest.raises(OutputError, match="1 is liver, not spleen"):
        other.predict(scan("c.nii", 3), "out")
    site.predict("in/b.nii", "out")
    assert visible() == before
    other.predict("in", "out", overwrite=True)
    assert json.loads(visible()["labels.json"]) == {"spleen": 1} and not volumes()


def test_an_edited_table_is_kept_and_a_cleared_folder_starts_afresh(site):
    site.predict(scan("a.nii", 3), "out")
    Path("out/volumes.csv").write_text("my notes")
    with pytest.raises(OutputError, match=r"volumes\.csv: was changed"):
        site.predict(scan("b.nii", 4), "out")
    Path("out/volumes.csv").unlink()
    site.predict("b.nii", "out")
    assert volumes() == {"a": 3, "b": 4}
    for name in visible():
        Path("out", name).unlink()
    site_with(Path("other"), "spleen", "liver").predict(scan("c.nii", 5), "out")
    assert volumes() == {"c": 5} and b"a.nii" not in Path("out", RECORD).read_bytes()


def test_the_work_for_a_case_does_not_grow_with_the_folder(site, monkeypatch):
    work, write_csv, apply = [], predictions.write_csv, record.OutputRecord._apply
    monkeypatch.setattr(predictions, "write_csv", lambda *given: (work.extend(given[2]), write_csv(*given)))
    monkeypatch.setattr(record.OutputRecord, "_apply", lambda *given: (work.append(1), apply(*given)))
    monkeypatch.setattr(predictions, "CASES_PER_UPDATE", 4)
    for number in range(120):
        scan(f"in/{number}.nii", 3)
    site.predict("in", "out")
    assert len(volumes()) == 120 and len(work) < 12 * 120


def test_the_record_stays_small_and_outlives_a_torn_line(site, monkeypatch):
    monkeypatch.setattr(record, "SPARE_LINES", 0)
    for ml in range(1, 8):
        assert not site.predict(scan("a.nii", ml), "out").failures
        with Path("out", RECORD).open("a") as file:
            file.write('{"file": "a.ni')
    assert volumes() == {"a": 7} and len(Path("out", RECORD).read_text().splitlines()) < 14


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("nameless", [pytest.param(True, marks=linux), False])
def test_after_an_interruption_at_any_moment_each_file_is_whole_and_known(site, monkeypatch, fault, nameless):
    site.predict(scan("a.nii", 3), "old", overlay=True)
    site.store.add_step(*step("aorta"))
    site.predict(scan("a.nii", 4), "new", overlay=True)
    old, new = visible("old"), visible("new")
    no_rows = new["volumes.csv"].splitlines(keepends=True)[0]
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for moment in itertools.count():
        folder, saboteur = shutil.copytree("old", Path(str(moment))), Saboteur(FAULTS[fault], moment)
        saboteur.run(lambda folder=folder: site.predict("a.nii", folder, overlay=True))
        if not saboteur.struck:
            break
        left = visible(folder)
        if left.get("volumes.csv") == no_rows:  # The case has no whole result for now.
            del left["volumes.csv"]
        assert all(data in (old[name], new[name]) for name, data in left.items())
        assert len({left[name] == new[name] for name in left.keys() & {"a.nii.gz", "a.png"}}) < 2
        if fault == "kill":
            theirs = scan(shutil.copytree(folder, Path(f"{moment}-edited")) / "a.nii.gz", 9)
            assert site.predict("a.nii", theirs.parent).failures and np.count_nonzero(voxels(theirs)) == 9
        for draft in folder.glob(".*.part"):
            os.utime(draft, (0, 0))
        assert not site.predict("a.nii", folder, overlay=True).failures
        assert visible(folder) == new and not list(folder.glob(".*.part"))
    assert moment >= 30


COMMANDS = {
    "scores.csv": ("evaluate", "site", "data", "-o"),
    "scan.nii.gz": ("convert", "data/images/a.nii.gz", "-o"),
    "sheet.png": ("check", "data", "--overlay"),
    "site.medcss": ("export", "site", "-o"),
    "audit.html": ("audit", "site", "-o"),
}


@pytest.fixture
def data(site):
    save(Path("data/labels/a.nii.gz"), (voxels(scan("data/images/a.nii.gz", 30)) > 0).astype(np.uint8), MILLILITRE)
    Path("data/labels/labels.json").write_text('{"liver": 1}')


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_keeps_the_rule(medcss, data, name):
    command, file = COMMANDS[name], Path(name)
    file.write_text("mine")
    for fault in ("no record of writing it", "was changed"):
        assert fault in medcss(*command, file, code=1).err and file.read_text() == "mine"
        medcss(*command, file, "--overwrite")
        medcss(*command, file)
        assert file.read_bytes() != b"mine"
        file.write_text("mine")
    before = snapshot(site_with(Path("other")).store.path)
    assert "error" in medcss(*command, "other" / file, "--overwrite", code=1).err and snapshot(Path("other")) == before


@pytest.mark.parametrize("name", ["images/a.nii.gz", "labels/a.nii.gz", "labels/labels.json"])
def test_scores_never_replace_an_input(site, data, name):
    with pytest.raises(OutputError, match="one of the inputs"):
        site.evaluate("data", csv=f"data/{name}", overwrite=True)


def test_predictions_go_into_no_site_and_replace_no_converted_scan(site):
    with pytest.raises(OutputError, match="inside the site"):
        site.predict(scan("a.nii", 3), "site/masks")
    convert("a.nii", Path("out/a.nii.gz"))
    assert "another command's conversion" in site.predict("a.nii", "out").failures["a"]


def test_converted_labels_share_their_folders_values(site):
    masks = {"liver": bright(30) > 0, "spleen": bright(90) == 0}
    export = write_export(Path("in"), Volume(bright(60)[None], MILLILITRE, "CT"), masks)
    [rtstruct] = (file for file in export.rglob("*") if file.is_file() and file.parent.name != "CT")
    convert("in", Path("out/scan.nii.gz"))
    for name, value in (("spleen", 1), ("liver", 2), ("spleen", 1)):
        assert convert("in", Path(f"out/{name}.nii.gz"), labels=rtstruct, structures=name).labels == {name: value}
        assert voxels(f"out/{name}.nii.gz").max() == value
    assert json.loads(visible()["labels.json"]) == {"spleen": 1, "liver": 2}
    with pytest.raises(DataError, match="1 is spleen, not aorta"):
        convert("in", Path("out/x.nii.gz"), labels=Path("out/spleen.nii.gz"), structures="aorta=1", overwrite=True)


@linux
def test_a_folder_that_a_group_shares_has_one_record_that_they_can_all_write(site):
    Path("out").mkdir()
    Path("out").chmod(0o770)
    site.predict(scan("a.nii", 3), "out")
    assert {file.stat().st_mode & 0o062 for file in Path("out").glob(".*")} == {0o060}
