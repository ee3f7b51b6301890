"""From a planning system's export to contours for it, with no conversion in between."""

import numpy as np
import pytest

from medcss.io.dataset import read_dataset
from tests.helpers import edited, voxels
from tests.io.export import write_export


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
