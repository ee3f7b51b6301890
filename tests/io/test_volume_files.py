"""Headers, voxels and labels of volume files."""

import gzip
import json
import tracemalloc

import nibabel
import nrrd
import numpy as np
import pytest

from medcss.errors import DataError
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.formats.label_files import LabelMap
from medcss.io.volume import Volume
from tests.io.phantom import (
    AXIS_ORDERS,
    FLIP_XY,
    assert_same_in_patient,
    numbered,
    phantom,
    reorder,
    save,
    write_datalist,
)


def shifted(affine, voxels):
    return affine @ nibabel.affines.from_matvec(np.eye(3), voxels)


def with_forms(path, image, sform, qform):
    nifti = nibabel.Nifti1Image(image.array[0], None)
    nifti.set_qform(qform, code=int(qform is not None))
    nifti.set_sform(sform, code=int(sform is not None))
    nifti.to_filename(path)
    return path


@pytest.fixture
def scan(image, tmp_path):
    return save(tmp_path / "scan.nii.gz", image.array[0], image.affine)


def test_the_sform_wins_over_the_qform_with_a_notice(image, convert, tmp_path):
    path = with_forms(tmp_path / "a.nii", image, image.affine, shifted(image.affine, (0, 0, 4)))
    _, affine, notices = convert(path)
    assert np.allclose(affine, image.affine, atol=1e-4)
    assert "differ by up to 10.0 mm; the sform is used" in notices


def test_a_qform_alone_is_used(image, convert, tmp_path):
    assert np.allclose(convert(with_forms(tmp_path / "a.nii", image, None, image.affine))[1], image.affine, atol=1e-4)


@pytest.mark.parametrize("flip", [(-1, 1, 1, 1), (-1, -1, 1, 1)])
def test_forms_that_swap_left_and_right_are_refused(flip, image, refusal, tmp_path):
    assert "left and right" in refusal(with_forms(tmp_path / "a.nii", image, image.affine, image.affine * flip))


def test_a_file_without_orientation_is_refused(image, refusal, tmp_path):
    assert "neither sform nor qform" in refusal(with_forms(tmp_path / "a.nii", image, None, None))
    nrrd.write(str(tmp_path / "a.nrrd"), image.array[0])
    assert "how it lies in the patient" in refusal(tmp_path / "a.nrrd")


def test_a_slightly_skewed_affine_is_kept_and_a_flat_one_refused(image, convert, refusal, tmp_path):
    skewed = image.affine.copy()
    skewed[0, 1] += 0.003
    assert np.allclose(convert(with_forms(tmp_path / "a.nii", image, skewed, None))[1], skewed, atol=1e-5)
    assert "geometry is impossible" in refusal(with_forms(tmp_path / "a.nii", image, image.affine * (1, 1, 0, 1), None))


def test_metres_and_a_slope_are_applied(image, tmp_path):
    path = write_datalist(tmp_path)
    nifti = nibabel.Nifti1Image(image.array[0], np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine)
    nifti.header.set_xyzt_units("meter")
    nifti.header.set_slope_inter(0.5, -3)
    nifti.to_filename(tmp_path / "scans/c0.nii.gz")
    read = read_dataset(path).cases[0].load_image()
    assert_same_in_patient(read.array[0], read.affine, image.array[0] * 0.5 - 3, image.affine)


def test_a_trailing_axis_of_one_is_no_channel_and_a_time_series_is_explained(image, medcss, tmp_path):
    path, scan = write_datalist(tmp_path), tmp_path / "scans/c0.nii.gz"
    save(scan, image.array[0][..., None], image.affine)
    assert medcss("check", path, "--json").json["cases"][0]["channels"] == 1
    save(scan, np.stack([image.array[0]] * 20, axis=-1), image.affine)
    assert "declares 1. If it is a time series" in medcss("check", path, code=1).err
    write_datalist(tmp_path, 0, modality={}, training=[{"image": "scans/c0.nii.gz", "label": "masks/c0.nii.gz"}])
    assert "too many for channels" in medcss("check", path, code=1).err


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd", "a.mha"])
def test_channels_stay_apart(name, image, convert, tmp_path):
    channels = np.stack([image.array[0], -image.array[0]], axis=-1)
    array, affine, _ = convert(save(tmp_path / name, channels, image.affine))
    assert_same_in_patient(array, affine, channels, image.affine)


def test_nan_becomes_air_with_one_notice_however_often_it_is_loaded(image, tmp_path, caplog):
    path, array = write_datalist(tmp_path), np.abs(image.array[0]).astype(np.float64)
    array[1, 2, 3], array[0, 0, 0] = np.nan, np.inf
    save(tmp_path / "scans/c0.nii.gz", array, image.affine)
    [case] = read_dataset(path).cases
    assert case.load_image().array[0, 1, 2, 3] == case.load_image().array[0, 0, 0, 0] == -1000
    assert ["2 NaN or infinite voxels" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("side", [30000, 1200])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.nhdr", "a.mhd", "a.hdr", "a.mgh"])
def test_an_absurd_size_is_refused_before_anything_is_allocated(name, side, image, refusal, tmp_path):
    path = save(tmp_path / name, image.array[0], image.affine)
    content = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
    content = content.replace(b"19 15 7", b"%d %d %d" % (side, side, side))
    content = content.replace(np.int16([19, 15, 7]).tobytes(), np.int16([side] * 3).tobytes())
    content = content.replace(np.array([19, 15, 7], ">i4").tobytes(), np.array([side] * 3, ">i4").tobytes())
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    tracemalloc.start()
    message, peak = refusal(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert f"{side} x {side} x {side}" in message
    assert peak < 50e6


def test_a_wrong_gzip_checksum_is_refused(scan, refusal):
    content = bytearray(scan.read_bytes())
    content[-6] ^= 1
    scan.write_bytes(content)
    assert "CRC" in refusal(scan)


def test_labels_in_any_axis_order_and_with_rounding_align_without_loss(image, masks, tmp_path, caplog):
    [case] = read_dataset(write_datalist(tmp_path)).cases
    for order in AXIS_ORDERS:
        array, affine = reorder(numbered(masks), image.affine, *order)
        save(tmp_path / "masks/c0.nii.gz", array, shifted(affine, (1e-8, 1e-3, 0)))
        labels = case.load_labels(image, list(masks))
        assert all(np.array_equal(labels.masks[name].full(), masks[name]) for name in masks)
    assert not caplog.messages


def test_cropped_and_padded_labels_are_placed_by_position(scan, image, masks, convert, tmp_path):
    cropped = reorder(masks["organ"][12:, 1:10, :4], shifted(image.affine, (12, 1, 0)), (2, 0, 1), (-1, 1, -1))
    padded = np.pad(masks["organ"], 3), shifted(image.affine, (-3, -3, -3))
    for label in (cropped, padded):
        array, _, notices = convert(scan, "--labels", save(tmp_path / "organ.nrrd", *label))
        assert np.array_equal(array, masks["organ"])
        assert "placed by position" in notices


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda affine: shifted(affine, (0, 0, 1.6)), "is 4.0 mm off its image along z"),
        (lambda affine: shifted(affine, (0, 0, 2)), "is 5.0 mm off its image along z"),
        (lambda affine: affine * (1.02, 1, 1, 1), "0.3 mm off its image along x"),
        (lambda affine: affine * (2, 1, 1, 1), "0.4 mm off its image along x"),
        (lambda affine: affine * (1.6, 1, 1, 1), "another voxel size"),
        (lambda affine: affine * (-1, 1, 1, 1), "off its image along x"),
    ],
)
def test_labels_on_another_grid_are_refused(change, message, scan, image, masks, refusal, tmp_path):
    assert message in refusal(scan, "--labels", save(tmp_path / "l.nii", numbered(masks), change(image.affine)))


def test_nearly_whole_labels_are_rounded(scan, image, masks, convert, tmp_path):
    label = save(tmp_path / "l.nii", 0.9999 * masks["ring"] + 2.0001 * masks["organ"], image.affine)
    array, _, notices = convert(scan, "--labels", label, "--structures", "ring=1, organ = 2")
    assert np.array_equal(array, numbered(masks))
    assert "rounded" in notices
    assert json.loads((tmp_path / "converted/labels.json").read_text()) == {"ring": 1, "organ": 2}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda ct: (ct > 0) * 0.5, "fractions such as 0.5"),
        (lambda ct: ct, "looks like an image"),
        (lambda ct: (ct % 256).astype(np.uint8), "looks like an image"),
        (lambda ct: np.where(ct > 0, 1, np.nan), "NaN"),
    ],
)
def test_what_is_no_label_is_refused(make, message, scan, image, refusal, tmp_path):
    assert message in refusal(scan, "--labels", save(tmp_path / "l.nii", make(image.array[0]), image.affine))


def test_slicer_layers_are_read_by_name_and_keep_their_overlap(image, masks, tmp_path):
    save(tmp_path / "images/a.nrrd", image.array[0], image.affine)
    (tmp_path / "labels").mkdir()
    both, lps = masks["ring"] | masks["organ"], FLIP_XY @ image.affine
    header = {"space": "left-posterior-superior", "space origin": lps[:3, 3], "kinds": ["list", *["domain"] * 3]}
    header["space directions"] = np.vstack([[np.nan] * 3, lps[:3, :3].T])
    for n, (name, layer, value) in enumerate([("both", 1, 1), ("organ", 0, 2), ("ring", 0, 1)]):
        header |= {f"Segment{n}_Name": name, f"Segment{n}_Layer": str(layer), f"Segment{n}_LabelValue": str(value)}
    nrrd.write(str(tmp_path / "labels/a.seg.nrrd"), np.stack([numbered(masks), both]), header)
    labels = read_dataset(tmp_path).cases[0].load_labels(image, ["ring", "organ", "both"])
    assert all(np.array_equal(labels.masks[name].full(), mask) for name, mask in (masks | {"both": both}).items())


def test_converted_label_maps_keep_their_numbers(scan, image, masks, convert, tmp_path):
    label = save(tmp_path / "l.nii", 7 * numbered(masks), image.affine)
    (tmp_path / "labels.json").write_text('{"organ": 14}')
    assert np.array_equal(convert(scan, "--labels", label)[0], 7 * numbered(masks))
    assert np.array_equal(convert(scan, "--labels", label, "--structures", "organ")[0], 14 * masks["organ"])


def test_convert_never_overwrites_its_input(scan, medcss):
    before = scan.read_bytes()
    assert "would be overwritten" in medcss("convert", scan, "-o", scan, code=1).err
    assert scan.read_bytes() == before


@pytest.mark.parametrize("has_qform", [False, True])
def test_an_sform_of_unit_axes_takes_the_voxel_size_from_pixdim(has_qform, image, caplog, tmp_path):
    nifti = nibabel.Nifti1Image(image.array[0], None)
    nifti.header.set_qform(image.affine, code=int(has_qform))
    nifti.header.set_sform(image.affine / [*image.spacing, 1], code=2)
    nifti.to_filename(tmp_path / "a.nii")
    assert np.allclose(find_scans(tmp_path)[0].load_image().affine, image.affine, atol=1e-4)
    assert ["the size in pixdim is used" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(("pixdim", "said"), [((1, 1, 1), False), ((0, 0, 0), False), ((2, 2, 2), True)])
def test_an_sform_with_a_voxel_size_wins_over_pixdim(pixdim, said, image, convert, tmp_path):
    nifti = nibabel.Nifti1Image(image.array[0], None)
    nifti.header.set_sform(image.affine, code=2)
    nifti.header["pixdim"][1:4] = pixdim
    nifti.to_filename(tmp_path / "a.nii")
    _, affine, notices = convert(tmp_path / "a.nii")
    assert (np.allclose(affine, image.affine, atol=1e-4), "the sform is used" in notices) == (True, said)


@pytest.mark.parametrize(("unit", "mm"), [("mm", 1), ("cm", 10), ("m", 1000), ("µm", 0.001), ("microns", 0.001)])
def test_the_units_of_nrrd_are_applied(unit, mm, image, convert, tmp_path):
    path = save(tmp_path / "a.nrrd", image.array[0], np.diag([1 / mm] * 3 + [1]) @ image.affine)
    path.write_bytes(
        path.read_bytes().replace(b"\nkinds", f'\nspace units: "{unit}" "{unit}" "{unit}"\nkinds'.encode())
    )
    assert np.allclose(convert(path)[1], image.affine, atol=1e-4)


def test_the_units_of_metaimage_are_applied_and_unknown_ones_refused(image, convert, refusal, tmp_path):
    path = save(tmp_path / "a.mha", image.array[0], np.diag([0.1, 0.1, 0.1, 1]) @ image.affine)
    path.write_bytes(path.read_bytes().replace(b"\nDimSize", b"\nDistanceUnits = cm\nDimSize"))
    assert np.allclose(convert(path)[1], image.affine, atol=1e-4)
    path.write_bytes(path.read_bytes().replace(b"= cm", b"= pixels"))
    assert "measures its voxels in 'PIXELS'" in refusal(path)


def test_a_label_beyond_its_image_is_cut_with_a_notice_or_refused(scan, image, masks, convert, refusal, tmp_path):
    wider, affine = np.pad(masks["organ"], 3, mode="edge"), shifted(image.affine, (-3, -3, -3))
    array, _, notices = convert(scan, "--labels", save(tmp_path / "l.nii", wider, affine))
    assert (np.array_equal(array, masks["organ"]), "beyond the edge" in notices) == (True, True)
    wider[3:-3, 3:-3, 3:-3] = False
    assert "wholly outside" in refusal(scan, "--labels", save(tmp_path / "l.nii", wider, affine))


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd", "a.nhdr", "a.mgz"])
def test_damage_among_compressed_voxels_is_refused(name, image, refusal, tmp_path):
    [case] = find_scans(save(tmp_path / name, image.array[0], image.affine))
    content = case.files[-1].read_bytes()
    case.files[-1].write_bytes(content[:-900] + bytes(20) + content[-880:])
    assert "damaged" in refusal(tmp_path / name)


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr", "a.hdr"])
def test_a_data_file_belongs_to_its_header(name, image, convert, refusal, tmp_path):
    [case] = find_scans(save(tmp_path / name, image.array[0], image.affine))
    header, data = case.files
    assert np.array_equal(convert(data)[0], image.array[0])
    data.unlink()
    assert f"its voxels, {data.name}, are missing" in refusal(header)


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr"])
def test_a_header_cannot_name_a_file_in_another_folder(name, image, refusal, tmp_path):
    [case] = find_scans(save(tmp_path / name, image.array[0], image.affine))
    header, data = case.files
    (tmp_path / "inner").mkdir()
    for written in (f"../{data.name}", str(data)):
        (tmp_path / "inner" / name).write_text(header.read_text().replace(data.name, written))
        assert "in another folder" in refusal(tmp_path / "inner" / name)


def test_no_more_is_unpacked_than_the_header_claims(image, tmp_path):
    path = save(tmp_path / "a.nrrd", image.array[0], image.affine)
    header = path.read_bytes().split(b"\n\n")[0]
    path.write_bytes(header + b"\n\n" + gzip.compress(bytes(40_000_000), 1))
    [case] = find_scans(path)
    tracemalloc.start()
    with pytest.raises(DataError, match="more voxels than"):
        case.load_image()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_analyze_without_a_matrix_says_which_sides_it_takes(image, convert, tmp_path):
    nibabel.AnalyzeImage(image.array[0], np.diag([-2, 3, 4, 1])).to_filename(tmp_path / "a.hdr")
    array, affine, notices = convert(tmp_path / "a.hdr")
    assert np.array_equal(array, image.array[0])
    assert (np.diag(affine).tolist(), "states no sides" in notices) == ([-2, 3, 4, 1], True)


def scaled(affine, steps):
    """The grid with the same outer faces, whose voxels are `steps` times as long."""
    return affine @ nibabel.affines.from_matvec(np.diag(steps), (np.array(steps) - 1) / 2)


@pytest.mark.parametrize("seed", range(12))
def test_nested_labels_take_the_value_that_fills_most_of_each_voxel(seed, tmp_path, caplog):
    random = np.random.default_rng(seed)
    image = Volume(random.random((12, 6, 12)), phantom()[0].affine)
    finer, coarser = np.array([(2, 1), (3, 1), (1, 2), (1, 3), (1, 1)])[random.choice(5, 3, replace=False)].T
    labels = random.choice(3, image.shape * finer // coarser, p=(0.6, 0.3, 0.1)).astype(np.uint8)
    start = random.integers(2, size=3)
    labels[: start[0]] = labels[:, : start[1]] = labels[:, :, : start[2]] = 0
    crop = labels[start[0] :, start[1] :, start[2] :], shifted(scaled(image.affine, coarser / finer), start)
    path = save(tmp_path / "l.nii", *reorder(*crop, *AXIS_ORDERS[random.integers(48)]))
    found = LabelMap(path, {"a": (1,), "b": (2,)}).read(image, ["a", "b"]).masks
    result = found["a"].full() + 2 * found["b"].full()
    fine = np.kron(labels, np.ones(coarser, int))
    for index in np.ndindex(image.shape):
        block = fine[tuple(slice(n * step, (n + 1) * step) for n, step in zip(index, finer, strict=True))]
        counts = np.bincount(block.ravel(), minlength=3)
        assert result[index] == counts.argmax() if 2 * counts.max() > block.size else counts[result[index]]
    assert "nest in its image's" in caplog.text


def test_labels_that_were_stored_as_scaled_bytes_are_rounded(scan, image, masks, convert, tmp_path):
    values = 40 * masks["ring"] + 97 * masks["organ"]
    nibabel.Nifti1Image(values.astype(float), image.affine, dtype=np.uint8).to_filename(tmp_path / "l.nii")
    assert np.abs(nibabel.load(tmp_path / "l.nii").get_fdata() - values).max() > 0.05
    assert np.array_equal(convert(scan, "--labels", tmp_path / "l.nii")[0], values)


def test_slicers_empty_segmentation_is_a_negative_case(image, tmp_path):
    save(tmp_path / "images/a.nrrd", image.array[0], image.affine)
    header = {"space": "left-posterior-superior", "space origin": np.zeros(3), "space directions": np.eye(3)}
    header |= {"Segment0_Name": "ring", "Segment0_Layer": "0", "Segment1_Name": "organ", "Segment1_Layer": "1"}
    (tmp_path / "labels").mkdir()
    nrrd.write(str(tmp_path / "labels/a.seg.nrrd"), np.zeros((1, 1, 1), np.uint8), header)
    masks = read_dataset(tmp_path).cases[0].load_labels(image, ["ring", "organ"]).masks
    assert [(mask.shape, mask.voxels) for mask in masks.values()] == [(image.shape, 0)] * 2
