"""Geometry and values of DICOM series, as scanners and archives deliver them."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from pydicom import uid

from medcss.io.dataset import find_scans
from medcss.io.volume import Volume
from tests.io.export import ct_slices, decimals, enhanced, item, make_uid, save, save_all, set_pixels, to_patient
from tests.io.phantom import assert_same_in_patient


@pytest.fixture
def slices(image):
    return ct_slices(image)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "export"


def another(dataset, **changes):
    twin = copy.deepcopy(dataset)
    twin.update(changes | {"SOPInstanceUID": make_uid(dataset.SOPInstanceUID, changes)})
    return twin


@pytest.mark.parametrize("numbers", [[4, 1, 7, 3, 2, 6, 5], [1] * 7, [None] * 7, range(14, 0, -2)])
def test_slices_are_ordered_by_position_alone(numbers, slices, image, folder, convert):
    for dataset, number in zip(slices, numbers, strict=True):
        dataset.InstanceNumber = number
    array, affine, _ = convert(save_all(folder, [slices[n] for n in (3, 0, 6, 1, 5, 2, 4)]))
    assert_same_in_patient(array, affine, image.array[0], image.affine)


def test_gantry_tilt_comes_from_the_positions_not_the_tag(image, folder, convert):
    sheared = image.affine.copy()
    sheared[:3, 2] += 0.7 * sheared[:3, 1]
    slices = [another(s, GantryDetectorTilt=-3) for s in ct_slices(Volume(image.array, sheared))]
    array, affine, _ = convert(save_all(folder, slices))
    assert_same_in_patient(array, affine, image.array[0], sheared)


def test_uneven_slices_are_interpolated_from_their_true_positions(slices, image, folder, convert):
    for dataset, k in zip(slices, (0, 1, 2, 3, 5, 7, 9), strict=True):
        dataset.ImagePositionPatient = decimals(to_patient(image.affine, (0, 0, k)))
        set_pixels(dataset, np.full((15, 19), 1024 + 10 * k, np.int16))
    array, affine, notices = convert(save_all(folder, slices))
    assert np.allclose(array[3, 4], np.arange(10) * 10, atol=0.01)
    assert np.allclose(affine, image.affine, atol=1e-3)
    assert "2.5 to 5 mm apart" in notices


def test_rounded_positions_and_orientations_pass_quietly(slices, image, folder, convert):
    for n, dataset in enumerate(slices):
        dataset.ImagePositionPatient = decimals(dataset.ImagePositionPatient, 1)
        dataset.ImageOrientationPatient = decimals(dataset.ImageOrientationPatient, 4 + n % 2)
    array, affine, notices = convert(save_all(folder, slices))
    assert_same_in_patient(array, affine, image.array[0], image.affine, mm=0.06)
    assert notices == ""


@pytest.mark.parametrize(
    ("lost", "numbers"), [((3,), True), ((3,), False), ((1,), True), ((1,), False), ((2, 4), True)]
)
def test_a_missing_slice_is_named(lost, numbers, slices, folder, refusal):
    save_all(folder, slices if numbers else [another(dataset, InstanceNumber=None) for dataset in slices])
    for n in lost:
        (folder / f"IM{n:04}").unlink()
    message = refusal(folder)
    assert f"missing between IM{lost[0] - 1:04} and IM{lost[0] + 1:04}, which are 5 mm apart in place of 2.5" in message


def test_a_slice_moved_sideways_is_refused(slices, image, folder, refusal):
    slices[2].ImagePositionPatient = decimals(to_patient(image.affine, (5, 0, 2)))
    assert "IM0002: lies 4.0 mm to the side" in refusal(save_all(folder, slices))


@pytest.mark.parametrize("keyword", ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"])
def test_geometry_is_never_invented(keyword, slices, folder, refusal):
    delattr(slices[6], keyword)
    assert f"IM0006: has no usable {keyword}" in refusal(save_all(folder, slices))


def test_enhanced_frames_without_positions_are_refused(slices, folder, refusal):
    dataset = enhanced(slices)
    del dataset.PerFrameFunctionalGroupsSequence[4].PlanePositionSequence
    assert "no usable ImagePositionPatient" in refusal(save(folder / "a", dataset))


@pytest.mark.parametrize("side", [60000, 4000])
def test_a_slice_that_claims_an_absurd_size_is_refused(side, slices, folder, refusal):
    assert "claims" in refusal(save_all(folder, [another(s, Rows=side, Columns=side) for s in slices]))


@pytest.mark.parametrize("pack", [list, lambda slices: [enhanced(slices)]])
def test_each_slice_has_its_own_slope_and_intercept(pack, slices, image, folder, convert):
    slices[3].RescaleSlope, slices[5].RescaleIntercept = 0.5, 40000
    expected = image.array[0].astype(float)
    expected[..., 3] = (expected[..., 3] + 1024) / 2 - 1024
    expected[..., 5] += 41024
    assert np.array_equal(convert(save_all(folder, pack(slices)))[0], expected)


def test_monochrome1_is_not_inverted_and_unused_bits_are_dropped(slices, image, folder, convert):
    for k, dataset in enumerate(slices):
        set_pixels(dataset, (image.array[0, ..., k].T & 0x0FFF) | 0x5000, "MONOCHROME1")
        dataset.update({"BitsStored": 12, "HighBit": 11, "RescaleIntercept": 0})
    assert np.array_equal(convert(save_all(folder, slices))[0], image.array[0])


def test_several_series_are_a_list_to_choose_from(slices, image, folder, convert, refusal):
    save_all(folder, slices + ct_slices(Volume(image.array + 7, image.affine), series=3))
    assert "--case: P001_CT2, P001_CT3" in refusal(folder)
    assert np.array_equal(convert(folder, "--case", "P001_CT3")[0], image.array[0] + 7)


@pytest.mark.parametrize(("keyword", "kind"), [("EchoTime", "echo"), ("TemporalPositionIdentifier", "time")])
def test_echoes_and_time_points_are_separate_cases(keyword, kind, slices, image, folder):
    second = [another(dataset, **{keyword: 2}, RescaleIntercept=0, InstanceNumber=20) for dataset in slices]
    cases = find_scans(save_all(folder, [another(dataset, **{keyword: 1}) for dataset in slices] + second))
    assert [case.name for case in cases] == [f"P001_CT2_{kind}1", f"P001_CT2_{kind}2"]
    assert [np.unique(case.load_image().array - image.array).tolist() for case in cases] == [[0], [1024]]


def test_repeats_that_no_tag_tells_apart_are_refused(slices, folder, refusal):
    assert "two slices at one position" in refusal(save_all(folder, slices + [another(s) for s in slices]))


def test_localisers_copies_and_other_files_are_left_out(slices, image, folder, convert):
    coronal = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    localisers = [another(slices[0], **coronal), another(slices[1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])]
    dose = another(slices[2], SOPClassUID=uid.RTDoseStorage, Modality="RTDOSE")
    save_all(folder / "a/b/c", [*localisers, *slices, dose])
    save(folder / "report", item(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID=make_uid("report")))
    save(folder / "DICOMDIR", item(SOPClassUID=uid.MediaStorageDirectoryStorage, SOPInstanceUID=make_uid("dir")))
    shutil.copy(folder / "a/b/c/IM0004", folder / "a/b/c/IM0004 copy")
    (folder / "a/b/c/._IM0003.dcm").write_bytes(b"\0\5\x16\7")
    (folder / "a/b/c/README.txt").write_text("Exported on Monday")
    (folder / "a/loop").symlink_to(folder)
    array, affine, notices = convert(folder)
    assert_same_in_patient(array, affine, image.array[0], image.affine)
    assert [word in notices for word in ("localisers", "IM0000: left out", "twice")] == [True] * 3
    assert len(notices.splitlines()) == 3


def test_files_without_a_preamble_are_found(slices, image, folder, convert):
    folder.mkdir()
    for n, dataset in enumerate(slices):
        del dataset.file_meta
        dataset.save_as(folder / str(n), implicit_vr=True, little_endian=True)
    assert np.array_equal(convert(folder)[0], image.array[0])


def test_one_bad_series_spoils_no_other(slices, image, folder):
    save_all(folder / "good", slices)
    save_all(folder / "bad", ct_slices(image, patient_id="../P2"))
    (folder / "bad/IM0003").unlink()
    bad, good = find_scans(folder)
    assert (bad.name, good.load_image().shape) == ("_P2_CT2", image.shape)


def moved(slices, image, depths, **changes):
    positions = (decimals(to_patient(image.affine, (0, 0, k))) for k in depths)
    return [
        another(s, ImagePositionPatient=position, **changes) for s, position in zip(slices, positions, strict=False)
    ]


@pytest.mark.parametrize(
    ("tags", "keyword", "depths", "sizes"),
    [
        ({}, "AcquisitionNumber", np.arange(7) + 0.5, [7, 7]),
        ({}, "AcquisitionNumber", [2.3, 3.3, 4.3], [7, 3]),
        ({}, "AcquisitionNumber", [2, 3, 4], [7, 3]),
        ({"Modality": "MR"}, "AcquisitionNumber", np.arange(7) + 0.5, [7, 7]),
        ({"Modality": "MR", "SliceThickness": 1.25}, "EchoTime", np.arange(7) + 0.5, [7, 7]),
        ({"Modality": "MR", "SliceThickness": 1.25}, "AcquisitionNumber", np.arange(7) + 0.5, [14]),
        ({}, "AcquisitionNumber", range(7, 14), [14]),
        ({}, "AcquisitionTime", np.arange(7) + 0.5, [7, 7]),
        ({}, "AcquisitionTime", range(7, 14), [14]),
    ],
)
def test_scans_of_one_region_are_apart_and_parts_of_one_scan_together(
    tags, keyword, depths, sizes, slices, image, folder
):
    first = moved(slices, image, range(7), **tags, **{keyword: "10"})
    second = moved(slices, image, depths, **tags, **{keyword: "11"}, InstanceNumber=20)
    assert [case.load_image().shape[2] for case in find_scans(save_all(folder, first + second))] == sizes


@pytest.mark.parametrize(
    ("dtype", "stored", "tags", "read"),
    [
        (np.uint16, 63536, {0x00280120: ("US", 63536)}, -1000),
        (np.uint16, 63536, {0x00280120: ("SS", -2000)}, -1000),
        (np.int16, -2000, {0x00280120: ("US", 63536)}, -1000),
        (np.int16, 30005, {0x00280120: ("SS", 30010), 0x00280121: ("SS", 30000)}, -1000),
        (np.int16, -2000, {0x00280120: ("SS", -2000), 0x00080060: ("CS", "MR"), 0x00281052: ("DS", 0)}, 0),
        (np.int16, 60, {0x00280120: ("SS", 60)}, -964),
    ],
)
def test_padding_is_background_unless_it_is_among_the_scans_values(dtype, stored, tags, read, slices, folder, convert):
    for dataset in slices:
        pixels = dataset.pixel_array.astype(dtype)
        pixels[-2:, -3:] = stored
        set_pixels(dataset, pixels)
        for tag, (vr, value) in tags.items():
            dataset.add_new(tag, vr, value)
    expected = np.stack([s.pixel_array.T.astype(int) + int(s.RescaleIntercept) for s in slices], axis=-1)
    expected[-3:, -2:] = read
    assert np.array_equal(convert(save_all(folder, slices))[0], expected)


@pytest.mark.parametrize("lacking", [range(7), [4]])
def test_ct_without_an_intercept_is_refused(lacking, slices, folder, refusal):
    for n in lacking:
        del slices[n].RescaleIntercept
    assert f"IM{lacking[0]:04}: has no RescaleIntercept, so its values are not Hounsfield" in refusal(
        save_all(folder, slices)
    )


def test_ct_that_is_stored_in_hounsfield_units_needs_no_intercept(slices, image, folder, convert):
    for k, dataset in enumerate(slices):
        set_pixels(dataset, image.array[0, ..., k].T)
        del dataset.RescaleIntercept
    assert np.array_equal(convert(save_all(folder, slices))[0], image.array[0])


@pytest.mark.filterwarnings("ignore:The value length")
def test_only_warnings_of_medcss_own_reading_are_hidden(slices, folder):
    script = """
import logging, sys, threading, warnings
import pydicom
import medcss.io.guards
from medcss.io.ahead import read_ahead
from medcss.io.dataset import find_scans
logging.basicConfig()
for cases, loading in read_ahead([sys.argv[1]] * 4, lambda path: find_scans(path)[0].load_image(), threads=2):
    loading.result()
print("own reading is over", file=sys.stderr)
with medcss.io.guards.reading(None, ""):
    other = threading.Thread(target=lambda: pydicom.dcmread(sys.argv[1] + "/IM0000").PatientID)
    other.start()
    other.join()
"""
    save_all(folder, [another(dataset, PatientID="Doe" * 30) for dataset in slices])
    said = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, check=True).stderr
    own, others = said.split("own reading is over")
    assert (own, "UserWarning: The value length" in others, "WARNING:pydicom" in others) == ("", True, True)
