import numpy as np
import pytest
import torch
from torch.nn import functional

from medcss.io.boxes import whole
from medcss.preprocessing import grid
from medcss.preprocessing.grid import Axes, Grid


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
