"""One contract for every writer, and what is particular to each."""

import copy
import csv
import shutil
import subprocess
import sys
from dataclasses import replace

import highdicom as hd
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from matplotlib.path import Path as Polygon

from medcss.errors import MedcssError
from medcss.io.atomic import atomic_path
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.dicom.polygons import fill
from medcss.io.dicom.tracing import trace
from medcss.io.formats.label_files import slicer_segments
from medcss.io.outputs.write import volumes_ml, write_csv, write_segmentation
from medcss.io.overlap import label_map
from medcss.io.style import Code, Style
from medcss.io.volume import Mask, Segmentation, Volume
from tests.io import export
from tests.io.phantom import AXIS_ORDERS, FLIP_XY, assert_same_in_patient, from_itk, load, numbered, reorder, save

STYLES = {"ring": Style(colour="#ff8000", code=Code(value="10200004", meaning="Liver"))}
every_format = pytest.mark.parametrize("format", ["nifti", "nrrd", "seg", "rtstruct"])
dicom_formats = pytest.mark.parametrize("format", ["seg", "rtstruct"])


def segmentation_of(image, arrays):
    masks, values = {name: Mask.of(a) for name, a in arrays.items()}, {name: n + 1 for n, name in enumerate(arrays)}
    return Segmentation(image, masks, values, label_map(masks, values, image.shape))


def write(folder, arrays, format, separate=None):
    """Write masks for the one scan in `folder`, into that folder."""
    [case] = find_scans(folder)
    separate = format == "nifti" if separate is None else separate
    result = segmentation_of(case.load_image(), arrays)
    return write_segmentation(result, case, folder, format=format, separate=separate, styles=STYLES)


def speckle(seed):
    random = np.random.default_rng(seed)
    return random.random((30, 26)) < random.uniform(0.4, 0.9)


def read_nifti(paths, image):
    return [load(path) for path in paths]


def read_nrrd(paths, image):
    file = sitk.ReadImage(paths[0])
    array, affine = from_itk(file)
    layers = array.reshape(*array.shape[:3], -1)
    keys = sorted(key.removesuffix("Layer") for key in file.GetMetaDataKeys() if key.endswith("_Layer"))
    return [
        (layers[..., int(file.GetMetaData(f"{key}Layer"))] == int(file.GetMetaData(f"{key}LabelValue")), affine)
        for key in keys
    ]


def read_seg(paths, image):
    seg = hd.seg.segread(paths[0])
    uids = [source.SOPInstanceUID for source in export.ct_slices(image)]
    pixels = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    return [(mask, image.affine) for mask in pixels.T]


def read_rtstruct(paths, image):
    uids = [source.SOPInstanceUID for source in export.ct_slices(image)]
    centres, masks = np.indices(image.shape[:2]).reshape(2, -1).T, []
    for roi in pydicom.dcmread(paths[0]).ROIContourSequence:
        masks.append(np.zeros(image.shape, bool))
        for contour in roi.get("ContourSequence", ()):
            k = uids.index(contour.ContourImageSequence[0].ReferencedSOPInstanceUID)
            points = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3))
            points = nibabel.affines.apply_affine(np.linalg.inv(FLIP_XY @ image.affine), points)
            assert np.allclose(points[:, 2], k, atol=1e-3)
            masks[-1][..., k] ^= Polygon(points[:, :2]).contains_points(centres).reshape(image.shape[:2])
    return [(mask, image.affine) for mask in masks]


INDEPENDENT = {"nifti": read_nifti, "nrrd": read_nrrd, "seg": read_seg, "rtstruct": read_rtstruct}


def read_back(folder):
    dataset = read_dataset(folder, reviewed=True)
    [case] = dataset.cases
    image = case.load_image()
    return image, {name: mask.full() for name, mask in case.load_labels(image, dataset.structures).masks.items()}


@every_format
@pytest.mark.parametrize("tilt", [0, 0.6])
def test_another_reader_finds_each_structure_whole(format, tilt, image, masks, tmp_path):
    image.affine[:3, 2] += tilt * image.affine[:3, 1]
    masks |= {"noise": np.random.default_rng(0).random(image.shape) < 0.5, "absent": np.zeros(image.shape, bool)}
    paths = write(export.write_export(tmp_path, image, {}), masks, format)
    for read, mask in zip(INDEPENDENT[format](paths, image), masks.values(), strict=True):
        assert_same_in_patient(*read, mask, image.affine)


@dicom_formats
def test_round_trips_are_exact_on_all_48_axis_orders(format, image, masks, tmp_path):
    for n, order in enumerate(AXIS_ORDERS):
        array, affine = reorder(image.array[0], image.affine, *order)
        folder = export.write_export(tmp_path / str(n), Volume(array[None], affine), {})
        read = find_scans(folder)[0].load_image().array[0]
        write(folder, {"ring": read > 75, "organ": (read > -100) & (read < 75)}, format)
        scan, back = read_back(folder)
        assert_same_in_patient(numbered(back), scan.affine, numbered(masks), image.affine)


@dicom_formats
@pytest.mark.parametrize("source", ["uneven", "enhanced"])
def test_results_go_back_on_the_original_slices(format, source, image, masks, tmp_path):
    slices, depths = export.ct_slices(image), (0, 1, 2, 3, 4.7, 6.4, 8.1) if source == "uneven" else range(7)
    for dataset, k in zip(slices, depths, strict=True):
        dataset.ImagePositionPatient = export.decimals(export.to_patient(image.affine, (0, 0, k)))
    export.save_all(tmp_path, slices if source == "uneven" else [export.enhanced(slices[::-1])])
    planes = np.linspace(0, depths[-1], find_scans(tmp_path)[0].load_image().shape[2])
    ring = masks["ring"][..., np.abs(planes[:, None] - depths).argmin(axis=1)]
    [path] = write(tmp_path, {"ring": ring}, format)
    assert np.array_equal(read_back(tmp_path)[1]["ring"], ring)
    written = pydicom.dcmread(path)
    items = written.ROIContourSequence[0].ContourSequence if format == "rtstruct" else None
    items = items or [group.DerivationImageSequence[0] for group in written.PerFrameFunctionalGroupsSequence]
    references = [(item.get("ContourImageSequence") or item.SourceImageSequence)[0] for item in items]
    if source == "uneven":
        assert {r.ReferencedSOPInstanceUID for r in references} == {s.SOPInstanceUID for s in slices[1:6]}
    else:
        assert {r.ReferencedFrameNumber for r in references} == {2, 3, 4, 5, 6}


@dicom_formats
@pytest.mark.parametrize("source", ["classic", "enhanced", "anonymised", "nothing found"])
def test_dciodvfy_finds_no_error(format, source, image, masks, tmp_path):
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy, from dicom3tools, is not installed")
    slices = export.ct_slices(image)
    for dataset in slices if source == "anonymised" else ():
        del dataset.PatientBirthDate, dataset.AccessionNumber, dataset.SliceThickness, dataset.FrameOfReferenceUID
        dataset.PatientSex = "ANON"
    export.save_all(tmp_path, [export.enhanced(slices)] if source == "enhanced" else slices)
    masks |= {"both": masks["ring"] | masks["organ"], "absent": np.zeros(image.shape, bool)}
    [path] = write(tmp_path, {"absent": masks["absent"]} if source == "nothing found" else masks, format)
    report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, check=False).stderr.splitlines()
    assert {"seg": "Segmentation", "rtstruct": "RTStructureSet"}[format] in report
    assert [line for line in report if "Error" in line] == []


@pytest.mark.parametrize("source", ["classic", "enhanced", "false spacing", "thick part of an uneven series"])
@pytest.mark.parametrize("lesions", [[1, 6], [3], [0, 2, 6]])
def test_a_seg_is_the_same_volume_in_highdicom(lesions, source, image, tmp_path):
    slices = export.ct_slices(image)
    for dataset in slices if source == "false spacing" else ():
        dataset.SpacingBetweenSlices = -5
    for k in (-1, -1.5, -2) if "uneven" in source else ():
        slices.append(copy.deepcopy(slices[0]))
        slices[-1].SOPInstanceUID = export.make_uid(k)
        slices[-1].ImagePositionPatient = export.decimals(export.to_patient(image.affine, (0, 0, k)))
    export.save_all(tmp_path, [export.enhanced(slices)] if source == "enhanced" else slices)
    mask = np.zeros(find_scans(tmp_path)[0].load_image().shape, bool)
    mask[2:7, 3:9, [4 + 2 * k for k in lesions] if "uneven" in source else lesions] = True
    volume = hd.seg.segread(write(tmp_path, {"lesion": mask}, "seg")[0]).get_volume(combine_segments=True)
    assert volume.array.sum() * volume.voxel_volume == pytest.approx(30 * len(lesions) * 0.8 * 1.1 * 2.5, rel=1e-3)
    assert volume.shape[0] == np.ptp(lesions) + 1


def test_plastimatch_reads_holes_and_islands_with_its_default_settings(image, masks, tmp_path):
    if not shutil.which("plastimatch"):
        pytest.skip("plastimatch is not installed")
    image = replace(image, affine=np.diag([-0.8, -1.1, 2.5, 1]))
    masks["sponge"] = np.random.default_rng(0).random(image.shape) < 0.75
    folder = export.write_export(tmp_path / "export", image, {})
    [path] = write(folder, masks, "rtstruct")
    scan = save(tmp_path / "scan.nrrd", image.array[0], image.affine)
    command = ["plastimatch", "convert", "--input", path, "--fixed", scan, "--output-prefix", tmp_path / "read"]
    subprocess.run(command, capture_output=True, check=True, cwd=tmp_path)
    for name, mask in masks.items():
        assert_same_in_patient(*from_itk(sitk.ReadImage(tmp_path / f"read/{name}.mha")), mask, image.affine)


@given(hnp.arrays(bool, (9, 8), elements=st.booleans(), fill=st.just(True)) | st.integers(0, 999).map(speckle))
def test_traced_contours_do_not_overlap_and_give_the_mask_back(mask):
    polygons, centres = trace(mask), np.indices(mask.shape).reshape(2, -1).T
    cover = sum((Polygon(polygon).contains_points(centres) for polygon in polygons), np.zeros(mask.size))
    assert np.array_equal(cover.reshape(mask.shape), mask)
    assert not polygons or np.array_equal(fill(polygons, mask.shape), mask)


@dicom_formats
@pytest.mark.parametrize(("charset", "text"), [("ISO_IR 100", "Müller"), ("ISO_IR 144", "Иванов")])
def test_all_copied_text_is_in_the_declared_character_set(charset, text, format, image, masks, tmp_path):
    slices = export.ct_slices(image)
    code = {"CodeValue": "1", "CodingSchemeDesignator": "99X", "CodeMeaning": text}
    for dataset in slices:
        dataset.update(dict.fromkeys(("PatientName", "OtherPatientNames", "StudyDescription"), text))
        dataset.SpecificCharacterSet, dataset.ProcedureCodeSequence = charset, [export.item(**code)]
    written = pydicom.dcmread(write(export.save_all(tmp_path, slices), masks, format)[0])
    copied = [written.PatientName, written.OtherPatientNames, written.StudyDescription]
    assert written.SpecificCharacterSet == "ISO_IR 192"
    assert [*copied, written.ProcedureCodeSequence[0].CodeMeaning] == [text] * 4


@dicom_formats
def test_patient_names_codes_and_colours_are_carried(format, image, masks, tmp_path):
    [path] = write(export.write_export(tmp_path, image, {}, patient_name="Müller^Zoë"), masks, format)
    written = pydicom.dcmread(path)
    if format == "seg":
        segment = written.SegmentSequence[0]
        colour = hd.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue).to_rgb()
        [code] = segment.SegmentedPropertyTypeCodeSequence
    else:
        colour = written.ROIContourSequence[0].ROIDisplayColor
        [code] = written.RTROIObservationsSequence[0].RTROIIdentificationCodeSequence
    assert (written.PatientName, written.PatientID, code.CodeValue) == ("Müller^Zoë", "P001", "10200004")
    assert np.allclose(colour, (255, 128, 0), atol=1)


def test_no_library_prints_an_oddly_written_patient_name(image, tmp_path):
    script = """
import pathlib, sys
from tests.io.phantom import phantom
from tests.io.test_writers import write
for format in ("seg", "rtstruct"):
    write(pathlib.Path(sys.argv[1]), phantom()[1], format)
    write(pathlib.Path(sys.argv[1]), {"absent": phantom()[1]["ring"] & False}, format)
"""
    export.write_export(tmp_path, image, {}, patient_name="Jane Doe")
    assert subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, check=True).stderr == b""


@every_format
def test_names_stay_text_and_files_stay_in_the_folder(format, image, masks, tmp_path):
    folder = export.write_export(tmp_path / "out", image, {}, patient_id="../../x")
    names = ["../côte 肝", "a\\b\nsizes: 1"]
    paths = write(folder, dict(zip(names, masks.values(), strict=True)), format)
    assert all(folder in path.resolve().parents for path in paths)
    assert list(tmp_path.iterdir()) == [folder]
    if format != "nifti":
        read = slicer_segments(paths[0]).names if format == "nrrd" else read_dataset(folder, reviewed=True).structures
        assert (read[0], len(read)) == (names[0], 2)


@every_format
def test_a_failed_write_leaves_the_old_file_and_nothing_else(format, image, masks, tmp_path, monkeypatch):
    [case] = find_scans(export.write_export(tmp_path / "scan", image, {}))
    result, folder = segmentation_of(image, masks), tmp_path / "out"
    [path] = write_segmentation(result, case, folder, format=format)
    before = path.read_bytes()

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_segmentation(replace(result, label_map=0 * result.label_map), case, folder, format=format)
    assert (list(folder.iterdir()), path.read_bytes()) == ([path], before)


def test_an_error_on_the_draft_names_the_users_path(tmp_path):
    with pytest.raises(IsADirectoryError) as caught, atomic_path(tmp_path) as draft:
        draft.write_text("x")
    assert (caught.value.filename, draft.exists()) == (str(tmp_path), False)


def test_nifti_keeps_the_inputs_shape_forms_and_codes_and_nothing_else(image, masks, tmp_path):
    source = nibabel.Nifti1Image(image.array[0][..., None], None)
    source.set_sform(image.affine, code=4)
    source.set_qform(image.affine + np.eye(4, k=3) * 0.3, code=1)
    source.header.set_slope_inter(2, 5)
    source.header["descrip"] = b"Doe^Jane"
    source.to_filename(tmp_path / "a.nii")
    [path] = write(tmp_path, masks, "nifti", separate=False)
    before, after = nibabel.load(tmp_path / "a.nii"), nibabel.load(path)
    assert np.array_equal(after.get_sform(), before.get_sform())
    assert np.array_equal(after.get_qform(), before.get_qform())
    assert (after.header["sform_code"], after.header["qform_code"], after.header["descrip"]) == (4, 1, b"")
    assert (after.get_data_dtype(), after.dataobj.slope, after.dataobj.inter) == (np.uint8, 1, 0)
    assert np.array_equal(after.dataobj, numbered(masks)[..., None])


@pytest.mark.parametrize(
    ("format", "separate", "message"),
    [("seg", False, "not DICOM"), ("nrrd", True, "--separate is for NIfTI")],
)
def test_what_cannot_be_written_is_refused(format, separate, message, image, masks, tmp_path):
    save(tmp_path / "a.nii.gz", image.array[0], image.affine)
    with pytest.raises(MedcssError, match=message):
        write(tmp_path, masks, format, separate)


def test_volumes_are_in_millilitres_and_no_name_is_a_formula(image, masks, tmp_path):
    volumes = volumes_ml(segmentation_of(image, {"=cmd|x": masks["organ"], 'cô,"te': masks["organ"]}))
    write_csv(tmp_path / "a.csv", "abc", [("@a", name, round(ml, 3)) for name, ml in volumes.items()])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [["'@a", "'=cmd|x", "0.176"], ["'@a", 'cô,"te', "0.176"]]
