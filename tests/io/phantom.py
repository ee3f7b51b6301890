"""A small scan that is non-square, anisotropic, oblique and asymmetric, and comparisons in the patient's space."""

import itertools
import json

import nibabel
import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from medcss.io.volume import Volume

SHAPE = (19, 15, 7)
AXIS_ORDERS = list(itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)))
FLIP_XY = np.diag([-1.0, -1, 1, 1])


def phantom(seed=0):
    """A CT and its masks: a ring with an island in its hole, and a lone organ. Both touch an edge of the scan."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", (9, -6, 14), degrees=True).as_matrix() @ np.diag([-0.8, -1.1, 2.5])
    affine[:3, 3] = (31.5, -112.25, 407)
    ring, organ = np.zeros((2, *SHAPE), bool)
    ring[0:10, 2:12, 1:6] = True
    ring[2:8, 4:10, 2:5] = False
    ring[4, 6:8, 3] = ring[10, 12, 1] = True
    organ[13:19, 1:5, 0:3] = organ[13:15, 5:9, 1] = True
    array = np.random.default_rng(seed).integers(-1000, -900, SHAPE) + 1100 * ring + 950 * organ
    return Volume(array.astype(np.int16)[None], affine, "CT"), {"ring": ring, "organ": organ}


def numbered(masks):
    return sum(value * mask.astype(np.uint8) for value, mask in enumerate(masks.values(), start=1))


def reorder(array, affine, order, signs):
    """The same voxels in the patient, stored in another axis order."""
    turned = nibabel.Nifti1Image(array.astype(np.int16), affine).as_reoriented(np.column_stack([order, signs]))
    return np.asarray(turned.dataobj).astype(array.dtype), turned.affine


def assert_same_in_patient(array, affine, expected, expected_affine, mm=0.02, rtol=0):
    found, wanted = (
        nibabel.as_closest_canonical(nibabel.Nifti1Image(np.asarray(a, np.float32), m))
        for a, m in ((array, affine), (expected, expected_affine))
    )
    np.testing.assert_allclose(found.dataobj, wanted.dataobj, rtol=rtol)
    corners = list(itertools.product(*((0, n - 1) for n in found.shape[:3])))
    places = [nibabel.affines.apply_affine(image.affine, corners) for image in (found, wanted)]
    np.testing.assert_allclose(*places, atol=mm, rtol=0)


def save(path, array, affine):
    """Write with a library that is not medcss: nibabel for NIfTI and MGH, and ITK for the rest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    array = array.astype(np.uint8) if array.dtype == bool else array
    lower = path.with_name(path.name.lower())
    if lower.suffix in (".mgz", ".mgh"):
        nibabel.MGHImage(array, affine).to_filename(lower)
    elif lower.suffix == ".hdr":
        nibabel.Nifti1Pair(array, affine).to_filename(lower)
    elif ".nii" in lower.name:
        nibabel.Nifti1Image(array, affine, dtype=array.dtype).to_filename(lower)
    else:
        image, lps = sitk.GetImageFromArray(array.transpose(2, 1, 0, *range(3, array.ndim))), FLIP_XY @ affine
        spacing = np.linalg.norm(lps[:3, :3], axis=0)
        image.SetSpacing(spacing)
        image.SetDirection((lps[:3, :3] / spacing).ravel())
        image.SetOrigin(lps[:3, 3])
        sitk.WriteImage(image, lower, useCompression=True)
    return lower.rename(path)


def from_itk(image):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()
    return sitk.GetArrayFromImage(image).swapaxes(0, 2), FLIP_XY @ affine


def load(path):
    image = nibabel.load(path)
    return np.asarray(image.dataobj), image.affine


def write_datalist(folder, cases=1, **fields):
    for n in range(cases):
        image, masks = phantom(n)
        save(folder / f"scans/c{n}.nii.gz", image.array[0], image.affine)
        save(folder / f"masks/c{n}.nii.gz", numbered(masks), image.affine)
    entries = [{"image": f"./scans/c{n}.nii.gz", "label": f"./masks/c{n}.nii.gz"} for n in range(cases)]
    content = {"modality": {"0": "CT"}, "labels": {"0": "background", "1": "ring", "2": "organ"}, "training": entries}
    (folder / "dataset.json").write_text(json.dumps(content | fields, indent=1, ensure_ascii=False), encoding="utf-8")
    return folder / "dataset.json"
