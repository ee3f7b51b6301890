"""From a planning system's export to contours for it, with no conversion in between."""

import numpy as np
import pytest
from pydicom import dcmread

from medcss.io.dataset import read_dataset
from medcss.io.volume import Volume
from medcss.phantom import patient
from tests.helpers import edited, voxels
from tests.io.export import item, row_contours, save, save_all, structure_set, write_export
from tests.io.test_dicom_channels import PET, TRACER, series


def test_real_scans_as_a_dicom_export_give_the_same_result_as_nifti(medcss, real_data, tmp_path):
    def first_three(listing):
        del listing["training"][3:]

    datalist = edited(real_data / "head_neck" / "step1.json", tmp_path, first_three)
    for number, case in enumerate(read_dataset(datalist, "mandible").cases):
        masks = {"Mandible": case.load_labels(image := case.load_image(), ["mandible"]).masks["mandible"].full()}
        write_export(tmp_path / "export" / str(number), image, masks, patient_id=f"P{number}")
    results = []
    for name, data, format in (("nifti", datalist, "nifti"), ("dicom", tmp_path / "export", "rtstruct")):
        medcss("init", tmp_path / name)
        medcss("add", tmp_path / name, data, "--structures", "mandible", "--iterations", 60)
        cases = medcss(
            "predict", tmp_path / name, data, "-o", tmp_path / f"{name}-out", "--format", format, "--json"
        ).json
        results.append([case["volumes_ml"]["mandible"] for case in cases["cases"]])
    assert results[1] == pytest.approx(results[0], rel=1e-4) and min(results[0]) > 30
    medcss(
        "convert", tmp_path / "export/0/CT", "--labels", cases["cases"][0]["files"][0], "-o", tmp_path / "back/0.nii.gz"
    )
    np.testing.assert_array_equal(
        voxels(tmp_path / "back/0.nii.gz"), voxels(min((tmp_path / "nifti-out").glob("*.nii.gz")))
    )


def pet_ct(folder, seed, *, with_pet=True):
    """A planning export of a generated patient, whose stomach is hot on PET."""
    image, masks = patient(seed)
    ct = series(image, 2, f"P{seed}")
    save_all(folder / "CT", ct)
    drawn = {name: row_contours(masks[organ], image.affine) for name, organ in (("GTV", "stomach"), ("Couch", "spine"))}
    labels = structure_set(ct, drawn)
    labels.ROIContourSequence[0].ROIDisplayColor = [1, 2, 3]
    labels.RTROIObservationsSequence = [item(ReferencedROINumber=1, RTROIInterpretedType="GTV")]
    save(folder / "RS.dcm", labels)
    activity = (2000 * (image.array[0] > -500) + 20000 * masks["stomach"])[::2, ::2]
    tags = PET | {"RadiopharmaceuticalInformationSequence": [item(**TRACER)]}
    pet = series(Volume(activity, image.affine @ np.diag([2, 2, 1, 1])), 3, f"P{seed}", **tags)
    save_all(folder / "PET", pet if with_pet else [])
    return folder


def test_a_pet_ct_planning_export_is_learned_and_appended_to(medcss, tmp_path):
    for seed in range(3):
        pet_ct(tmp_path / "export" / str(seed), seed)
    site, new, out = tmp_path / "site", pet_ct(tmp_path / "new", 9), tmp_path / "out"
    medcss("init", site)
    assert "'Couch'" in medcss("add", site, tmp_path / "export", "--iterations", 40).err
    assert medcss("evaluate", site, new, "--json").json["mean_dice"] > 0.7
    [case] = medcss("predict", site, new, "-o", out, "--append", "--json").json["cases"]
    written = dcmread(case["files"][0])
    assert [roi.ROIName for roi in written.StructureSetROISequence] == ["GTV", "Couch", "GTV_medcss"]
    assert written.ROIContourSequence[2].ROIDisplayColor == [1, 2, 3]
    assert written.RTROIObservationsSequence[-1].RTROIInterpretedType == "GTV"
    assert medcss("predict", site, new, "-o", out, "--append", "--json").json["cases"][0]["up_to_date"]
    medcss("predict", site, new, "-o", out, "--format", "rtstruct")
    assert len(dcmread(case["files"][0]).StructureSetROISequence) == 1
    ct_only = pet_ct(tmp_path / "ct", 8, with_pet=False)
    assert "takes CT and PT together" in medcss("predict", site, ct_only, "-o", out, code=1).err
