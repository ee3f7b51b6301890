"""Several series as the channels of one scan, PET in SUV, and cines."""

import shutil

import numpy as np
import pytest
from pydicom import dcmread, uid
from scipy import ndimage

from medcss.errors import DataError
from medcss.io.channel_names import channel_names, for_step, missing_channels, sequence_name
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.dicom.export import listed_labels, listed_scan
from medcss.io.outputs.write import write_segmentation
from medcss.io.volume import Volume
from tests.io.export import ct_slices, item, make_uid, row_contours, save, save_all, structure_set
from tests.io.phantom import load
from tests.io.test_dicom_series import another
from tests.io.test_writers import segmentation_of

TRACER = {"RadionuclideTotalDose": 350e6, "RadionuclideHalfLife": 6588, "RadiopharmaceuticalStartTime": "090000"}
PET = {
    **{"SOPClassUID": uid.PositronEmissionTomographyImageStorage, "Modality": "PT", "Units": "BQML"},
    **{"CorrectedImage": ["DECY", "ATTN"], "DecayCorrection": "START", "PatientWeight": 70},
    **{"SeriesDate": "20240229", "SeriesTime": "104948", "AcquisitionTime": "105500"},
}
"""One half-life after the injection, so that 2,500 Bq/ml are an SUV of 1."""


def series(image, number, patient="P1", **tags):
    return [another(dataset, **tags) for dataset in ct_slices(image, patient_id=patient, series=number)]


def pet_of(image, number=4, patient="P1", tracer=TRACER, **tags):
    """On a grid twice as coarse and flipped. Its activity rises by 500 Bq/ml with each voxel along the CT's i."""
    affine = image.affine @ np.array([[-2, 0, 0, 18], [0, 2, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]])
    activity = np.broadcast_to(500 * (18 - 2 * np.arange(10))[:, None, None], (10, 8, 4))
    tags = PET | {"RadiopharmaceuticalInformationSequence": [item(**tracer)]} | tags
    return series(Volume(activity, affine), number, patient, **tags)


def mr_of(image, number, description, patient="P1"):
    tags = {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "SeriesDescription": description}
    return series(Volume(image.array + 1000 + number, image.affine), number, patient, **tags)


def export(folder, labelled, contours, *others):
    for own in (labelled, *others):
        save_all(folder / str(own[0].SeriesNumber), own)
    save(folder / "RS", structure_set(labelled, contours))
    return folder


@pytest.fixture
def organ(image, masks):
    return {"organ": row_contours(masks["organ"], image.affine)}


@pytest.fixture
def pet_ct(image, organ, tmp_path):
    uncorrected = pet_of(image, 5, CorrectedImage="DECY")
    return export(tmp_path / "export", series(image, 9), organ, pet_of(image), uncorrected)


def test_pet_joins_its_ct_by_position_in_suv(pet_ct, image, masks, caplog):
    [case] = read_dataset(pet_ct).cases
    scan = case.load_image()
    assert (case.name, scan.channel_names) == ("P1_CT9", ("CT", "PT"))
    assert np.array_equal(scan.array[0], image.array[0])
    assert np.allclose(scan.array[1], np.arange(19)[:, None, None] / 5, atol=1e-3)
    assert np.array_equal(case.load_labels(scan, ["organ"]).masks["organ"].full(), masks["organ"])
    assert "CT, PT are read as the channels" in caplog.text
    assert len(read_dataset(pet_ct, channels=[("CT",)]).cases[0].load_image().array) == 1


def test_the_order_of_channels_depends_on_neither_numbers_nor_labels(image, organ, tmp_path):
    for patient, (t1c, t2, flair) in {"A": (3, 4, 5), "B": (7, 6, 2)}.items():
        named = {"t1_mprage_post": t1c, "AX T2 FSE": t2, "t2_tirm_dark-fluid": flair}
        first, *others = (mr_of(image, named[text], text, patient) for text in sorted(named, key=named.get))
        export(tmp_path / patient, first, organ, *others, *([mr_of(image, 9, "DWI", "A")] if patient == "A" else []))
    scans = [case.load_image() for case in read_dataset(tmp_path).cases]
    assert [scan.channel_names for scan in scans] == [("T1c", "T2", "FLAIR")] * 2
    assert [(scan.array - image.array - 1000).mean((1, 2, 3)).tolist() for scan in scans] == [[3, 4, 5], [7, 6, 2]]


@pytest.mark.parametrize("reason", ["a patient lacks it", "another frame", "elsewhere", "each is labelled", "twice"])
def test_series_stay_apart(reason, image, organ, tmp_path):
    far = Volume(image.array, image.affine + 200 * np.eye(4, k=3))
    other = mr_of(far if reason == "elsewhere" else image, 3, "T2")
    if reason == "another frame":
        other = [another(dataset, FrameOfReferenceUID=make_uid("moved")) for dataset in other]
    export(tmp_path / "1", mr_of(image, 2, "T1"), organ, other, *([mr_of(image, 4, "T2")] * (reason == "twice")))
    if reason == "a patient lacks it":
        export(tmp_path / "2", mr_of(image, 2, "T1", "P2"), organ)
    if reason == "each is labelled":
        save(tmp_path / "RS2", structure_set(other, organ))
    channels = [len(case.load_image().array) for case in read_dataset(tmp_path).cases]
    assert channels == [1] * (1 + (reason in ("a patient lacks it", "each is labelled")))


@pytest.mark.parametrize(
    ("steps", "cases"),
    [
        ([("CT",)], {"P1_PT4": 1, "P1_PT5": 1, "P1_CT9": 1}),
        ([("PT", "CT"), ("CT",)], {"P1_PT5": 1, "P1_CT9": 2}),
        ([("CT", "PT"), ("PT",)], {"P1_PT4": 1, "P1_PT5": 1, "P1_CT9": 2}),
        ([("CT", "T2")], {"P1_PT4": 1, "P1_PT5": 1, "P1_CT9": 1}),
    ],
)
def test_prediction_joins_only_what_a_step_takes_together(steps, cases, pet_ct):
    assert {case.name: len(case.load_image().array) for case in find_scans(pet_ct, channels=steps)} == cases


def test_each_step_gets_its_own_channels_or_a_reason(pet_ct, image):
    scan = find_scans(pet_ct, channels=[("CT", "PT")])[-1].load_image()
    assert np.array_equal(for_step(scan, ("PT", "CT"), 2).array, scan.array[::-1])
    alone = for_step(scan, (), 1)
    assert (alone.modality, np.array_equal(alone.array, image.array)) == ("CT", True)
    assert (
        missing_channels(scan, ("PT", "CT")) is missing_channels(Volume(scan.array, scan.affine), ("CT", "PT")) is None
    )
    assert "takes T1 and T2 together" in missing_channels(scan, ("T1", "T2"))
    assert "has 1 channel" in missing_channels(image, ("CT", "PT"))


def test_a_channel_is_never_picked_among_several(pet_ct, image):
    save_all(pet_ct / "6", pet_of(image, 6))
    with pytest.raises(DataError, match="2 volumes could be its PT channel, in series 4, 6"):
        find_scans(pet_ct, channels=[("CT", "PT")])[-1].load_image()


def test_listed_folders_are_channels_in_the_order_given(pet_ct, image):
    scan = listed_scan([pet_ct / "4", pet_ct / "9"]).load()
    assert (scan.channel_names, scan.shape) == (("PT", "CT"), (10, 8, 4))
    assert np.abs(scan.array[1] - image.array[0, ::-2, ::2, ::-2]).max() < 0.1
    with pytest.raises(DataError, match="frames of reference differ"):
        listed_scan([pet_ct / "9", save_all(pet_ct / "other", pet_of(image, patient="P2"))]).load()


def test_a_listed_structure_set_may_lie_on_any_channel(pet_ct, masks):
    for folders, expected in (("94", masks["organ"]), ("49", masks["organ"][::-2, ::2, ::-2])):
        scan = listed_scan([pet_ct / folder for folder in folders])
        [labels] = listed_labels(pet_ct / "RS", scan)
        assert np.array_equal(labels.read(scan.load(), ["organ"]).masks["organ"].full(), expected)
    assert listed_labels(pet_ct / "RS", scan, annotated=["liver"])[0].names == []
    assert "is no RTSTRUCT or SEG" in listed_labels(pet_ct / "9/IM0000", scan)[0].problem


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *[(text, "T1c") for text in ("t1ce", "T1+C", "Ax T1 FSPGR post", "t1gd", "t1c", "T1W_3D_TFE KM")],
        *[(text, "T1") for text in ("T1w", "t1n", "T1 FLAIR", "t1 pre contrast", "sT1W_3D", "MPRAGE")],
        *[(text, "FLAIR") for text in ("T2 FLAIR", "t2f", "T2FLAIR", "t2_tirm_tra_dark-fluid")],
        *[("t2_tse_tra", "T2"), ("ep2d_diff_tra_ADC", "ADC"), ("T2*", "SWI"), ("T12 spine", None), ("survey", None)],
    ],
)
def test_sequences_are_named_from_their_descriptions(text, name):
    assert sequence_name(text) == name


def test_declared_channels_are_named_only_if_each_is_clear():
    assert channel_names(["SUV", "CTres"]) == ("PT", "CT")
    assert channel_names(["MR", "T2"]) == channel_names(["T2", "t2w"]) == channel_names(["CT"]) == ()


@pytest.mark.parametrize(
    ("tags", "tracer", "suv"),
    [
        ({}, {}, 3.6),
        ({"DecayCorrection": "ADMIN"}, {}, 1.8),
        (
            {
                "SeriesDate": "20240301",
                "SeriesTime": "0800",
                "AcquisitionDate": "20240229",
                "AcquisitionTime": "104948",
            },
            {},
            3.6,
        ),
        ({"SeriesTime": "004948", "AcquisitionTime": "0055"}, {"RadiopharmaceuticalStartTime": "2300"}, 3.6),
        ({}, {"RadiopharmaceuticalStartDateTime": "19990101090000"}, 3.6),
        ({}, {"RadiopharmaceuticalStartDateTime": "20240227104948", "RadionuclideHalfLife": 86400}, 7.2),
        ({"PatientWeight": 70000}, {"RadionuclideTotalDose": 350}, 3.6),
        ({"Units": "GML"}, {}, 9000),
        ({"PatientWeight": None}, {}, "no usable PatientWeight"),
        ({"Units": "CNTS"}, {}, "Units are 'CNTS'"),
        ({"DecayCorrection": "NONE"}, {}, "corrected for decay"),
        ({}, {"RadiopharmaceuticalStartTime": ""}, "time of the injection or of the scan is missing"),
    ],
)
def test_pet_is_in_suv_where_its_tags_allow(tags, tracer, suv, image, tmp_path, convert):
    array, _, notices = convert(save_all(tmp_path / "PET", pet_of(image, tracer=TRACER | tracer, **tags)))
    assert array.max() == pytest.approx(9000 if isinstance(suv, str) else suv, rel=1e-5)
    assert suv in notices if isinstance(suv, str) else notices == ""


def test_a_real_pet_ct_is_one_case_with_the_labels_of_both(real_data, tmp_path):
    for name in ("rtstruct_ct", "rtstruct_pet"):
        shutil.copytree(real_data / "dicom" / name, tmp_path / name, ignore=shutil.ignore_patterns("ref_*"))
    [case] = (dataset := read_dataset(tmp_path)).cases
    scan = case.load_image()
    pet, affine = load(real_data / "dicom/rtstruct_pet/ref_image.nii.gz")
    expected = ndimage.affine_transform(
        pet.squeeze().astype(float), np.linalg.solve(affine, scan.affine), output_shape=scan.shape, order=1, cval=np.nan
    )
    inside = ~np.isnan(expected)
    assert inside.mean() > 0.8 and np.allclose(scan.array[1][inside], expected[inside], atol=0.02)
    on_ct, on_pet = (mask.full() for mask in case.load_labels(scan, dataset.structures).masks.values())
    [alone] = read_dataset(tmp_path / "rtstruct_pet").cases
    drawn = alone.load_labels(own := alone.load_image(), ["GTV_Mass_PET"]).masks["GTV_Mass_PET"]
    assert on_pet.sum() * scan.voxel_ml == pytest.approx(drawn.voxels * own.voxel_ml, rel=0.05)
    assert 2 * (on_ct & on_pet).sum() / (on_ct.sum() + on_pet.sum()) > 0.7


def cine(image, layout):
    """Three phases, each brighter by 10, whose trigger times drift from slice to slice."""
    frames = []
    for phase in (2, 0, 1):
        for k, dataset in enumerate(mr_of(image, 0, "cine")):
            tags = {"RescaleIntercept": 10 * phase - 2024, "InstanceNumber": phase + 1}
            tags |= (
                {"AcquisitionTime": f"10{phase}0{k}0"} if layout == "dynamic" else {"TriggerTime": phase * (40 + k % 2)}
            )
            tags |= {"SeriesInstanceUID": make_uid(k), "SeriesNumber": 8 + k} if layout == "a series a slice" else {}
            frames.append(another(dataset, **tags))
    return frames


@pytest.mark.parametrize("layout", ["one series", "a series a slice", "dynamic"])
def test_a_cine_is_a_case_for_each_frame(layout, image, tmp_path):
    cases = find_scans(save_all(tmp_path, cine(image, layout)))
    assert [case.name[-6:] for case in cases] == [
        f"{'_time' if layout == 'dynamic' else 'phase'}{n}" for n in (1, 2, 3)
    ]
    assert [np.unique(case.load_image().array - image.array).tolist() for case in cases] == [[0], [10], [20]]


def test_contours_on_a_cine_of_many_series_name_each_and_find_their_phase(image, masks, tmp_path):

    case = find_scans(save_all(tmp_path, cine(image, "a series a slice")))[1]
    [path] = write_segmentation(segmentation_of(image, masks), case, tmp_path, format="rtstruct")
    [study] = dcmread(path).ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    assert len(study.RTReferencedSeriesSequence) == 7
    assert [own.name for own in read_dataset(tmp_path, reviewed=True).cases] == [case.name]
    with pytest.raises(DataError, match="several series, and a SEG"):
        write_segmentation(segmentation_of(image, masks), case, tmp_path, format="seg")
