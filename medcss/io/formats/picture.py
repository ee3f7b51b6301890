"""2-D pictures: PNG, JPEG, TIFF and BMP.

The dots per inch in such a file are a printer's, so no pixel size is taken from them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.io.checksum import STAMP, stamp_of_voxels
from medcss.io.formats.stored import Stored
from medcss.io.guards import check_unpacked, notice, reading

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
KINDS = ("PNG", "JPEG", "TIFF", "BMP")
MAX_PIXELS = 1 << 27
STAMP_KEY = "medcss_unreviewed"
WHITE = 255
MAX_GREYS = 16
"""A black and white mask with more grey levels than this was smoothed or compressed."""
MAX_EDGE_SHARE = 0.5
"""Of its pixels that are not near black, at most this part is not near white either."""


def read(path: Path) -> Stored:
    """Grey, or red, green and blue. Transparency does not count."""
    with _opened(path) as picture:
        colour = _has_colour(picture)
        upright = _upright(path, picture)
        is_grey = upright.mode in ("L", "I", "F") or upright.mode.startswith("I;16")
        pixels = np.array(upright if is_grey else upright.convert("RGB" if colour else "L"))
    return _stored(path, pixels)


def read_labels(path: Path) -> Stored:
    """A palette's indices, or grey values. A black and white mask that was smoothed comes as 0 and 255."""
    with _opened(path) as picture:
        lossy, upright = picture.format in ("JPEG", "MPO"), _upright(path, picture)
        if upright.mode == "1":
            pixels = np.array(upright.convert("L")) // WHITE
        elif len(upright.getbands()) == 1:
            pixels = np.array(upright)
        else:
            pixels = _grey_labels(path, np.array(upright.convert("RGBA")), lossy=lossy)
    if upright.mode != "P" and pixels.dtype == np.uint8:
        pixels = _without_blur(path, pixels, lossy=lossy)
    return _stored(path, pixels)


def has_colour(path: Path) -> bool:
    """By its header alone."""
    with _opened(path) as picture:
        return _has_colour(picture)


def is_unreviewed(path: Path) -> bool:
    """Whether the file holds a result of medcss, with the pixels that it was written with."""
    with _opened(path) as picture:
        stamp = str(picture.info.get(STAMP_KEY) or getattr(picture, "tag_v2", {}).get(ExifTags.Base.ImageDescription))
    return bool(STAMP.fullmatch(stamp)) and stamp == stamp_of_voxels(read_labels(path).array)


def write(path: Path, array: np.ndarray, *, unreviewed: bool = False) -> None:
    """Write (i, j, 1) whole numbers as the grey values of a PNG or TIFF, by the suffix of `path`."""
    picture = Image.fromarray(np.ascontiguousarray(array[:, :, 0].T))
    stamp = stamp_of_voxels(array) if unreviewed else ""
    text = PngImagePlugin.PngInfo()
    text.add_text(STAMP_KEY, stamp)
    with atomic_path(path) as draft, draft.open("w+b") as file:
        if path.suffix.lower() == ".png":
            picture.save(file, "PNG", pnginfo=text, compress_level=3)
        else:
            picture.save(file, "TIFF", description=stamp, compression="tiff_adobe_deflate")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = DataError(f"{path}: has more than {MAX_PIXELS:,} pixels, which is the limit. Crop it, or shrink it.")
    with reading(path, "a PNG, JPEG, TIFF or BMP picture"), path.open("rb") as file:
        try:
            picture = Image.open(file, formats=KINDS)
        except Image.DecompressionBombError:
            raise too_large from None
        except Image.UnidentifiedImageError:
            raise ValueError("no header of a kind that is read") from None
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        check_unpacked(path, picture.width * picture.height * len(picture.getbands()))
        if picture.format != "MPO" and getattr(picture, "is_animated", False):  # A camera's JPEG holds a preview too.
            raise DataError(
                f"{path}: holds several pages or frames, and no geometry. "
                "Save each as a picture of its own, or the stack as NIfTI or NRRD with its voxel size."
            )
        if picture.format == "PNG":  # Decoding does not test the checksums, and verifying uses the picture up.
            picture.verify()
            picture = Image.open(file, formats=KINDS)
        yield picture


def _has_colour(picture: Image.Image) -> bool:
    if picture.mode in ("P", "PA"):
        return bool(np.ptp(np.reshape(picture.getpalette() or [], (-1, 3)), axis=1).any())
    return len(picture.getbands()) > 2


def _upright(path: Path, picture: Image.Image) -> Image.Image:
    if picture.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
        notice(f"{path}: is turned as its EXIF orientation says, as viewers show it; so is its mask")
        ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _stored(path: Path, pixels: np.ndarray) -> Stored:
    return Stored.of(path, np.atleast_3d(pixels).swapaxes(0, 1)[:, :, None], None, rgb=pixels.ndim == 3)


def _grey_labels(path: Path, rgba: np.ndarray, *, lossy: bool) -> np.ndarray:
    colours, alpha = rgba[..., :3], rgba[..., 3]
    if np.ptp(alpha) and not np.ptp(colours[alpha > 0], axis=0).any():  # One colour, on a clear ground.
        return alpha
    if np.ptp(colours[alpha > 0], axis=1).max(initial=0) > (WHITE // 8 if lossy else 0):
        raise DataError(
            f"{path}: marks its structures by colours, which name no values. "
            "Save it as a grey or palette PNG, with the values 0, 1, 2 and so on."
        )
    return np.where(alpha > 0, colours[..., 1], 0)


def _without_blur(path: Path, pixels: np.ndarray, *, lossy: bool) -> np.ndarray:
    counts = np.bincount(pixels.ravel(), minlength=WHITE + 1)
    if not counts[1:WHITE].any() or (np.count_nonzero(counts) <= MAX_GREYS and not lossy):
        return pixels
    margin = WHITE // 8
    if counts[-margin:].sum() > (1 - MAX_EDGE_SHARE) * counts[margin:].sum():
        notice(f"{path.parent}: black and white masks with grey edges are cut at half white", once=True)
        return np.where(pixels > WHITE // 2, np.uint8(WHITE), np.uint8(0))
    if lossy:
        raise DataError(f"{path}: is a JPEG, which blurs values, and not black and white. Save labels as PNG.")
    return pixels
