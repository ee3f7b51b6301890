"""Bringing the channels of one scan, such as CT and PET, onto one grid by their places in the patient."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.grid import transform
from medcss.io.guards import check_size, notice, sized
from medcss.io.placement import place
from medcss.io.volume import Volume

COVERAGE_POINTS = 16
"""Along each axis, where it is tested how much of one grid lies in another."""


def stack_channels(volumes: Sequence[Volume], names: Sequence[Path | str], modality: str | None = None) -> Volume:
    """One scan with the channels of all `volumes`, on the grid of the first. `names` are for messages."""
    first, *others = volumes
    if not others:
        return first
    check_size(names[0], (sum(len(volume.array) for volume in volumes), *first.shape))
    arrays = [resample_onto(volume, first, name) for volume, name in zip(others, names[1:], strict=True)]
    array = np.concatenate([first.array, *arrays])
    return replace(first, array=array, modality=modality, rgb=False, may_be_cine=False)


def resample_onto(volume: Volume, reference: Volume, where: Path | str) -> np.ndarray:
    """The (channel, i, j, k) voxels of `volume` on the grid of `reference`, which shares its frame of reference.

    The same grid in another axis order is turned without loss. Any other is interpolated linearly, with a notice, and
    what `volume` does not cover takes its lowest value.

    Raises:
        DataError: If they do not overlap in the patient, or are pictures of different sizes.
    """
    with suppress(DataError):
        placement = place(Path(where), volume.shape, volume.affine, reference)
        if placement.turn(volume.array[0]).shape == reference.shape:
            return np.stack([placement.turn(channel) for channel in volume.array])
    grids = f"{sized(volume.shape)} voxels, and the first channel {sized(reference.shape)}"
    if not (volume.has_spacing and reference.has_spacing):
        raise DataError(f"{where}: has {grids}. Without geometry they cannot be aligned: save them in one size.")
    to_source = np.linalg.solve(volume.affine, reference.affine)
    covered = _coverage(to_source, reference.shape, volume.shape)
    if not covered and not _coverage(np.linalg.inv(to_source), volume.shape, reference.shape):
        raise DataError(f"{where}: lies elsewhere in the patient than the first channel. Register it to that first.")
    if covered < 0.99:
        notice(f"{where}: has {grids}; it is resampled by position onto that grid, of which it covers {covered:.0%}")
    else:  # As in most PET/CT, so it is not said of every case.
        notice("channels on another grid than the first are resampled by position onto that", once=True)
    return np.stack([_interpolate(channel, to_source, reference.shape) for channel in volume.array])


def _coverage(to_source: np.ndarray, shape: tuple[int, ...], source_shape: tuple[int, ...]) -> float:
    """The share of a grid that lies within the source's."""
    steps = (np.arange(COVERAGE_POINTS) + 0.5) / COVERAGE_POINTS
    points = np.stack(np.meshgrid(*(steps * n - 0.5 for n in shape)), axis=-1).reshape(-1, 3)
    indices = transform(to_source, points)
    return float(((indices >= -0.5) & (indices <= np.array(source_shape) - 0.5)).all(axis=1).mean())


def _interpolate(channel: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    import SimpleITK as sitk

    source = sitk.GetImageFromArray(channel.T.astype(np.float32, copy=False))
    move = sitk.AffineTransform(to_source[:3, :3].ravel().tolist(), to_source[:3, 3].tolist())
    result = sitk.Resample(source, list(shape), move, sitk.sitkLinear, defaultPixelValue=float(channel.min()))
    return sitk.GetArrayFromImage(result).T
