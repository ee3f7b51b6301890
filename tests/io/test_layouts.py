"""Data sets that are told by the names of their files and folders, and the tables that name their values."""

import json

import numpy as np
import pytest
from pydicom import dcmread

from medcss.errors import DataError
from medcss.io.check import check
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.outputs.write import write_segmentation
from tests.io.export import write_export
from tests.io.phantom import numbered, phantom, save, write_datalist
from tests.io.test_writers import segmentation_of

VALUES = "ring=1,organ=2"
PAIRS = {
    "suffix": ("images/c{}.nii.gz", "labels/c{}_gt.nii.gz"),
    "other folder names": ("Image/c{}.mhd", "Masks/c{}-Mask.nhdr"),
    "BTCV": ("img/img000{}.nii.gz", "label/label000{}.nii.gz"),
    "nnU-Net without JSON": ("imagesTr/c{}_0000.nii.gz", "labelsTr/c{}.nii.gz"),
    "Decathlon without JSON": ("imagesTr/c_000{}.nii.gz", "labelsTr/c_000{}.nii.gz"),
    "split within": ("images/train/c{}.nii", "labels/train/c{}.nii"),
    "split without": ("train/images/c{}.nii", "train/masks/c{}.nii"),
    "split in the name": ("train_images/c{}.nii", "train_masks/c{}.nii"),
    "a label's word in every name": ("images/HaN-Seg_{}.nii", "labels/HaN-Seg_{}.nii"),
    "a remark": ("c{}.nii", "c{}_seg_final.nii"),
    "LiTS": ("volume-{}.nii", "segmentation-{}.nii"),
    "PROMISE12": ("Case0{}.mhd", "Case0{}_segmentation.mhd"),
    "KiTS": ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
    "ACDC": ("training/patient{0}/patient{0}_frame01.nii.gz", "training/patient{0}/patient{0}_frame01_gt.nii.gz"),
    "FreeSurfer's format": ("s{}/T1.mgz", "s{}/seg.mgz"),
    "folder of images for each case": ("images/c{}/ct.nii", "labels/c{}.nii"),
    "MONAI Label": ("c{}.nii.gz", "labels/final/c{}.nii.gz"),
    "BIDS": ("sub-{0}/anat/sub-{0}_T1w.nii.gz", "derivatives/manual/sub-{0}/anat/sub-{0}_dseg.nii.gz"),
    "BIDS sessions": (
        "sub-{0}/ses-a/anat/sub-{0}_ses-a_T2w.nii.gz",
        "derivatives/labels/sub-{0}/ses-a/anat/sub-{0}_ses-a_T2w_seg-manual.nii.gz",
    ),
    "DICOM in images": ("images/c{}/", "labels/c{}.nii.gz"),
    "DICOM in a case's folder": ("c{}/DICOM/", "c{}/label.nrrd"),
    "DICOM beside its labels": ("c{}/", "c{0}/c{0}_seg.nii.gz"),
}


def write(root, scan_name, label_name, cases=(0, 1)):
    for n in cases:
        image, masks = phantom(n)
        if scan_name.endswith("/"):
            write_export(root / scan_name.format(n), image, {}, patient_id=f"p{n}")
        elif scan_name:
            save(root / scan_name.format(n), image.array[0], image.affine)
        if label_name:  # Each case's labels differ, so that a wrong pairing shows.
            save(root / label_name.format(n), np.roll(numbered(masks), n, axis=1), image.affine)


def assert_paired(dataset):
    assert len({case.patient for case in dataset.cases}) == len(dataset.cases) == 2
    for n, case in enumerate(dataset.cases):
        (image, masks), read = phantom(n), case.load_image()
        assert np.array_equal(read.array[:1], image.array)
        labels = case.load_labels(read, list(masks))
        assert all(np.array_equal(labels.masks[name].full(), np.roll(masks[name], n, axis=1)) for name in masks)


@pytest.mark.parametrize("names", PAIRS.values(), ids=PAIRS)
def test_each_layout_pairs_every_scan_with_its_own_labels(names, tmp_path, caplog):
    write(tmp_path, *names)
    dataset = read_dataset(tmp_path, VALUES)
    assert_paired(dataset)
    assert [case.name for case in find_scans(tmp_path)] == [case.name for case in dataset.cases]
    assert not caplog.messages


@pytest.mark.parametrize("layout", ["suffix", "LiTS", "KiTS", "MONAI Label", "DICOM in images"])
def test_labels_whose_scan_is_missing_are_named_and_go_to_no_other(layout, tmp_path, caplog):
    scan_name, label_name = PAIRS[layout]
    write(tmp_path, scan_name, "", [0])
    write(tmp_path, "", label_name, [1])
    with pytest.raises(DataError) as error:
        read_dataset(tmp_path, VALUES)
    assert label_name.format(1) in str(error.value) + caplog.text


def test_frames_of_one_patient_are_cases_and_the_whole_cine_is_only_predicted(image, tmp_path):
    write(tmp_path, "p1/p1_frame0{}.nii.gz", "p1/p1_frame0{}_gt.nii.gz")
    save(tmp_path / "p1/p1_4d.nii.gz", np.stack([image.array[0]] * 12, axis=-1), image.affine)
    (tmp_path / "p1/Info.cfg").write_text("ED: 0")
    report = check(tmp_path, VALUES)
    assert ([case.name for case in report.cases], report.patients) == (["p1_frame00", "p1_frame01"], 1)
    assert len(find_scans(tmp_path)[0].load_image().frames()) == 12


@pytest.mark.parametrize(
    ("scan_name", "label_name", "sequences"),
    [
        ("HGG/B_{0}/B_{0}_{1}.nii.gz", "HGG/B_{0}/B_{0}_seg.nii.gz", ("t1", "t1ce", "t2", "flair")),
        ("B-{0}/B-{0}-{1}.nii.gz", "B-{0}/B-{0}-seg.nii.gz", ("t1n", "t1c", "t2w", "t2f")),
        ("imagesTr/c{0}__{1}.nii.gz", "labelsTr/c{0}.nii.gz", ("CT", "PT")),
        ("c{0}/study/{1}.nii.gz", "c{0}/study/SEG.nii.gz", ("CTres", "SUV")),
        ("c{0}/{1}.nii.gz", "c{0}/mask.nii.gz", ("ct", "pet")),
        ("sub-{0}/anat/sub-{0}_{1}.nii.gz", "derivatives/x/sub-{0}/anat/sub-{0}_dseg.nii.gz", ("T1w", "FLAIR")),
    ],
)
def test_sequences_are_channels_in_one_order_with_or_without_labels(scan_name, label_name, sequences, tmp_path):
    for n in range(3):
        image = phantom(n)[0]
        for channel, sequence in enumerate(sequences):
            save(tmp_path / scan_name.format(n, sequence), image.array[0] + channel, image.affine)
    write(tmp_path, "", label_name, range(3))
    (tmp_path / scan_name.format(2, sequences[1])).unlink()
    dataset = read_dataset(tmp_path, VALUES)
    *whole, lacking = dataset.cases
    assert_paired(type(dataset)(tuple(whole), dataset.structures))
    read = whole[0].load_image()
    assert (read.array - read.array[:1])[:, 0, 0, 0].tolist() == list(range(len(read.channel_names)))
    with pytest.raises(DataError, match="other cases have"):
        lacking.load_image()
    if not scan_name.startswith("images"):
        for n in range(3):
            (tmp_path / label_name.format(n)).unlink()
        assert np.array_equal(find_scans(tmp_path)[0].load_image().array, read.array)


def test_a_label_for_one_sequence_keeps_the_sequences_apart(tmp_path):
    write(tmp_path, *PAIRS["BIDS sessions"])
    write(tmp_path, "sub-{0}/ses-a/anat/sub-{0}_ses-a_T1w.nii.gz", "")
    write(tmp_path, "sub-{0}/ses-a/func/sub-{0}_ses-a_bold.nii.gz", "")
    assert [(case.name, case.channels) for case in check(tmp_path, VALUES).cases] == [
        (f"sub-{n}_ses-a_T2w", 1) for n in range(2)
    ]


@pytest.mark.parametrize(
    ("scan_name", "mask_name"),
    [
        ("c/ct.nii.gz", "c/{}.nii.gz"),
        ("c/image.nii.gz", "c/mask_{}.nii.gz"),
        ("c/abdomen.nii.gz", "c/segmentations/{}.nii.gz"),
        ("images/c7.nii.gz", "masks/c7_{}.nii.gz"),
        ("images/c7.nii.gz", "labels/c7/{}.nii.gz"),
        ("sub-1/anat/sub-1_T1w.nii.gz", "derivatives/x/sub-1/anat/sub-1_label-{}_mask.nii.gz"),
    ],
)
def test_a_file_that_is_named_after_a_structure_is_its_mask(scan_name, mask_name, image, masks, tmp_path):
    save(tmp_path / scan_name, image.array[0], image.affine)
    for name, mask in (masks | {"brain": np.zeros(image.shape, bool)}).items():
        save(tmp_path / mask_name.format(name), mask, image.affine)
    report = check(tmp_path)
    expected = {name: mask.sum() * image.voxel_ml for name, mask in masks.items()} | {"brain": 0}
    assert (report.cases[0].volumes_ml, report.problems) == (pytest.approx(expected), ())


def test_a_test_folder_is_predicted_but_not_learned_from(tmp_path, caplog):
    write(tmp_path, *PAIRS["split without"])
    write(tmp_path, "test/images/t{}.nii", "test/masks/t{}.nii")
    assert_paired(read_dataset(tmp_path, VALUES))
    assert ("held back" in caplog.text, len(find_scans(tmp_path))) == (True, 4)
    write_datalist(tmp_path / "train")
    with pytest.raises(DataError, match="Name one of them: train"):
        read_dataset(tmp_path, VALUES)


@pytest.mark.parametrize("output", ["out", "c0"])
def test_earlier_predictions_below_the_root_are_no_scans(output, masks, tmp_path, caplog):
    write(tmp_path, "c{}/scan.nii.gz", "")
    for case in find_scans(tmp_path):
        write_segmentation(segmentation_of(case.load_image(), masks), case, tmp_path / output)
    (tmp_path / output / "volumes.csv").touch()
    assert ([case.name for case in find_scans(tmp_path)], caplog.messages) == (["c0", "c1"], [])


def test_scans_that_all_have_a_labels_word_in_their_names_are_predicted(tmp_path):
    write(tmp_path, "HaN-Seg_{}.nii", "")
    assert len(find_scans(tmp_path)) == 2


@pytest.mark.parametrize("name", ["c/segmentations/spleen.nii.gz", "c/spleen_mask.nii.gz"])
def test_one_structures_mask_is_not_read_as_anothers_value(name, image, masks, tmp_path):
    save(tmp_path / "c/ct.nii.gz", image.array[0], image.affine)
    save(tmp_path / name, masks["organ"], image.affine)
    with pytest.raises(DataError, match="has no structure 'liver'"):
        read_dataset(tmp_path, "liver=1")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "labels.txt",
            '# ITK-SnAP Label Description File\r\n    0     0    0    0        0  0  0    "Clear Label"\r\n'
            '    1   255    0    0        1  1  1    "ring"\r\n    2     0  255    0      0.5  1  1    "organ"\r\n',
        ),
        ("labels/colours.ctbl", "# Color table\n0 Background 0 0 0 0\n1 ring 128 174 128 255\n2 organ 1 2 3 255\n"),
        ("dseg.tsv", "index\tname\tabbreviation\n1\tring\tR\n2\torgan\tO\n"),
    ],
)
def test_values_are_named_by_a_table_beside_the_labels_or_above(name, text, tmp_path):
    write(tmp_path, *PAIRS["suffix"])
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    (tmp_path / "notes.txt").write_text("1 2 3 4 5 6\nsome words")
    assert_paired(read_dataset(tmp_path))
    (tmp_path / name).with_stem("other").write_text(text.replace("ring", "hoop"))
    with pytest.raises(DataError, match="name the label values differently"):
        read_dataset(tmp_path)


def test_monai_labels_index_names_the_values_of_each_file(tmp_path):
    write(tmp_path, *PAIRS["MONAI Label"])
    image, masks = phantom(1)
    save(
        tmp_path / "labels/final/c1.nii.gz",
        np.roll(masks["organ"] + 2 * masks["ring"], 1, 1).astype("u1"),
        image.affine,
    )
    objects = {
        case: {"labels": {"final": {"ext": ".nii.gz", "info": {"label_info": [{"name": n, "idx": 1} for n in names]}}}}
        for case, names in {"c0": ["ring", "organ"], "c1": ["background", "organ", "ring"]}.items()
    }
    (tmp_path / "datastore_v2.json").write_text(json.dumps({"name": "new-dataset", "objects": objects}))
    assert_paired(read_dataset(tmp_path))
    with pytest.raises(DataError, match=r"c1.nii.gz: datastore_v2.json says that 'organ' is 1"):
        read_dataset(tmp_path, VALUES)


ENTRIES = [{"image": f"./imagesTr/c{n}.nii.gz", "label": f"./labelsTr/c{n}.nii.gz"} for n in range(2)]
NUMBERED = {f"c{n}": {"images": [f"imagesTr/c{n}_0000.nii.gz"], "label": f"labelsTr/c{n}.nii.gz"} for n in range(2)}


@pytest.mark.parametrize(
    "content",
    [
        {"modality": {"0": "CT"}, "labels": {"0": "background", "1": "ring", "2": "organ"}, "training": ENTRIES},
        {"channel_names": {"0": "CT"}, "labels": {"background": 0.0, "ring": 1.0, "organ": [2.0]}},
        {"labels": ["background", "ring", "organ"], "dataset": NUMBERED},
        ENTRIES,
    ],
    ids=["nnU-Net v1", "floats", "nnU-Net's list of files", "a bare list"],
)
def test_each_dialect_of_dataset_json(content, tmp_path):
    write(tmp_path, *PAIRS["nnU-Net without JSON"])
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    assert_paired(read_dataset(tmp_path, VALUES if content is ENTRIES else None))


def test_files_that_datalists_describe_are_not_learned_without_them(tmp_path):
    write_datalist(tmp_path, 2).rename(tmp_path / "step0.json")
    (tmp_path / "other.json").write_text('[{"case_id": 1}]')
    with pytest.raises(DataError, match=r"Name one of them: step0\.json\.$"):
        read_dataset(tmp_path, VALUES)


def test_a_datalist_may_name_dicom_folders(tmp_path):
    write(tmp_path, "scans/c{}/", "masks/c{}.nii.gz")
    entries = [{"image": f"scans/c{n}", "label": f"masks/c{n}.nii.gz"} for n in range(2)]
    assert_paired(read_dataset(write_datalist(tmp_path, 0, training=entries)))


def test_a_datalist_may_name_a_structure_set(image, masks, tmp_path):
    folder = write_export(tmp_path / "c", image, masks)
    [label] = (path for path in folder.rglob("*") if path.is_file() and dcmread(path).Modality == "RTSTRUCT")
    entry = {"image": "c/CT", "label": str(label), "annotated": ["organ"]}
    [case] = check(write_datalist(tmp_path, 0, training=[entry])).cases
    assert case.volumes_ml == pytest.approx({"organ": masks["organ"].sum() * image.voxel_ml}, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.zip", "an archive. Unpack"), ("a.npz", "no geometry"), ("a.raw", "without their header"), ("a.mp4", "video")],
)
def test_what_is_not_read_is_named_for_what_it_is(name, message, refusal, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_bytes(b"some bytes")
    assert message in refusal(tmp_path / "data")
    assert message in refusal(tmp_path / "data" / name)
