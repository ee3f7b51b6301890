"""medcss's own results are no ground truth until a person has been at them."""

import gzip
import json
import shutil

import nibabel
import numpy as np
import pytest
from pydicom import dcmread, uid

from medcss.errors import DataError
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.outputs.write import write_segmentation
from tests.io import export
from tests.io.phantom import numbered, phantom, save
from tests.io.test_writers import dicom_formats, segmentation_of, write

FORMATS = ["nifti", "separate", "nrrd", "seg", "rtstruct"]


def predicted(folder, format, name="a"):
    """Add a case to a data set, with a copy of a result as its labels. Returns the file that holds the ring."""
    image, masks = phantom()
    if format in ("seg", "rtstruct"):
        scan, place = export.write_export(folder / name, image, {}, patient_id=name), folder / name
    elif format == "separate":
        scan, place = save(folder / name / "ct.nii.gz", image.array[0], image.affine), folder / name / "segmentations"
        del masks["organ"]
    else:
        scan, place = save(folder / f"images/{name}.nii.gz", image.array[0], image.affine), folder / "labels"
    [case] = find_scans(scan)
    options = {"separate": True} if format == "separate" else {"format": format}
    [path] = write_segmentation(segmentation_of(case.load_image(), masks), case, folder.parent / "out", **options)
    place.mkdir(exist_ok=True)
    (place / "labels.json").write_text(json.dumps({"ring": 1, "organ": 2}))
    return place / shutil.copy(path, place)


def correct(path):
    """Change a few voxels, and keep every header field."""
    if path.name.endswith(".nii.gz"):
        file = nibabel.load(path)
        array = np.asarray(file.dataobj).copy()
        array[18, 14, 6] = 1
        nibabel.Nifti1Image(array, file.affine, file.header).to_filename(path)
    elif path.suffix == ".nrrd":
        header, voxels = path.read_bytes().split(b"\n\n", 1)
        path.write_bytes(header + b"\n\n" + gzip.compress(gzip.decompress(voxels)[:-1] + b"\1"))
    elif path.name.endswith(".seg.dcm"):
        export.edit(path, lambda seg: setattr(seg, "PixelData", b"\xff" + seg.PixelData[1:]))
    else:
        export.edit(path, lambda rt: rt.ROIContourSequence[0].ContourSequence.pop())


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("format", FORMATS)
def test_only_corrected_results_are_used_unless_all_were_reviewed(format, data, medcss):
    paths = [predicted(data, format, name) for name in "abc"]
    assert "pass --reviewed" in medcss("check", data, code=1).err
    assert len(medcss("check", data, "--reviewed", "--json").json["cases"]) == 3
    correct(paths[1])
    result = medcss("check", data, "--json")
    assert [case["name"][0] for case in result.json["cases"]] == ["b"]
    assert ["2 file(s)" in line and "--reviewed" in line for line in result.err.splitlines()] == [True]


@dicom_formats
def test_a_clinicians_structure_set_beside_ours_is_used(format, image, masks, tmp_path):
    write(export.write_export(tmp_path, image, {"ring": masks["organ"]}), masks, format)
    dataset = read_dataset(tmp_path)
    assert dataset.structures == ("ring",)
    assert np.array_equal(dataset.cases[0].load_labels(image, ["ring"]).masks["ring"].full(), masks["organ"])
    with pytest.raises(DataError, match="only labels of 'organ' are medcss's own"):
        read_dataset(tmp_path, "ring,organ")


def saved_by_another_system(dataset):
    dataset.update({"Manufacturer": "other", "SeriesDescription": "", "SOPInstanceUID": export.make_uid("again")})
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    for roi in dataset.get("ROIContourSequence", ()):
        for contour in roi.ContourSequence:
            contour.ContourData = export.decimals(np.reshape(contour.ContourData, (-1, 3))[::-1], 2)


def without_checksum(dataset):
    for keyword in ("StructureSetDescription", "ContentDescription"):
        dataset.pop(keyword, None)


@dicom_formats
@pytest.mark.parametrize("change", [saved_by_another_system, without_checksum])
def test_dicom_that_was_only_passed_on_stays_unreviewed(format, change, data):
    export.edit(predicted(data, format), change)
    with pytest.raises(DataError, match="unreviewed"):
        read_dataset(data)


def test_nifti_that_was_only_saved_in_another_type_stays_unreviewed(data):
    path = predicted(data, "nifti")
    file = nibabel.load(path)
    nibabel.Nifti1Image(file.get_fdata(), file.affine, file.header, dtype=np.float32).to_filename(path)
    with pytest.raises(DataError, match="unreviewed"):
        read_dataset(data)


def test_layers_are_recognised_and_a_changed_name_is_a_correction(image, masks, data):
    [case] = find_scans(save(data / "images/a.nii", image.array[0], image.affine))
    result = segmentation_of(image, masks | {"both": masks["ring"] | masks["organ"]})
    [path] = write_segmentation(result, case, data / "labels", format="nrrd")
    with pytest.raises(DataError, match="unreviewed"):
        read_dataset(data)
    path.write_bytes(path.read_bytes().replace(b"Name:=organ", b"Name:=spleen"))
    assert read_dataset(data).structures == ("ring", "spleen", "both")


@pytest.mark.parametrize("change", [lambda dataset: None, without_checksum])
def test_an_approved_structure_set_is_reviewed(change, data):
    dataset = dcmread(path := predicted(data, "rtstruct"))
    change(dataset)
    dataset.ApprovalStatus = "APPROVED"
    dataset.save_as(path)
    assert read_dataset(data).structures == ("ring", "organ")


def test_convert_neither_marks_a_users_labels_nor_clears_ours(image, masks, data, medcss, tmp_path):
    scan, output = save(data / "images/a.nii", image.array[0], image.affine), data / "labels/a.nii.gz"
    medcss("convert", scan, "-o", output, "--labels", save(tmp_path / "own.nii", numbered(masks), image.affine))
    assert len(read_dataset(data).cases) == 1
    shutil.rmtree(output.parent)
    ours = predicted(tmp_path / "export", "rtstruct")
    medcss("convert", ours.parent, "-o", output, "--labels", ours)
    with pytest.raises(DataError, match="unreviewed"):
        read_dataset(data)
