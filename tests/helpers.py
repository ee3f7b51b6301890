"""What the tests of whole sites share."""

import json
import sys

import nibabel
import numpy as np
import pytest

from medcss import Site
from medcss.phantom import patient
from medcss.training.cache import CaseCache, Mixture

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def snapshot(folder):
    return {
        file.relative_to(folder): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and file.stat().st_size
    }


def overlap(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def masks_of(site, image=None):
    return {name: mask.full() for name, mask in site.segment(image or patient(0)[0]).masks.items()}


def nephrectomy(seed):
    """A generated patient with duller tissue in the place of the left kidney."""
    image, masks = patient(seed)
    image.array[0][masks["left_kidney"]] -= 80
    return image


def assert_same_masks(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].any()
        np.testing.assert_array_equal(first[name], second[name])


def new_site(folder, method=None, settings=""):
    (config := folder.with_suffix(".toml")).write_text(settings)
    return Site.create(folder, method=method, config=config)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def edited(datalist, folder, edit):
    """A copy of a datalist in another folder, as `edit` leaves it."""
    listing = json.loads(datalist.read_text())
    for case in listing["training"]:
        case |= {part: str(datalist.parent / case[part]) for part in ("image", "label")}
    edit(listing)
    folder.mkdir(exist_ok=True)
    (copy := folder / datalist.name).write_text(json.dumps(listing))
    return copy


def write_separate(folder, cases):
    """Cases of (Volume, masks) in TotalSegmentator's layout, in which masks may overlap or be missing."""
    for number, (image, masks) in enumerate(cases):
        (folder / f"s{number}" / "segmentations").mkdir(parents=True)
        nibabel.Nifti1Image(image.array[0], image.affine).to_filename(folder / f"s{number}" / "ct.nii.gz")
        for name, mask in masks.items():
            file = folder / f"s{number}" / "segmentations" / f"{name}.nii.gz"
            nibabel.Nifti1Image(mask.astype(np.uint8), image.affine).to_filename(file)
    return folder


def mixture_of(*cases):
    cache, mixture = CaseCache(), Mixture()
    for case in cases:
        cache.add(case, None)
    mixture.parts["all"], mixture.sparse = (cache, 1), any(case.skipped for case in cases)
    return mixture
