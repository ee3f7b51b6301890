import numpy as np
import pytest
from PIL import Image

from medcss.io.style import Style
from medcss.io.volume import Mask, Volume
from medcss.pictures.overlay import comparison, draw_overlay
from medcss.pictures.sections import PLANES, SectionCutter
from tests.io.phantom import AXIS_ORDERS, reorder


def block(shape, *box):
    array = np.zeros(shape, np.int16)
    array[box] = 1
    return array


@pytest.mark.parametrize("plane", PLANES, ids=lambda plane: plane.name)
def test_the_right_anterior_superior_corner_is_at_the_top_left_in_true_proportion(plane):
    corner = block((40, 20, 10), *np.s_[28:38, 14:19, 7:9])  # a cube of 10 mm
    for order in AXIS_ORDERS:
        array, affine = reorder(corner, np.diag([1.0, 2, 5, 1]), *order)
        section = SectionCutter(Volume(array[None], affine), {"cube": Mask.of(array)}).cut(plane)
        [outline] = section.outlines["cube"]
        assert (outline.max(axis=0) < np.array(section.size) / 2).all()
        np.testing.assert_allclose(np.ptp(outline, axis=0), 10)
        centres_mm = (np.argwhere(section.pixels)[:, ::-1] + 0.5) * section.size / section.pixels.shape[::-1]
        np.testing.assert_allclose(centres_mm.mean(axis=0), (outline.min(axis=0) + outline.max(axis=0)) / 2)


def test_thick_slices_are_shown_as_they_were_acquired():
    organ = block((30, 20, 30), *np.s_[5:20, 4:12, 5:20])

    def titles(spacing):
        cutter = SectionCutter(Volume(organ, np.diag([*spacing, 1])), {"organ": Mask.of(organ)})
        return [section.title for section in cutter.overview()]

    assert titles([1, 8, 1]) == [f"coronal, slice {number} of 20" for number in (5, 8, 10, 12)]
    assert [title.split(",")[0] for title in titles([1, 2, 1])] == ["axial", "coronal", "sagittal"]


def test_a_2d_image_is_shown_once_as_it_is_and_measured_in_pixels():
    pixels = 255 * block((20, 30, 3), *np.s_[2:12, 3:9, :1]).astype(np.uint8)
    image = Volume.from_pixels(pixels)
    picture = comparison(image, Mask.of(image.array[0]), Mask.of(image.array[1]))
    [section] = picture.sections
    np.testing.assert_array_equal(section.pixels, pixels)
    assert (section.sides, picture.pens["mask"].label) == ("", "mask  60 pixels")


def test_a_comparison_shows_where_the_mask_is_wrong():
    truth = block((20, 20, 20), *np.s_[2:12, 2:12, 2:12])
    found = truth + block(truth.shape, *np.s_[15:17, 15:17, 17:18])
    axial = comparison(Volume(truth, np.eye(4)), Mask.of(found), Mask.of(truth)).sections[0]
    assert (axial.title, list(axial.outlines)) == ("axial, slice 18 of 20", ["mask"])


def test_a_structure_shows_in_its_colour(tmp_path):
    organ = block((20, 20, 20), *np.s_[2:18, 2:18, 2:18])
    styles, coloured = {"$\\x$": Style(colour="#00ff00")}, []
    for mask in (organ, 0 * organ):
        image = Volume(organ, np.eye(4))
        draw_overlay(image, {"$\\x$": Mask.of(mask)}, tmp_path / "a.png", styles=styles, title="$\\y$ 肝")
        coloured.append((np.asarray(Image.open(tmp_path / "a.png"))[..., :3] == (0, 255, 0)).all(axis=2).sum())
    assert coloured[0] > 3 * coloured[1] > 0  # the legend keeps its key
