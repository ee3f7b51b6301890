import numpy as np
import pytest
from PIL import Image

from medcss.io.style import Style
from medcss.io.volume import Mask, Volume
from medcss.pictures.overlay import draw_overlay
from medcss.pictures.sections import PLANES, cut
from tests.io.phantom import AXIS_ORDERS, reorder


@pytest.mark.parametrize("plane", PLANES, ids=lambda plane: plane.name)
def test_the_right_anterior_superior_corner_is_at_the_top_left_in_true_proportion(plane):
    corner = np.zeros((40, 20, 10), np.int16)
    corner[28:38, 14:19, 7:9] = 1  # a cube of 10 mm
    for order in AXIS_ORDERS:
        array, affine = reorder(corner, np.diag([1.0, 2, 5, 1]), *order)
        section = cut(Volume(array[None], affine), {"cube": Mask.of(array)}, plane, pixels=100)
        pixels = np.argwhere(section.masks["cube"])
        assert (pixels.max(axis=0) < np.array(section.grey.shape) / 2).all()
        assert abs(np.subtract(*np.ptp(pixels, axis=0))) <= 1
        assert section.grey[section.masks["cube"]].min() >= 0.49


def test_a_structure_shows_in_its_colour(image, masks, tmp_path):
    styles, coloured = {"$\\x$": Style(colour="#00ff00")}, []
    for mask in (masks["ring"], np.zeros(image.shape, bool)):
        draw_overlay(image, {"$\\x$": Mask.of(mask)}, tmp_path / "a.png", styles=styles, title="$\\y$ 肝")
        coloured.append((np.asarray(Image.open(tmp_path / "a.png"))[..., :3] == (0, 255, 0)).all(axis=2).sum())
    assert coloured[0] > 3 * coloured[1] > 0  # the legend keeps its key
