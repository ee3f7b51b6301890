"""Exports with dozens of ROIs and several structure sets, and results that go back into them."""

import shutil
import subprocess
import tomllib

import highdicom as hd
import numpy as np
import pytest
from pydicom import dcmread

from medcss import compare
from medcss.errors import DataError
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.outputs.write import write_segmentation
from medcss.io.spelling import find_spellings
from medcss.io.style import Appearance, Style, with_appearances
from tests.helpers import overlap
from tests.io.export import ct_slices, edit, item, make_uid, save, save_all, structure_set, to_patient
from tests.io.test_dicom_labels import read_masks, square, write_seg
from tests.io.test_dicom_series import moved
from tests.io.test_writers import segmentation_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def planned(slices, image, types, side=4, **tags):
    """A structure set with a square of `side` pixels for each name in `types`."""
    dataset = structure_set(slices, {name: [to_patient(image.affine, square(0.5, side + 0.5))] for name in types})
    dataset.RTROIObservationsSequence = [
        item(ObservationNumber=n, ReferencedROINumber=n, RTROIInterpretedType=kind, ROIInterpreter="")
        for n, kind in enumerate(types.values(), start=1)
    ]
    for roi in dataset.ROIContourSequence:
        roi.ROIDisplayColor = [255, 128, 0]
    dataset.update({"SOPInstanceUID": make_uid(dataset.SOPInstanceUID, side, tags), **tags})
    return dataset


def cohort(folder, image, patients):
    for n, types in enumerate(patients):
        slices = ct_slices(image, patient_id=f"P{n}")[1:4]
        save(save_all(folder / str(n), slices) / "RS", planned(slices, image, types))
    return folder


@pytest.fixture
def slices(image, tmp_path):
    save_all(tmp_path / "CT", slices := ct_slices(image))
    return slices


def voxels(folder):
    return {name: int(mask.sum()) for name, mask in read_masks(folder).items()}


def test_what_is_no_anatomy_is_left_out_and_listed_unless_it_is_asked_for(image, tmp_path, medcss):
    anatomy = {"BODY": "EXTERNAL", "Parotid_L": "ORGAN", "Opt Nerve R": "", "zygoma": "ORGAN", "GTVp": "GTV"}
    aids = {"CouchSurface": "SUPPORT", "Dose 95[%]": "DOSE_REGION", "50Gy": "", "Ring": "ORGAN", "PTV70": "PTV"}
    aids |= {"zOpti": "", "SpinalCord_PRV05": "ORGAN", "Posterior": "AVOIDANCE", "NS": "CONTROL"}
    rare = [{"GTV_node": "GTV"}, {"Pacemaker": "ORGAN"}, {}, {}]
    cohort(tmp_path, image, [anatomy | aids | own for own in rare])
    result = medcss("check", tmp_path, "--json")
    assert [structure["name"] for structure in result.json["structures"]] == list(anatomy)
    assert result.json["left_out"].keys() == {*aids, "GTV_node", "Pacemaker"}
    assert all(f"'{name}'" in result.err for name in result.json["left_out"])
    assert read_dataset(tmp_path, "ptv70,Pacemaker").structures == ("ptv70", "Pacemaker")
    assert {"PTV70", "Ring"} < set(read_dataset(tmp_path, known=["PTV70"], styles={"Ring": Style()}).structures)


@pytest.mark.parametrize(
    ("patients", "learned"),
    [
        ([{"Heart": "AVOIDANCE", "Avoid": "AVOIDANCE"}], ("Heart",)),
        ([{"Heart": "", "GTV_a": ""}, {"Heart": "", "Lung": ""}], ("Heart", "Lung")),
        ([{"GTV_a": "GTV"}, {"GTV_b": "GTV"}], ("GTV_a", "GTV_b")),
    ],
)
def test_a_small_or_oddly_typed_export_keeps_its_anatomy(patients, learned, image, tmp_path):
    assert read_dataset(cohort(tmp_path, image, patients)).structures == learned


def test_an_export_without_anatomy_says_so(image, tmp_path):
    with pytest.raises(DataError, match=r"no ROI is anatomy: 'Couch' \(of type SUPPORT\)\. Name any with --structures"):
        read_dataset(cohort(tmp_path, image, [{"Couch": "SUPPORT"}]))


def test_the_config_lines_that_check_prints_join_the_spellings(image, tmp_path, medcss):
    names = [
        ("Parotid_L", "Parotid_R"),
        ("Parotid_L", "Parotid_R"),
        ("Lt Parotid", 'right "parotid" gland'),
        ("Parotid_L",),
    ]
    data = cohort(tmp_path / "data", image, [dict.fromkeys(own, "ORGAN") for own in names])
    lines = medcss("check", data).err.split("put in the config:\n")[1].split("note:")[0]
    assert tomllib.loads(lines)["structures"]["Parotid_L"] == {"aliases": ["Lt Parotid"]}
    (tmp_path / "config.toml").write_text(lines)
    report = medcss("check", data, "--config", tmp_path / "config.toml", "--json").json
    assert [(own["name"], own["annotated"]) for own in report["structures"]] == [("Parotid_L", 4), ("Parotid_R", 3)]
    assert report["spellings"] == []
    assert "[structures.left_parotid]" in medcss("check", data, "--structures", "left_parotid", code=1).err


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        *[("Parotid_L", other, True) for other in ("left_parotid", "LParotid", "PAROTID LT", "Partoid_L")],
        *[("Parotid_L", other, False) for other in ("Parotid_R", "Parotid", "Parotids", "Parotid_L_PRV")],
        ("Glnd_Submand_R", "right submandibular gland", True),
        ("OpticNrv_L", "left_optic_nerve", True),
        ("Bone_Mandible", "mandible", True),
        ("Cavity_Oral", "OralCavity", True),
        ("SpinalCord", "Cord", True),
        ("Esophagus", "Oesophagus", True),
        ("Lung_LUL", "Lung_RUL", False),
        ("GTV", "CTV", False),
        ("ileum", "ilium", False),
        ("Rib01_L", "Rib02_L", False),
        ("vertebra_L4", "vertebra_left_4", False),
        ("肝", "脾", False),
    ],
)
def test_spellings_are_alike_but_sides_and_numbers_are_not(first, second, alike):
    assert bool(find_spellings([{first}, {second}])) == alike
    assert find_spellings([{first, second}]) == []


OLD, NEW = {"StructureSetDate": "20240301"}, {"StructureSetDate": "20240301", "StructureSetTime": "0900"}


@pytest.mark.parametrize(
    ("taken", "passed", "why"),
    [
        (OLD | {"ApprovalStatus": "APPROVED"}, NEW | {"ApprovalStatus": "UNAPPROVED"}, "approved structure set"),
        (NEW | {"ApprovalStatus": "APPROVED"}, OLD | {"ApprovalStatus": "APPROVED"}, "newer structure set"),
        (NEW, {}, "newer structure set"),
        (OLD, NEW | {"ApprovalStatus": "REJECTED"}, "REJECTED"),
    ],
)
@pytest.mark.parametrize("files", ["ab", "ba"])
def test_the_approved_structure_set_is_taken_then_the_newest(
    taken, passed, why, files, slices, image, tmp_path, caplog
):
    save(tmp_path / files[0], planned(slices, image, {"Heart": ""}, 4, **taken))
    save(tmp_path / files[1], planned(slices, image, {"heart": "", "Lung": ""}, 5, **passed))
    assert list(voxels(tmp_path).values()) == [16]
    assert why in caplog.text


def test_other_sets_add_what_is_disjoint_or_asked_for(slices, image, tmp_path):
    save(tmp_path / "a", planned(slices, image, {"Heart": ""}, 4, **NEW))
    save(tmp_path / "b", planned(slices, image, {"Heart": "", "Lung": ""}, 5, **OLD))
    save(tmp_path / "c", planned(slices, image, {"Liver": ""}, 3, **OLD))
    assert voxels(tmp_path) == {"Heart": 16, "Liver": 9}
    masks = read_dataset(tmp_path, "Heart,Lung").cases[0].load_labels(image, ["Heart", "Lung"]).masks
    assert [mask.voxels for mask in masks.values()] == [16, 25]


def test_copies_are_one_but_versions_that_nothing_tells_apart_are_refused(slices, image, masks, tmp_path, medcss):
    for name in "ab":
        save(tmp_path / name, planned(slices, image, {"Heart": ""}, StructureSetLabel=name))
        write_seg(tmp_path / f"{name}.seg", slices, masks["organ"].T, "BINARY", ["organ"])
    assert (voxels(tmp_path), medcss("check", tmp_path).err) == ({"Heart": 16, "organ": 80}, "")
    save(tmp_path / "c", planned(slices, image, {"Heart": ""}, 5))
    assert "annotated more than once" in medcss("check", tmp_path, code=1).err


def test_rois_of_the_very_same_name_are_joined(slices, image, tmp_path, caplog):
    contours = {name: [to_patient(image.affine, square(0.5, 2.5, k))] for name, k in (("a", 1), ("b", 2))}
    dataset = structure_set(slices, contours)
    dataset.StructureSetROISequence[1].ROIName = "a"
    save(tmp_path / "RS", dataset)
    assert (voxels(tmp_path), "numbers 1, 2; they are joined" in caplog.text) == ({"a": 8}, True)


def reference(source):
    return item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID)


@pytest.mark.parametrize("other", [{"AcquisitionNumber": 2}, {"SeriesInstanceUID": make_uid(3), "SeriesNumber": 3}])
def test_each_roi_goes_to_the_images_that_it_names(other, image, tmp_path, convert, caplog):
    first = moved(ct_slices(image), image, range(7), AcquisitionNumber=1)
    second = moved(first, image, range(7), **other)
    dataset = planned(first + second, image, {"early": "", "late": ""})
    for roi, own in zip(dataset.ROIContourSequence, (first, second), strict=True):
        roi.ContourSequence[0].ContourImageSequence = [reference(own[2])]
    path = save(tmp_path / "RS", dataset)
    save_all(tmp_path / "a", first)
    assert (voxels(tmp_path), "'late' left out" in caplog.text) == ({"early": 16}, True)
    assert "'late' left out" in convert(tmp_path / "a", "--labels", path)[2]
    save_all(tmp_path / "b", second)
    cases = read_dataset(tmp_path).cases
    assert [(case.files[0].parent.name, case.structures) for case in cases] == [("a", ("early",)), ("b", ("late",))]


@pytest.mark.parametrize("place", ["frames", "file"])
def test_a_seg_goes_to_its_source_images(place, slices, image, masks, tmp_path):
    save_all(tmp_path / "later", later := ct_slices(image, series=3))
    write_seg(tmp_path / "SEG", later, masks["organ"].T, "BINARY", ["organ"])

    def name_only_images(seg):
        del seg.ReferencedSeriesSequence
        seg.SourceImageSequence = list(map(reference, later)) if place == "file" else []
        for group in seg.PerFrameFunctionalGroupsSequence if place == "file" else ():
            del group.DerivationImageSequence

    edit(tmp_path / "SEG", name_only_images)
    assert [case.name for case in read_dataset(tmp_path).cases] == ["P001_CT3"]


def predict(source, folder, masks, format="rtstruct", append=False, **options):
    [case] = find_scans(source, append=append)
    return write_segmentation(segmentation_of(case.load_image(), masks), case, folder, format=format, **options)[0]


def test_types_and_colours_are_learned_and_the_config_wins(image, masks, tmp_path):
    cohort(tmp_path / "data", image, [{"Heart": kind, "GTV": "GTV"} for kind in ("", "CAVITY", "ORGAN", "ORGAN")])
    learned = read_dataset(tmp_path / "data").appearances
    assert learned["Heart"] == Appearance(colour="#ff8000", roi_type="ORGAN")
    styles = with_appearances({"Heart": Style(colour="#0000ff"), "GTV": Style(roi_type="CTV")}, learned)
    scan = save_all(tmp_path / "new", ct_slices(image))
    drawn = dict(zip(("Heart", "GTV"), masks.values(), strict=True))
    written = dcmread(predict(scan, tmp_path / "out", drawn, styles=styles))
    assert [roi.ROIDisplayColor for roi in written.ROIContourSequence] == [[0, 0, 255], [255, 128, 0]]
    assert [roi.RTROIInterpretedType for roi in written.RTROIObservationsSequence] == ["ORGAN", "CTV"]
    predict(scan, scan, drawn, "seg", styles=styles)
    assert read_dataset(scan, reviewed=True).appearances["GTV"].colour == "#ff8000"


def test_a_seg_can_keep_its_empty_frames(slices, masks, tmp_path):
    seg = hd.seg.segread(predict(tmp_path, tmp_path, masks, "seg", keep_empty_frames=True))
    assert seg.NumberOfFrames == 2 * len(slices)
    pixels = seg.get_pixels_by_source_instance([source.SOPInstanceUID for source in slices])
    assert np.array_equal(pixels.T, list(masks.values()))


@pytest.fixture
def clinical(slices, image, tmp_path):
    """An approved structure set in Latin-1, with a private tag, and an ROI that has no contours."""
    tags = {"ApprovalStatus": "APPROVED", "ReviewerName": "Müller", "StructureSetLabel": "Planning CT 1", **OLD}
    dataset = planned(slices, image, {"Rückenmark": "ORGAN", "Organ": "ORGAN", "Couch": "SUPPORT"}, **tags)
    del dataset.ROIContourSequence[2].ContourSequence
    for roi in dataset.StructureSetROISequence:
        roi.ROIGenerationAlgorithm = ""
    [study] = dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    study.update(
        item(ReferencedSOPClassUID="1.2.840.10008.3.1.2.3.1", ReferencedSOPInstanceUID=dataset.StudyInstanceUID)
    )
    dataset.ROIContourSequence[0].private_block(0x3263, "vendor", create=True).add_new(1, "OB", b"kept")
    return save(tmp_path / "RS", dataset)


def test_appending_leaves_the_existing_rois_untouched(clinical, slices, image, masks, tmp_path):
    save(tmp_path / "draft", planned(slices, image, {"Organ": ""}, 6, **NEW))
    before, content = dcmread(clinical), clinical.read_bytes()
    for _ in range(2):  # the second run finds the result of the first in the export
        after = dcmread(path := predict(tmp_path, tmp_path / "out", masks, append=True))
        names = [(roi.ROINumber, roi.ROIName) for roi in after.StructureSetROISequence]
        assert names == list(enumerate(["Rückenmark", "Organ", "Couch", "ring", "organ_medcss"], start=1))
        (tmp_path / "draft").unlink(missing_ok=True)
    assert after.ROIContourSequence[0].pop(0x32631001).value == before.ROIContourSequence[0].pop(0x32631001).value
    for keyword in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
        assert list(after[keyword].value[:3]) == list(before[keyword].value)
    assert (after.ApprovalStatus, "ReviewerName" in after, clinical.read_bytes()) == ("UNAPPROVED", False, content)
    assert after.PredecessorStructureSetSequence[0].ReferencedSOPInstanceUID == before.SOPInstanceUID
    assert {after.SOPInstanceUID, after.SeriesInstanceUID}.isdisjoint({before.SOPInstanceUID, before.SeriesInstanceUID})
    if shutil.which("dciodvfy"):
        report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, check=False).stderr
        assert "RTStructureSet" in report and "Error" not in report


def test_of_an_appended_set_only_the_unchanged_rois_of_medcss_are_no_ground_truth(clinical, masks, tmp_path):
    path = predict(tmp_path, tmp_path / "out", masks, append=True)
    assert voxels(tmp_path) == {"Rückenmark": 16, "Organ": 16}
    clinical.unlink()
    assert voxels(tmp_path) == {"Rückenmark": 16, "Organ": 16}
    edit(path, lambda rt: rt.ROIContourSequence[3].ContourSequence.pop())
    assert np.array_equal(read_masks(tmp_path)["organ_medcss"], masks["organ"])


@pytest.mark.parametrize("found", [True, False])
def test_of_an_appended_set_compare_scores_what_medcss_drew(clinical, masks, tmp_path, tmp_path_factory, found):
    truth, drawn, out = read_masks(tmp_path)["Organ"], masks["organ"] & found, tmp_path_factory.mktemp("out")
    predict(tmp_path, out, {"organ": drawn}, append=True)
    scores = compare(out, tmp_path).structures
    assert list(scores) == ["Organ"] and scores["Organ"].dice == pytest.approx(overlap(truth, drawn))


def test_an_erased_roi_of_medcss_is_absent_and_an_empty_one_of_another_is_unknown(slices, masks, tmp_path, caplog):
    def erase(dataset):
        for roi in dataset.ROIContourSequence:
            del roi.ContourSequence
        dataset.StructureSetROISequence[1].ROIGenerationAlgorithm = "MANUAL"

    edit(predict(tmp_path, tmp_path, dict.fromkeys(("organ", "template"), masks["organ"])), erase)
    assert voxels(tmp_path) == {"organ": 0} and not caplog.text


def test_a_template_is_extended_a_damaged_set_is_refused_and_none_gives_a_notice(
    slices, image, masks, tmp_path, caplog
):
    for _ in range(2):
        assert len(dcmread(predict(tmp_path, tmp_path / "out", masks, append=True)).StructureSetROISequence) == 2
    assert caplog.text.count("no structure set to append to") == 2
    template = structure_set(slices, {"Heart": []})
    path = save(tmp_path / "RS", template)
    assert len(dcmread(predict(tmp_path, tmp_path / "out", masks, append=True)).StructureSetROISequence) == 3
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match="RS: truncated"):
        predict(tmp_path, tmp_path / "out", masks, append=True)


def test_a_set_that_is_nested_too_deep_is_not_extended(clinical, masks, tmp_path):
    inner = item()
    for _ in range(40):
        inner = item(ContentSequence=[inner])
    edit(clinical, lambda dataset: dataset.update(inner))
    with pytest.raises(DataError, match=r"RS: .* nested more than 32 deep"):
        predict(tmp_path, tmp_path / "out", masks, append=True)
