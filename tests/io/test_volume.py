"""A Volume in memory: what it accepts, other libraries' images, and channels from other grids."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import map_coordinates

from medcss.errors import DataError
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.outputs.write import write_segmentation
from medcss.io.volume import Volume
from tests.io.phantom import assert_same_in_patient, from_itk, numbered, reorder, save, write_datalist
from tests.io.test_writers import segmentation_of

VOXELS = np.ones((4, 5, 6))


@pytest.mark.parametrize(
    ("array", "affine", "message"),
    [
        (VOXELS[None, None], np.eye(4), "shape"),
        (VOXELS.astype(complex), np.eye(4), "complex"),
        ("scan.nii.gz", np.eye(4), "Give real numbers"),
        (VOXELS[:0], np.eye(4), "0 x 5 x 6"),
        (VOXELS * np.nan, np.eye(4), "no voxel is a finite number"),
        (VOXELS, None, "4 x 4"),
        (VOXELS, np.eye(3), "4 x 4"),
        (VOXELS, np.eye(4) + np.eye(4, k=-3), "last row"),
        (VOXELS, np.diag([1, 0, 1, 1]), "impossible"),
        (VOXELS, np.diag([1, np.nan, 1, 1]), "impossible"),
    ],
)
def test_what_is_no_scan_is_refused(array, affine, message):
    with pytest.raises(DataError, match=message):
        Volume(array, affine)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("modality", "backgrounds"), [("ct", [-1000, -1000]), (None, [1, 3])])
def test_nan_and_infinity_become_background_in_a_copy(dtype, modality, backgrounds, caplog):
    array = np.stack([VOXELS, 3 * VOXELS]).astype(dtype)
    assert Volume(array, np.eye(4), modality).array is array
    array[0, 1, 2, 3], array[1, 1, 2, 3] = np.nan, -np.inf
    assert Volume(array, np.eye(4), modality).array[:, 1, 2, 3].tolist() == backgrounds
    assert (np.isnan(array[0, 1, 2, 3]), len(caplog.messages)) == (True, 1)


def test_one_nan_voxel_does_not_empty_a_mask(taught):
    from medcss.phantom import patient

    image, organs = patient(0)
    array = image.array.astype(np.float32)
    array[0, 36, 28, 12] = np.nan
    liver = taught.segment(Volume(array, image.affine, "CT")).masks["liver"].full()
    assert 2 * (liver & organs["liver"]).sum() / (liver.sum() + organs["liver"].sum()) > 0.8


def with_monai(path, **options):
    from monai.transforms import LoadImage

    return Volume.from_metatensor(LoadImage(**options)(path))


LOADERS = {
    "nibabel": lambda path: Volume.from_nibabel(nibabel.load(path)),
    "SimpleITK": lambda path: Volume.from_simpleitk(sitk.ReadImage(path)),
    "MONAI": with_monai,
    "MONAI, channels first": lambda path: with_monai(path, ensure_channel_first=True),
}


@pytest.mark.parametrize("kind", ["3-D", "4-D", "2-D"])
@pytest.mark.parametrize("library", LOADERS)
def test_other_libraries_images_are_the_scan_that_medcss_reads(library, kind, image, tmp_path):
    voxels = image.array[0]
    array = {"3-D": voxels, "4-D": np.stack([voxels, -voxels], axis=-1), "2-D": voxels[..., 3]}[kind]
    path = save(tmp_path / "a.nii.gz", array, np.diag([0.5, -2, 1, 1]) if kind == "2-D" else image.affine)
    ours, theirs = find_scans(path)[0].load_image(), LOADERS[library](path)
    assert np.array_equal(theirs.array, ours.array)
    axes = [0, 1, 3] if kind == "2-D" else slice(None)
    np.testing.assert_allclose(theirs.affine[:, axes], ours.affine[:, axes], atol=1e-4)


def test_scans_and_results_lie_in_the_same_place_for_other_libraries(image, masks):
    from monai.transforms import Orientation

    result = segmentation_of(image, masks)
    for given, expected in ((image, image.array[0]), (result, numbered(masks))):
        nifti, tensor = given.to_nibabel(), Orientation("SAL", labels=None)(given.to_metatensor())
        assert_same_in_patient(nifti.dataobj, nifti.affine, expected, image.affine)
        assert_same_in_patient(*from_itk(given.to_simpleitk()), expected, image.affine)
        turned = Volume.from_metatensor(tensor)
        assert_same_in_patient(turned.array[0], turned.affine, expected, image.affine)


@pytest.mark.parametrize("library", ["nibabel", "simpleitk", "metatensor"])
def test_channels_make_the_round_trip_and_other_objects_are_refused(library, image):
    scan, back = Volume(np.concatenate([image.array, -image.array]), image.affine), getattr(Volume, f"from_{library}")
    assert np.array_equal(back(getattr(scan, f"to_{library}")()).array, scan.array)
    with pytest.raises(DataError, match="is a ndarray"):
        back(image.array)


def two_channels(folder, array, affine):
    path = write_datalist(
        folder,
        modality={"0": "CT", "1": "PET"},
        training=[{"image": ["scans/c0.nii.gz", "pet.nii"], "label": "masks/c0.nii.gz"}],
    )
    save(folder / "pet.nii", array, affine)
    return read_dataset(path).cases[0].load_image()


def test_a_channel_on_another_grid_is_interpolated_by_position(image, tmp_path, caplog):
    pet = np.random.default_rng(0).random((9, 10, 6), np.float32) + 1
    affine = nibabel.affines.from_matvec(np.diag([3.0, 3, 3]), (5, -135, 404))
    read = two_channels(tmp_path, pet, affine)
    points = nibabel.affines.apply_affine(np.linalg.solve(affine, image.affine), np.indices(image.shape).T).T
    inside = ((points.T > -0.5) & (np.array(pet.shape) - 0.5 > points.T)).all(axis=-1).T
    expected = np.where(inside, map_coordinates(pet, points, order=1, mode="nearest"), pet.min())
    assert 0.3 < inside.mean() < 0.99
    np.testing.assert_allclose(read.array, [image.array[0], expected], atol=1e-4)
    assert (read.channel_names, "resampled by position" in caplog.text) == (("CT", "PT"), True)


def test_channels_that_cover_the_first_are_mentioned_once_in_a_data_set(image, tmp_path, caplog):
    for n in range(2):
        save(tmp_path / f"pet{n}.nii", np.ones((9, 9, 9), np.float32), image.affine @ np.diag([9, 9, 9, 1]))
    cases = [{"image": ["scans/c0.nii.gz", f"pet{n}.nii"], "label": "masks/c0.nii.gz"} for n in range(2)]
    for case in read_dataset(write_datalist(tmp_path, modality={"0": "CT", "1": "PET"}, training=cases)).cases:
        case.load_image()
    assert caplog.text.count("resampled by position") == 1


def test_a_channel_in_another_axis_order_is_exact_and_one_elsewhere_is_refused(image, tmp_path, caplog):
    array, affine = reorder(image.array[0], image.affine, (2, 0, 1), (-1, 1, -1))
    assert (np.array_equal(*two_channels(tmp_path, array, affine).array), caplog.messages) == (True, [])
    with pytest.raises(DataError, match="elsewhere in the patient"):
        two_channels(tmp_path, array, np.eye(4))


@pytest.mark.parametrize("separate", [False, True])
def test_the_masks_of_a_cine_have_its_shape_and_its_timing(separate, image, masks, tmp_path):
    cine = nibabel.Nifti1Image(np.stack([image.array[0]] * 10, axis=-1), image.affine)
    cine.header["pixdim"][4] = 0.04
    cine.to_filename(tmp_path / "a.nii")
    [case] = find_scans(tmp_path)
    moving = [np.roll(masks["ring"], n, axis=0) for n in range(10)]
    frames = [segmentation_of(f, {"ring": m}) for f, m in zip(case.load_image().frames(), moving, strict=True)]
    written = nibabel.load(write_segmentation(frames, case, tmp_path / "out", separate=separate)[0])
    assert np.array_equal(written.dataobj, np.stack(moving, axis=-1))
    assert written.header.get_zooms() == cine.header.get_zooms()
    with pytest.raises(DataError, match="only NIfTI"):
        write_segmentation(frames, case, tmp_path / "out", format="nrrd")
