"""DICOM beyond CT, MR and PET slices: radiographs, ultrasound, cone-beam CT, secondary captures and DICOMDIR."""

import io
import shutil
import subprocess

import highdicom as hd
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet

from medcss.errors import DataError
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.outputs.write import write_segmentation
from tests.io.export import ct_slices, enhanced, item, make_uid, save, save_all, set_pixels
from tests.io.phantom import assert_same_in_patient
from tests.io.test_dicom_series import another
from tests.io.test_writers import segmentation_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GREY = np.add.outer(4 * np.arange(16), 7 * np.arange(24)).astype(np.uint8)
COLOUR = np.stack([GREY, GREY // 2, 255 - GREY], axis=-1)
US = {"SOPClassUID": uid.UltrasoundImageStorage, "Modality": "US"}


def picture(pixels, photometric="MONOCHROME2", name="a", **tags):
    dataset = item(
        **dict.fromkeys(("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), ""),
        **dict.fromkeys(("StudyDate", "StudyTime"), ""),
        SOPClassUID=uid.DigitalXRayImageStorageForPresentation,
        SOPInstanceUID=make_uid(name),
        Modality="DX",
        PatientID="P1",
        SeriesNumber=1,
        StudyInstanceUID=make_uid("study"),
        SeriesInstanceUID=make_uid("series"),
    )
    set_pixels(dataset, pixels, photometric)
    dataset.update(tags)
    return dataset


def region(cm, units=3):
    return item(PhysicalUnitsXDirection=units, PhysicalUnitsYDirection=3, PhysicalDeltaX=cm, PhysicalDeltaY=2 * cm)


def read(folder, dataset):
    [case] = find_scans(save(folder / "a.dcm", dataset))
    return case.load_image()


@pytest.mark.parametrize(
    ("tags", "spacing"),
    [
        ({}, None),
        ({"PixelSpacing": [0, 0]}, None),
        ({"PixelSpacing": [0.2, 0.1], "ImagerPixelSpacing": [1, 1]}, [0.1, 0.2]),
        ({"ImagerPixelSpacing": [0.4, 0.2], "EstimatedRadiographicMagnificationFactor": 2}, [0.1, 0.2]),
        (US | {"SequenceOfUltrasoundRegions": [region(0.5, units=4), region(0.01), region(0.01)]}, [0.1, 0.2]),
        (US | {"SequenceOfUltrasoundRegions": [region(0.02), region(0.01)]}, None),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"}, None),
    ],
)
def test_a_pixel_size_is_read_and_never_invented(tags, spacing, tmp_path):
    image = read(tmp_path, picture(GREY, **tags))
    assert np.array_equal(image.array[0, ..., 0].T, GREY)
    assert (image.spacing[:2].round(6).tolist() if image.has_spacing else None) == spacing


def test_pictures_are_read_as_they_are_shown(tmp_path):
    assert np.array_equal(read(tmp_path, picture(GREY.max() - GREY, "MONOCHROME1")).array[0, ..., 0].T, GREY)
    assert np.array_equal(read(tmp_path, picture(COLOUR, "RGB", **US)).array[..., 0].T, COLOUR)
    assert len(read(tmp_path, picture(np.dstack([GREY] * 3), "RGB", **US)).array) == 1
    palette = picture(GREY, "PALETTE COLOR", **US)
    for colour, table in zip(
        ("Red", "Green", "Blue"), (np.arange(256), np.arange(256) // 2, 255 - np.arange(256)), strict=True
    ):
        palette.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        palette.add_new(f"{colour}PaletteColorLookupTableData", "OW", (256 * table).astype("<u2").tobytes())
    assert np.array_equal(read(tmp_path, palette).array[..., 0].T // 256, COLOUR)
    Image.fromarray(COLOUR).save(stream := io.BytesIO(), "JPEG", quality=100, subsampling=1)
    jpeg = picture(
        COLOUR, "RGB", **US, PhotometricInterpretation="YBR_FULL_422", PixelData=encapsulate([stream.getvalue()])
    )
    jpeg.file_meta.TransferSyntaxUID, jpeg["PixelData"].VR = uid.JPEGBaseline8Bit, "OB"
    assert np.allclose(read(tmp_path, jpeg).array[..., 0].T, COLOUR, atol=8)


def test_a_clip_is_one_scan_and_its_labelled_frames_are_cases(tmp_path):
    frames = np.stack([GREY, GREY + 1, GREY + 2])
    clip = picture(frames, SOPClassUID=uid.UltrasoundMultiFrameImageStorage, Modality="US")
    image = read(tmp_path, clip)
    assert image.may_be_cine and np.array_equal(image.array[..., 0].swapaxes(1, 2), frames)
    seg = picture(np.stack([GREY > 150, GREY > 99]).astype(np.uint8), name="seg", SOPClassUID=uid.SegmentationStorage)
    seg.update({"SegmentationType": "FRACTIONAL", "SegmentSequence": [item(SegmentNumber=1, SegmentLabel="head")]})
    sources = [item(ReferencedSOPInstanceUID=clip.SOPInstanceUID, ReferencedFrameNumber=n) for n in (3, 2)]
    seg.SharedFunctionalGroupsSequence = [item(SegmentIdentificationSequence=[item(ReferencedSegmentNumber=1)])]
    seg.PerFrameFunctionalGroupsSequence = [
        item(DerivationImageSequence=[item(SourceImageSequence=[s])]) for s in sources
    ]
    save(tmp_path / "SEG", seg)
    cases = read_dataset(tmp_path).cases
    assert [case.name for case in cases] == ["P1_US1_frame2", "P1_US1_frame3"]
    for case, frame, level in zip(cases, frames[1:], (99, 150), strict=True):
        assert np.array_equal((image := case.load_image()).array[0, ..., 0].T, frame)
        assert np.array_equal(case.load_labels(image, ["head"]).masks["head"].full()[..., 0].T, level < GREY)


@pytest.mark.parametrize("kind", ["radiograph", "single slice"])
def test_a_seg_of_a_picture_is_valid_and_reads_back(kind, image, tmp_path, medcss):
    source = picture(GREY) if kind == "radiograph" else ct_slices(image)[3]
    [case] = find_scans(save(tmp_path / "a.dcm", source))
    mask = (scan := case.load_image()).array[0] > 50
    result = segmentation_of(scan, {"bright": mask})
    [path] = write_segmentation(result, case, tmp_path, format="seg")
    assert np.array_equal(
        hd.seg.segread(path).get_pixels_by_source_instance([source.SOPInstanceUID])[0].swapaxes(0, 1), mask
    )
    assert "unreviewed" in medcss("check", tmp_path, code=1).err
    [facts] = medcss("check", tmp_path, "--reviewed", "--json").json["cases"]
    unit, size = ("pixels", 1) if kind == "radiograph" else ("mm2", 0.88)
    assert (facts["volumes_ml"], facts["size_unit"]) == ({}, unit)
    assert facts["sizes"]["bright"] == pytest.approx(mask.sum() * size)
    if shutil.which("dciodvfy"):
        assert "Error" not in subprocess.run(["dciodvfy", path], capture_output=True, text=True, check=False).stderr
    with pytest.raises(DataError, match="RTSTRUCT needs a DICOM volume"):
        write_segmentation(result, case, tmp_path, format="rtstruct")


def test_each_picture_is_a_case_and_a_bad_one_spoils_no_other(tmp_path):
    absurd = {"huge": {"Rows": 60000, "Columns": 60000}, "long": {"NumberOfFrames": 1000000}}
    for name, tags in {"a": {}, "b": {}, **absurd}.items():
        save(tmp_path / f"{name}.dcm", picture(GREY, name=name, **tags))
    shutil.copy(tmp_path / "a.dcm", tmp_path / "copy.dcm")
    a, b, huge, long = find_scans(tmp_path)
    assert (a.name, b.name, b.load_image().shape) == ("P1_DX1_a", "P1_DX1_b", (24, 16, 1))
    for case, message in ((huge, "the limit is"), (long, "claims 1,000,000 frames")):
        with pytest.raises(DataError, match=message):
            case.load_image()


def test_pictures_beside_a_volume_are_left_out_unless_a_step_takes_them(image, tmp_path, caplog):
    screenshot = picture(COLOUR, "RGB", "b", SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="CT")
    save_all(tmp_path, [*ct_slices(image), picture(GREY), screenshot])
    assert [case.name for case in find_scans(tmp_path, channels=[("CT",)])] == ["P001_CT2"]
    assert "IM0007" in caplog.text and "IM0008" in caplog.text
    assert [case.name for case in find_scans(tmp_path, channels=[("DX",)])] == ["P001_CT2", "P1_DX1"]


@pytest.mark.parametrize(
    ("kind", "modality", "pack"),
    [
        (uid.XRay3DCraniofacialImageStorage, "DX", enhanced),
        (uid.XRay3DAngiographicImageStorage, "XA", enhanced),
        (uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, "OT", enhanced),
        (uid.SecondaryCaptureImageStorage, "CT", None),
    ],
)
def test_any_image_with_full_geometry_is_a_volume(kind, modality, pack, image, tmp_path, convert):
    files = [pack(ct_slices(image))] if pack else ct_slices(image)
    array, affine, notices = convert(
        save_all(tmp_path / "a", [another(f, SOPClassUID=kind, Modality=modality) for f in files])
    )
    assert_same_in_patient(array, affine, image.array[0], image.affine)
    assert notices == ""


def test_cone_beam_ct_needs_no_intercept(image, tmp_path, convert):
    dataset = another(enhanced(ct_slices(image)), SOPClassUID=uid.XRay3DCraniofacialImageStorage)
    for group in dataset.PerFrameFunctionalGroupsSequence:
        del group.PixelValueTransformationSequence
    assert np.array_equal(convert(save(tmp_path / "a", dataset))[0], image.array[0] + 1024)


def test_a_dicomdir_gives_the_files_that_it_lists(image, tmp_path, convert):
    disc = FileSet()
    for dataset in ct_slices(image):
        disc.add(save(tmp_path / "slice", dataset))
    disc.write(tmp_path / "disc")
    save_all(tmp_path / "disc/unlisted", ct_slices(image, series=3))
    (tmp_path / "disc/PT000000").rename(tmp_path / "disc/pt000000")
    array, affine, notices = convert(tmp_path / "disc/DICOMDIR")
    assert_same_in_patient(array, affine, image.array[0], image.affine)
    assert notices == ""
    max((tmp_path / "disc").rglob("pt*/*/*/IM*")).unlink()
    assert "lists 1 file(s) that are not there" in convert(tmp_path / "disc/DICOMDIR")[2]


@pytest.mark.parametrize(
    ("spare", "is_read"), [(2, True), (128, True), (1024, True), (2 * 19 * 15, False), (9000, False)]
)
def test_spare_bytes_after_the_pixels_are_padding_unless_the_size_is_wrong(
    spare, is_read, image, tmp_path, convert, refusal
):
    folder = save_all(tmp_path / "a", [another(s, PixelData=s.PixelData + bytes(spare)) for s in ct_slices(image)])
    assert np.array_equal(convert(folder)[0], image.array[0]) if is_read else "header claims" in refusal(folder)


@pytest.mark.parametrize("lost", [("PixelData",), ("PixelData", "Rows", "Columns", "SamplesPerPixel", "BitsAllocated")])
@pytest.mark.parametrize("kind", ["slice", "picture"])
def test_a_header_without_pixels_is_named_as_that(kind, lost, image, tmp_path, refusal):
    dataset = ct_slices(image)[0] if kind == "slice" else picture(GREY)
    for keyword in lost:
        delattr(dataset, keyword)
    message = refusal(save(tmp_path / "a.dcm", dataset)).removeprefix(f"error: {tmp_path}")
    assert "pixels" in message and "attribute" not in message
