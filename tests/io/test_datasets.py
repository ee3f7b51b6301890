"""Layouts of data sets, and `medcss check`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from medcss.errors import ConfigError, DataError
from medcss.io.check import check_dataset
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.names import fold
from medcss.io.style import Style
from tests.io import export
from tests.io.export import write_export
from tests.io.phantom import numbered, phantom, save, write_datalist


def nnunet(folder, channels=("CT",), **labels):
    for n in range(2):
        image, masks = phantom(n)
        for channel in range(len(channels)):
            save(folder / f"imagesTr/c{n}_{channel:04}.nii.gz", image.array[0] + channel, image.affine)
        save(folder / f"labelsTr/c{n}.nii.gz", numbered(masks), image.affine)
    content = {
        "channel_names": dict(enumerate(channels)),
        "labels": {"background": 0} | (labels or {"ring": 1, "organ": 2}),
    }
    (folder / "dataset.json").write_text(json.dumps(content | {"numTraining": 2, "file_ending": ".nii.gz"}))


def totalsegmentator(folder):
    for n in range(2):
        image, masks = phantom(n)
        save(folder / f"c{n}/ct.nii.gz", image.array[0], image.affine)
        for name, mask in masks.items():
            save(folder / f"c{n}/segmentations/{name}.nii.gz", mask, image.affine)


def paired(folder):
    for n in range(2):
        image, masks = phantom(n)
        save(folder / f"images/c{n}.mha", image.array[0], image.affine)
        save(folder / f"labels/c{n}.nii.gz", numbered(masks), image.affine)


def dicom(folder):
    for n in range(2):
        write_export(folder / f"deep/c{n}", *phantom(n), patient_id=f"c{n}")


LAYOUTS = {"datalist": lambda folder: write_datalist(folder, 2)} | {
    layout.__name__: layout for layout in (nnunet, totalsegmentator, paired, dicom)
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_cases(layout, tmp_path, caplog):
    LAYOUTS[layout](tmp_path)
    dataset = read_dataset(tmp_path, " organ=2, ring=1" if layout == "paired" else " organ , ring,")
    assert dataset.structures == ("organ", "ring")
    assert len({case.patient for case in dataset.cases}) == 2
    assert [case.name for case in find_scans(tmp_path)] == [case.name for case in dataset.cases]
    for n, case in enumerate(dataset.cases):
        (image, masks), read = phantom(n), case.load_image()
        assert np.array_equal(read.array, image.array)
        assert read.modality == (None if layout == "paired" else "CT")
        labels = case.load_labels(read, dataset.structures)
        assert all(np.array_equal(labels.masks[name].full(), masks[name]) for name in masks)
        assert case.size_bytes > 1000
    assert not caplog.messages


def test_nnunet_channels_regions_and_ignore(image, masks, tmp_path):
    nnunet(tmp_path, ("T2", "ADC"), whole=[1, 2], ring=1, ignore=2)
    dataset = read_dataset(tmp_path)
    read, labels = dataset.cases[0].load_image(), dataset.cases[0].load_labels(image, dataset.structures)
    assert (dataset.structures, read.modality) == (("ring", "whole"), "MR")
    assert np.array_equal(read.array, np.concatenate([image.array, image.array + 1]))
    assert np.array_equal(labels.masks["whole"].full(), masks["ring"] | masks["organ"])
    assert np.array_equal(labels.ignored.full(), masks["organ"])
    assert np.array_equal(find_scans(tmp_path / "imagesTr")[0].load_image().array, read.array)
    (tmp_path / "imagesTr/c1_0001.nii.gz").unlink()
    assert "c1_0001.nii.gz: no such file" in check_dataset(read_dataset(tmp_path)).problems[0]


def test_numbered_scans_in_a_plain_folder_are_not_channels(image, tmp_path):
    for n in range(3):
        save(tmp_path / f"scan_{n:04}.nii", image.array[0], image.affine)
    assert len(find_scans(tmp_path)) == 3


def test_a_datalist_gives_patients_partial_labels_and_four_d_channels(image, tmp_path):
    entries = [{"image": f"scans/c{n}.nii.gz", "label": f"masks/c{n}.nii.gz", "patient": 7} for n in range(2)]
    entries[0]["annotated"] = ["Organ"]
    path = write_datalist(tmp_path, 2, training=entries, modality={"0": "T1w", "1": "FLAIR"}, test=["scans/t.nii"])
    save(tmp_path / "scans/c0.nii.gz", np.stack([image.array[0], -image.array[0]], axis=-1), image.affine)
    first, second = read_dataset(path).cases
    assert (first.patient, first.annotated, second.annotated) == (second.patient, {"organ"}, {"ring", "organ"})
    assert np.array_equal(first.load_image().array[1], -image.array[0])
    assert list(first.load_labels(image, ["ring", "organ"]).masks) == ["organ"]
    assert [case.name for case in read_dataset(path, "hoop=1").cases] == ["c1"]
    assert [case.name for case in find_scans(path)] == ["c0", "c1", "t"]


def test_totalsegmentator_masks_may_overlap_or_be_missing(image, masks, tmp_path):
    totalsegmentator(tmp_path)
    save(tmp_path / "c0/segmentations/both.nii.gz", masks["ring"] | masks["organ"], image.affine)
    first, second = read_dataset(tmp_path).cases
    voxels = {name: mask.voxels for name, mask in first.load_labels(image, ["ring", "organ", "both"]).masks.items()}
    assert voxels["both"] == voxels["ring"] + voxels["organ"]
    assert "both" not in second.annotated


def test_paired_folders_need_names_and_partners(medcss, tmp_path):
    paired(tmp_path)
    assert "--structures liver=1" in medcss("check", tmp_path, code=1).err
    (tmp_path / "labels/labels.json").write_text('{"ring": 1, "organ": 2}')
    assert read_dataset(tmp_path).structures == ("ring", "organ")
    (tmp_path / "labels/c0.nii.gz").rename(tmp_path / "labels/c9.nii.gz")
    problems = medcss("check", tmp_path, "--json", code=1).json["problems"]
    assert ["c0.mha: has no label" in problems[0], "c9.nii.gz: no scan in" in problems[1]] == [True, True]


def test_a_datalist_as_windows_saves_it_reads_like_a_clean_one(medcss, tmp_path):
    path = write_datalist(tmp_path, labels={"1": "côte", "2": "organ"})
    clean = medcss("check", path, "--json").json
    text = path.read_text("utf-8").replace("/", "\\\\").replace('"organ"', '" organ "').replace('"label"', '"label "')
    path.write_text(text.replace("ô", "o\u0302"), encoding="utf-8-sig", newline="\r\n")
    assert medcss("check", path, "--json").json == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"training": [', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not a datalist"),
        ('{"training": [{"label": "a"}]}', "training.0.image"),
        ('{"modality": {"0": null}}', "(modality.0: Input should be a valid string)"),
        ('{"labels": {"liver": "one"}}', "'liver' needs"),
        ('{"labels": {"1": "a", "1": "b"}}', "'1' is there twice"),
        ('{"training": ["a.nii", "./a.nii"]}', "more than once"),
        ('{"labels": {"1": "a"}, "training": [{"image": "x", "label": "y", "annotated": ["b"]}]}', "names b"),
        ("{}", "lists no case"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_datalist_gets_one_message(text, message, medcss, tmp_path):
    (tmp_path / "list.json").write_text(text)
    assert message in medcss("check", tmp_path / "list.json", code=1).err


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("rign", "are: ring, organ"),
        ("ring,RING", "twice"),
        ("ring=x", "no structure 'ring=x'"),
        (" , ", "no structure is named"),
    ],
)
def test_a_bad_selection_is_explained(typed, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read_dataset(write_datalist(tmp_path), typed)


def test_folding_keeps_what_tells_structures_apart():
    assert len(set(map(fold, ["Spinal Cord", "spinal_cord", "SpinalCord", " SPINAL-CORD "]))) == 1
    assert len(set(map(fold, ["PTV 5.4", "PTV54", "Parotid", "Parotid_L", "Parotid_R"]))) == 5


def test_an_alias_for_two_structures_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="both 'a' and 'b'"):
        read_dataset(write_datalist(tmp_path), styles={"a": Style(aliases=("x",)), "b": Style(aliases=("X",))})


def test_check_finds_every_problem_at_once_and_visits_the_sound_cases(image, tmp_path):
    path = write_datalist(tmp_path, 5)
    (tmp_path / "scans/c0.nii.gz").unlink()
    (tmp_path / "masks/c1.nii.gz").write_bytes(b"junk")
    save(tmp_path / "masks/c2.nii.gz", np.ones((4, 4, 4), bool), np.eye(4))
    save(tmp_path / "scans/c3.nii.gz", 0 * image.array[0], image.affine)
    visited = []
    report = check_dataset(read_dataset(path), visit=lambda case, image, labels: visited.append(case.name))
    assert visited == ["c4"]
    with pytest.raises(DataError, match=r"(?s)4 problems.*c0.*no such.*c1.*damaged.*c2.*voxel size.*c3.*same value"):
        report.raise_problems()


def test_check_refuses_an_empty_structure_and_mixed_modalities(medcss, tmp_path):
    totalsegmentator(tmp_path / "mixed")
    (tmp_path / "mixed/c1/ct.nii.gz").rename(tmp_path / "mixed/c1/mri.nii.gz")
    assert "c1: 1-channel MR" in medcss("check", tmp_path / "mixed", code=1).err
    message = medcss("check", write_datalist(tmp_path), "--structures", "ring,ghost=9", code=1).err
    assert message.startswith("error: 'ghost' has no labelled voxel")


def test_check_tabulates_and_draws_with_names_kept_as_text(image, masks, medcss, tmp_path):
    path = write_datalist(tmp_path, 2, labels={"1": "[red]$\\x$\x1b[2J"})
    result = medcss("check", path, "--overlay", tmp_path / "sheet.png")
    assert all(text in result.out for text in ("[red]$\\x$\\x1b[2J", "19 x 15 x 7", "0.8 x 1.1 x 2.5", "No problems"))
    assert "does not name are read as background: 2" in result.err
    assert Image.open(tmp_path / "sheet.png").width > 500
    [structure] = medcss("check", path, "--json").json["structures"]
    assert structure["median_ml"] == pytest.approx(masks["ring"].sum() * 0.8 * 1.1 * 2.5 / 1000)


def test_nothing_heavy_is_imported_before_it_is_needed(tmp_path):
    script = """
import sys, medcss.cli.data, medcss.io.names
assert not {"numpy", "nibabel"} & set(sys.modules)
import medcss.io.check, medcss.io.outputs.write
medcss.io.check.check(sys.argv[1])
assert not {"torch", "monai", "highdicom", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, write_datalist(tmp_path)], check=True)


@pytest.mark.parametrize("modality", [{"0": "CT"}, {}])
def test_check_refuses_a_scan_that_is_not_in_the_units_of_the_others(modality, image, medcss, tmp_path):
    path = write_datalist(tmp_path, 3, modality=modality)
    save(tmp_path / "scans/c1.nii.gz", image.array[0] + 1024, image.affine)
    assert medcss("check", path, code=1).err.startswith("error: c1: not in Hounsfield units")
    save(tmp_path / "scans/c2.nii.gz", image.array[0] + 1024, image.affine)
    said = "note: c1, c2: said to be CT, but not in Hounsfield" if modality else "error: c0: in Hounsfield units"
    assert medcss("check", path, code=0 if modality else 1).err.startswith(said)


@pytest.mark.parametrize(
    "labels",
    [
        {"background": 0, "3": 1, "1": 2},
        {"background": "0", "3": "1", "1": "2"},
        {"3": 1, "1": [2]},
        {"0": "background", "1": "3", "2": "1"},
        {"0": "background", "1": 3, "2": 1},
        {"1": "3", "2": "1"},
    ],
)
def test_names_that_are_numbers_are_not_taken_for_values(labels, image, masks, tmp_path):
    dataset = read_dataset(write_datalist(tmp_path, labels=labels))
    read = dataset.cases[0].load_labels(image, dataset.structures).masks
    assert {name: mask.voxels for name, mask in read.items()} == {"3": masks["ring"].sum(), "1": masks["organ"].sum()}


@pytest.mark.parametrize("name", ["imagesTr/c1_0001.nii.gz", "imagesTr/c1_0000.nrrd", "labelsTr/c1.nrrd"])
def test_a_second_file_of_an_nnunet_case_is_not_passed_over(name, image, masks, tmp_path):
    nnunet(tmp_path)
    save(tmp_path / name, numbered(masks), image.affine)
    report = check_dataset(read_dataset(tmp_path))
    assert ([case.name for case in report.cases], name in report.problems[0]) == (["c0"], True)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (nnunet, "imagesTr/c7_0000.mnc"),
        (paired, "images/c7.npy"),
        (paired, "labels/later/c7.nii.gz"),
        (totalsegmentator, "c0/segmentations/spleen.stl"),
        (totalsegmentator, "c0/photo.jpg"),
        (dicom, "deep/c7.zip"),
        (dicom, "deep/c7/scan.nii.gz"),
    ],
)
def test_a_file_that_is_not_read_is_named(layout, name, medcss, tmp_path):
    layout(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    for path in (tmp_path / name, (tmp_path / name).with_name("notes.txt")):
        path.write_text("something")
    [line] = medcss("check", tmp_path, "--structures", "ring=1,organ=2").err.splitlines()
    assert line.endswith(f"place: {name}")


def test_dicom_of_another_kind_is_named_for_what_it_is(medcss, tmp_path):
    export.save(tmp_path / "chest", export.item(SOPClassUID="1.2.840.10008.5.1.4.1.1.1.1", SOPInstanceUID="1.2"))
    message = medcss("check", tmp_path, code=1).err
    assert "Digital X-Ray Image Storage - For Presentation (1, such as chest)" in message
    assert "Check the path" not in message


@pytest.mark.parametrize("layout", [totalsegmentator, dicom])
def test_loops_of_links_are_left_out(layout, medcss, tmp_path):
    layout(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    result = medcss("check", tmp_path, "--json")
    assert (len(result.json["cases"]), result.err.endswith(": loop\n")) == (2, True)
    assert "no such file or folder" in medcss("check", tmp_path / "loop", code=1).err


def test_folders_that_are_nested_too_deep_are_left_out(medcss, tmp_path):
    dicom(tmp_path)
    folders = [tmp_path.joinpath(*"d" * depth) for depth in range(1, 1101)]
    for folder in folders:
        folder.mkdir()
    try:
        assert "more than 100 folders deep" in medcss("check", tmp_path).err
    finally:
        for folder in reversed(folders):  # rmtree recurses, so pytest could not clean up
            folder.rmdir()
