"""Public DICOM files against the references that come with them."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from medcss.io.dataset import find_scans, read_dataset
from tests.io.export import to_patient, write_export
from tests.io.phantom import assert_same_in_patient, from_itk, load
from tests.io.test_writers import read_back, write


@pytest.fixture
def dicom(real_data):
    return real_data / "dicom"


@pytest.mark.parametrize(
    "name", ["enhanced", "j2k", "jpeg", "jpegls", "rle", "non_square", "rtstruct_ct", "rtstruct_mr_t1"]
)
def test_a_series_equals_its_reference(name, dicom, convert):
    array, affine, notices = convert(dicom / name / "image")
    reference, reference_affine = load(dicom / name / "ref_image.nii.gz")
    assert_same_in_patient(array, affine, reference.squeeze(), reference_affine, rtol=1e-6)
    assert notices == ""


@pytest.mark.parametrize("name", ["tilted", "uneven"])
def test_each_slice_is_where_its_tags_put_it(name, dicom, convert):
    array, affine, _ = convert(dicom / name)
    origins = to_patient(affine, [(0, 0, k) for k in range(array.shape[2])])
    for dataset in map(pydicom.dcmread, (dicom / name / "image").iterdir()):
        [k] = np.flatnonzero(np.linalg.norm(origins - dataset.ImagePositionPatient, axis=1) < 0.01)
        assert np.allclose(array[..., k].T, pydicom.pixels.apply_rescale(dataset.pixel_array, dataset), atol=0.01)


def test_mixed_orientations_are_separate_cases(dicom, refusal):
    assert "holds 2 scans" in refusal(dicom / "mixed_orientation")
    assert [case.load_image().shape[2] for case in find_scans(dicom / "mixed_orientation")] == [2, 2]


@pytest.mark.parametrize("name", ["rtstruct_ct", "rtstruct_mr_t1"])
def test_rtstruct_masks_match_their_references(name, dicom, convert):
    mask, *_ = convert(dicom / name / "image", "--labels", dicom / name / "mask/RS.dcm")
    reference, *_ = convert(dicom / name / "image", "--labels", dicom / name / "ref_mask.nii.gz")
    assert 2 * (mask & reference).sum() / (mask.sum() + reference.sum()) >= 0.98


@pytest.mark.parametrize(
    ("reference", "names"),
    [
        ("liver_seg", ["Liver"]),
        ("partial_overlaps-1", ["GREEN", "LIGHT_BLUE", "DARK_BLUE"]),
        ("partial_overlaps-2", ["ORANGE"]),
        ("partial_overlaps-3", ["PURPLE"]),
    ],
)
def test_seg_masks_equal_their_references(reference, names, dicom):
    [case] = read_dataset(dicom / "seg").cases
    image = case.load_image()
    union = sum(mask.full() for mask in case.load_labels(image, names).masks.values())
    array, affine = from_itk(sitk.ReadImage(dicom / f"seg/{reference}.nrrd"))
    assert_same_in_patient(union, image.affine, array > 0, affine)


def test_a_real_case_is_the_same_from_a_dicom_export(real_data, tmp_path):
    def load_first(path):
        case = read_dataset(path, "mandible").cases[0]
        image = case.load_image()
        return image, case.load_labels(image, ["mandible"]).masks["mandible"].full()

    image, mask = load_first(real_data / "head_neck/step1.json")
    exported, exported_mask = load_first(write_export(tmp_path, image, {"Mandible": mask}))
    assert_same_in_patient(exported.array[0], exported.affine, image.array[0], image.affine)
    assert_same_in_patient(exported_mask, exported.affine, mask, image.affine)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["seg", "rtstruct"])
@pytest.mark.parametrize("name", ["enhanced", "tilted", "non_square"])
def test_results_on_real_series_read_back_exactly(name, format, dicom, tmp_path):
    shutil.copytree(dicom / name / "image", tmp_path / "scan")
    image = find_scans(tmp_path)[0].load_image()
    mask = np.zeros(image.shape, bool)
    mask[3:20, 5:22, 1:] = np.random.default_rng(0).random((17, 17, 1)) < 0.7
    write(tmp_path, {"speckle": mask}, format)
    assert np.array_equal(read_back(tmp_path)[1]["speckle"], mask)
