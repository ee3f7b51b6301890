"""2-D images: one contract for every format, and what is particular to pictures."""

import json
import struct
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageFilter, PngImagePlugin

from medcss.errors import DataError
from medcss.io.check import check
from medcss.io.dataset import find_scans, read_dataset
from medcss.io.outputs.write import write_segmentation
from tests.io.phantom import save
from tests.io.test_writers import segmentation_of

ROWS, COLUMNS = np.indices((40, 56))
GREY = (2 * ROWS + 3 * COLUMNS).astype(np.uint8)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=-1)
BLOB = ((ROWS - 14) / 10) ** 2 + ((COLUMNS - 35) / 17) ** 2 < 1
PICTURES = ["a.png", "a.tif", "A.TIFF", "a.jpg", "a.JPEG", "a.bmp"]
VOLUME_FILES = ["a.nii.gz", "a.nrrd", "a.nhdr", "a.mha", "a.mhd"]


def put(path, pixels, spacing=(1, 1), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if any(path.name.endswith(name[1:]) for name in VOLUME_FILES):
        image = sitk.GetImageFromArray(pixels, isVector=pixels.ndim == 3)
        image.SetSpacing(spacing)
        sitk.WriteImage(image, path)
    else:
        picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
        picture.save(path, **({"quality": 95} if ".jp" in path.name.lower() else {}) | options)
    return path


def load(path):
    [case] = find_scans(path)
    return case.load_image()


def mask_in(root, structures="blob=1"):
    [case] = read_dataset(root, structures).cases
    return case.load_labels(case.load_image(), ["blob"]).masks["blob"].full()[:, :, 0].T


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("name", PICTURES + VOLUME_FILES)
def test_every_format_gives_the_same_picture_and_no_millimetres(name, pixels, tmp_path, caplog):
    image = load(put(tmp_path / name, pixels))
    np.testing.assert_allclose(image.array[..., 0].T, np.atleast_3d(pixels), atol=6 * (".jp" in name.lower()))
    assert np.array_equal(image.affine, np.diag([-1, -1, 1, 1]))
    assert (image.is_2d, image.spacing_mm, image.size_unit, caplog.messages) == (True, None, "pixels", [])


@pytest.mark.parametrize("name", VOLUME_FILES)
def test_a_stated_pixel_size_gives_areas_also_with_a_png_mask(name, tmp_path):
    put(tmp_path / "images" / name, GREY, (0.5, 0.2))
    put(tmp_path / "labels/a.png", BLOB)
    [case] = check(tmp_path, "blob=1").cases
    assert (case.spacing_mm, case.size_unit, case.volumes_ml) == ((0.5, 0.2), "mm2", {})
    assert case.sizes["blob"] == pytest.approx(BLOB.sum() * 0.1)


def test_a_2d_nifti_needs_no_orientation_and_its_mask_has_its_shape(tmp_path):
    nibabel.Nifti1Image(GREY.T, None).to_filename(tmp_path / "a.nii")
    [case] = find_scans(tmp_path)
    [path] = write_segmentation(segmentation_of(case.load_image(), {"blob": BLOB.T[..., None]}), case, tmp_path / "o")
    assert np.array_equal(nibabel.load(path).dataobj, BLOB.T)


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 200), GREY.astype(int) * 200),
        ("a.tif", Image.fromarray(GREY.astype(">u2") * 200), GREY.astype(int) * 200),
        ("a.tif", Image.fromarray(GREY / np.float32(-7)), GREY / np.float32(-7)),
        ("a.png", Image.fromarray(GREY).convert("LA"), GREY),
        ("a.png", Image.fromarray(GREY).convert("P"), GREY),
        ("a.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
    ],
)
def test_depths_palettes_and_transparency(name, picture, expected, tmp_path):
    assert np.array_equal(load(put(tmp_path / name, picture)).array[..., 0].T.squeeze(), expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_picture_is_turned_as_viewers_show_it(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_allclose(
        load(put(tmp_path / name, GREY, exif=exif)).array[0, ..., 0].T, np.rot90(GREY, -1), atol=3
    )


def with_palette():
    picture = Image.fromarray(BLOB.astype(np.uint8))
    picture.putpalette([0, 0, 0, 128, 0, 0])
    return picture


WHITE = BLOB * np.uint8(255)
MASKS = {
    "values": ("a.png", BLOB.astype(np.uint8)),
    "white": ("a.png", WHITE),
    "one bit": ("a.tif", BLOB),
    "palette": ("a_mask.png", with_palette()),
    "white as colour": ("a.bmp", np.stack([WHITE] * 3, axis=-1)),
    "red on a clear ground": ("a.png", np.stack([WHITE, 0 * WHITE, 0 * WHITE, WHITE], axis=-1)),
    "JPEG": ("a.jpg", WHITE),
    "smoothed": ("a.png", Image.fromarray(WHITE).filter(ImageFilter.GaussianBlur(0.5))),
    "NIfTI": ("a.nii.gz", BLOB.astype(np.uint8)),
}


@pytest.mark.parametrize(("name", "mask"), MASKS.values(), ids=MASKS)
def test_masks_as_drawing_programs_save_them(name, mask, tmp_path):
    put(tmp_path / "images/a.jpg", COLOUR)
    put(tmp_path / "masks" / name, mask)
    assert np.array_equal(mask_in(tmp_path), BLOB)


def test_white_is_not_guessed_among_several_structures_and_is_told_once(tmp_path, caplog):
    for name in "abc":
        put(tmp_path / f"{name}.png", GREY)
        put(tmp_path / f"{name}_mask.png", WHITE)
    assert not check(tmp_path, "blob=1").problems
    assert ["255 is read as 1" in message for message in caplog.messages] == [True]
    assert len(check(tmp_path, "blob=1,other=2").problems) == 2


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("a.png", np.stack([WHITE, 0 * WHITE, 0 * WHITE], axis=-1), "by colours"),
        ("a.png", WHITE[::2, ::2], "28 x 20 pixels, and its image 56 x 40"),
        ("a.png", WHITE.T, "40 x 56 pixels"),
        ("a.jpg", BLOB * np.uint8(2), "Save labels as PNG"),
        ("a.png", GREY, "looks like an image"),
    ],
)
def test_what_is_no_mask_of_the_picture_is_refused(name, mask, message, tmp_path):
    put(tmp_path / "images/a.png", GREY)
    put(tmp_path / "labels" / name, mask)
    with pytest.raises(DataError, match=message):
        mask_in(tmp_path)


@pytest.mark.parametrize(("declared", "channels"), [(["US"], 1), (["R", "G", "B"], 3), (["rgb"], 3), (None, 3)])
def test_grey_and_colour_pictures_get_one_number_of_channels(declared, channels, tmp_path):
    for name, pixels in {"a": GREY, "b": COLOUR}.items():
        put(tmp_path / f"imagesTr/{name}_0000.png", pixels)
        put(tmp_path / f"labelsTr/{name}.png", BLOB)
    if declared:
        (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate(declared))}))
    assert [case.channels for case in check(tmp_path, "blob=1").cases] == [channels] * 2


@pytest.mark.parametrize(("name", "written"), [("a.png", "a.png"), ("a.jpg", "a.png"), ("a.tiff", "a.tiff")])
@pytest.mark.parametrize("value", [1, 300])
def test_a_mask_comes_back_as_a_picture_and_counts_once_it_is_corrected(name, written, value, tmp_path):
    [case] = find_scans(put(tmp_path / "images" / name, COLOUR))
    result = segmentation_of(case.load_image(), {f"s{n}": BLOB.T[..., None] & (n == value - 1) for n in range(value)})
    [path] = write_segmentation(result, case, tmp_path / "labels")
    assert path.name == written
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), value * BLOB)
    with pytest.raises(DataError, match="unreviewed"):
        read_dataset(tmp_path, f"blob={value}")
    with Image.open(path) as picture:
        picture.putpixel((0, 0), value)
        text = PngImagePlugin.PngInfo()
        text.add_text("medcss_unreviewed", picture.info.get("medcss_unreviewed", ""))
        picture.save(tmp_path / written, pnginfo=text)  # with the mark, as an editor may keep it
    (tmp_path / written).replace(path)
    assert mask_in(tmp_path, f"blob={value}").sum() == BLOB.sum() + 1


def test_pictures_beside_volumes_are_no_scans_and_no_labels_of_them(image, tmp_path):
    save(tmp_path / "a.nii", image.array[0], image.affine)
    put(tmp_path / "screenshot.png", COLOUR)
    put(tmp_path / "a_mask.png", WHITE)
    assert [case.name for case in find_scans(tmp_path)] == ["a"]
    assert "is a 2-D picture, and its scan is 3-D" in check(tmp_path, "blob=1").problems[0]


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.bmp"])
def test_a_truncated_or_damaged_picture_is_refused_by_name(name, refusal, tmp_path):
    path = put(tmp_path / name, COLOUR)
    whole = path.read_bytes()
    for content in (b"", whole[:20], whole[: len(whole) * 3 // 4], b"<html>" + whole):
        path.write_bytes(content)
        assert f"{name}: truncated, damaged or not" in refusal(path)


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_picture_beyond_the_limit_is_refused_by_its_header(side, refusal, tmp_path):
    content = bytearray((path := put(tmp_path / "a.png", GREY)).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    assert "which is the limit" in refusal(path)


def test_a_png_with_a_wrong_checksum_is_refused(refusal, tmp_path):
    content = bytearray((path := put(tmp_path / "a.png", GREY)).read_bytes())
    content[-14] ^= 1
    path.write_bytes(content)
    assert "damaged" in refusal(path)


def test_lines_in_a_picture_are_no_skipped_slices(tmp_path):
    put(tmp_path / "a.png", GREY)
    put(tmp_path / "a_gt.png", COLUMNS % 5 == 0)
    assert check(tmp_path, "blob=1").cases[0].sparse == ()


def test_a_tiff_stack_is_named_for_what_it_is(refusal, tmp_path):
    assert "several pages" in refusal(
        put(tmp_path / "a.tif", GREY, save_all=True, append_images=[Image.fromarray(GREY)])
    )


def test_real_ultrasound_pictures_are_counted_in_pixels(real_data, medcss):
    result = medcss("check", real_data / "fetal_head/test")
    assert "1 of 1" in result.out
    assert ("median (pixels)" in result.out, "(ml)" in result.out, result.err) == (True, False, "")
