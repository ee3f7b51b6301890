import numpy as np
import pytest
import torch
from torch.nn import functional

from medcss.io.boxes import whole
from medcss.io.volume import Volume
from medcss.preprocessing import grid
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import Axes, Grid
from medcss.preprocessing.plan import Preprocessing


@pytest.mark.parametrize("new", [(40, 70, 45), (9, 150, 200), (70, 33, 130), (20, 90, 130)])
@pytest.mark.parametrize("slab_voxels", [20_000, grid.SLAB_VOXELS])
def test_resampling_in_bands_and_slabs_equals_torchs_antialiased_interpolation(monkeypatch, new, slab_voxels):
    monkeypatch.setattr(grid, "SLAB_VOXELS", slab_voxels)
    old, box = (20, 90, 130), (slice(3, 20), slice(0, 81), slice(17, 120))
    array = np.zeros(old, np.float32)
    array[box] = np.random.default_rng(0).random(old)[box]
    expected = functional.interpolate(torch.from_numpy(array)[None], new[1:], mode="bilinear", antialias=True)
    expected = functional.interpolate(expected.transpose(1, 2), new[::2], mode="bilinear", antialias=True)

    patch = Grid(Axes((0, 1, 2), ()), old, whole(old), new, (1, 1, 1)).forward(box, array[box])
    found = torch.zeros(new)
    found[patch.box] = patch.values
    torch.testing.assert_close(found, expected[0].transpose(0, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("slice_axis", "slice_mm", "pixel_mm"), [(2, 1, 1), (0, 1, 2), (1, 1, 0.5), (2, 2.5, 2)])
def test_a_ct_is_the_same_in_slabs_as_whole(monkeypatch, slice_axis, slice_mm, pixel_mm):
    hounsfield = np.full((1, 40, 50, 60), -2000)
    hounsfield[:, 20:, 5:25, 25:45] = np.random.default_rng(0).integers(-400, 400, (20, 20, 20))
    image = Volume(hounsfield, np.diag([-1.0, 1, -1, 1]), "CT")
    view = Preprocessing(
        modality="CT", channels=1, hounsfield=(0,), slice_axis=slice_axis, slice_mm=slice_mm, pixel_mm=pixel_mm
    )
    expected = PreprocessedCase.of(image, view).image
    monkeypatch.setattr(grid, "SLAB_VOXELS", 9000)
    torch.testing.assert_close(PreprocessedCase.of(image, view).image, expected)
