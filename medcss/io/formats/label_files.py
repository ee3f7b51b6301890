"""Labels that are kept as volume files: label maps, single masks and Slicer's segmentations."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.boxes import Box, hull
from medcss.io.formats import nifti, nrrd
from medcss.io.formats.files import is_nifti, read_volume, suffix_of
from medcss.io.grid import Placement, mask_at, place
from medcss.io.guards import notice, report_cut, sized
from medcss.io.names import ValueTable, fold, listed
from medcss.io.volume import Labels, Mask, Volume

MAX_VALUE = 65535
FRACTION_TOLERANCE = 0.01
FEW_VALUES = 32
LIKE_AN_IMAGE = "so it looks like an image, not like labels. Check that image and label are not swapped."


@dataclass(frozen=True)
class Layer:
    """Whole numbers, turned to the axes of an image."""

    array: np.ndarray
    placement: Placement

    @cached_property
    def boxes(self) -> dict[int, Box]:
        """Where each value but 0 lies."""
        from scipy.ndimage import find_objects

        step = -1 if abs(self.array.strides[0]) < abs(self.array.strides[2]) else 1  # walk in memory's order
        found = find_objects(self.array.transpose((0, 1, 2)[::step]))
        return {value: box[::step] for value, box in enumerate(found, start=1) if box}

    def mask(self, values: Collection[int], where: str | None = None) -> Mask:
        """The voxels with these values. With `where`, a structure that the image does not hold whole is reported."""
        box = hull([self.boxes[value] for value in values if value in self.boxes])
        start = [side.start + offset for side, offset in zip(box, self.placement.start, strict=True)]
        inside = np.isin(self.array[box], list(values), kind="sort")
        mask = mask_at(inside, start, self.placement.shape)
        if where and mask.inside.shape != inside.shape:
            report_cut(where, "edge", is_left=bool(mask.voxels))
        return mask


def read_layers(path: Path, image: Volume) -> list[Layer]:
    volume = read_volume(path)
    placement = place(path, volume.shape, volume.affine, image)
    layers = [Layer(placement.turn(_whole_numbers(path, array)), placement) for array in volume.array]
    if (shape := layers[0].array.shape) != image.shape:
        notice(f"{path}: has {sized(shape)} voxels and its image {sized(image.shape)}; it is placed by position")
    return layers


def _read_single_layer(path: Path, image: Volume) -> Layer:
    layer, *others = read_layers(path, image)
    if others:
        raise DataError(f"{path}: holds {len(others) + 1} volumes, not one. Export one label map, or a .seg.nrrd.")
    if len(layer.boxes) > FEW_VALUES:
        here, beside = layer.array[:-1], layer.array[1:]
        # In labels a voxel mostly equals its neighbour, and in an image it mostly does not.
        if np.count_nonzero((here != beside) & (here != 0)) > 0.6 * np.count_nonzero(here):
            raise DataError(f"{path}: has {len(layer.boxes)} values that change from voxel to voxel, {LIKE_AN_IMAGE}")
    return layer


def _whole_numbers(path: Path, array: np.ndarray) -> np.ndarray:
    low, high = array.min(), array.max()
    if np.isnan(low):
        raise DataError(f"{path}: holds NaN, which is no label. Export it with 0 for the background.")
    if low < -FRACTION_TOLERANCE or high > MAX_VALUE:
        raise DataError(f"{path}: has values from {low:g} to {high:g}, {LIKE_AN_IMAGE}")
    if array.dtype.kind != "f":
        return array
    whole = np.rint(array)
    error = np.abs(array - whole)
    if error.max() > FRACTION_TOLERANCE:
        if high > FEW_VALUES:
            raise DataError(f"{path}: has fractions up to {high:g}, {LIKE_AN_IMAGE}")
        raise DataError(
            f"{path}: has fractions such as {array.flat[error.argmax()]:.3g}, and labels are whole numbers. "
            "Resample labels by nearest neighbour, and threshold probabilities."
        )
    if error.any():
        notice(f"{path}: values within {FRACTION_TOLERANCE} of a whole number are rounded")
    return whole.astype(np.uint16)


@dataclass(frozen=True, eq=False)
class LabelFile:
    path: Path

    def is_unreviewed(self) -> bool:
        if is_nifti(self.path):
            return nifti.is_unreviewed(self.path)
        return suffix_of(self.path).endswith(".nrrd") and nrrd.is_unreviewed(self.path)


@dataclass(frozen=True, eq=False)
class LabelMap(LabelFile):
    """One number for each voxel, whose meaning is given elsewhere."""

    values: ValueTable
    ignore: tuple[int, ...] = ()
    declared: frozenset[int] | None = None
    """Every value that its data set names, if it names any."""

    @property
    def names(self) -> Sequence[str]:
        return tuple(self.values)

    def read(self, image: Volume, names: Sequence[str]) -> Labels:
        layer = _read_single_layer(self.path, image)
        if self.declared is not None and (strays := sorted(set(layer.boxes) - self.declared)):
            notice(f"{self.path}: values that the data set does not name are read as background: {listed(strays)}")
        ignored = layer.mask(self.ignore)
        masks = {name: layer.mask(self.values[name], f"{self.path}: '{name}'") for name in names}
        return Labels(masks, ignored if ignored.voxels else None)


@dataclass(frozen=True, eq=False)
class MaskFile(LabelFile):
    """One structure in a file of its own."""

    names: Sequence[str]

    def read(self, image: Volume, names: Sequence[str]) -> Labels:
        layer = _read_single_layer(self.path, image)
        if len(layer.boxes) > 1:
            raise DataError(f"{self.path}: has the values {listed(layer.boxes)}, and a mask has one. Split it.")
        return Labels(dict.fromkeys(names, layer.mask(layer.boxes, f"{self.path}: the mask")))


@dataclass(frozen=True, eq=False)
class SlicerSegments(LabelFile):
    """Named segments, on as many layers as their overlaps need."""

    segments: Sequence[nrrd.Segment]
    """Those that were not started are unknown, not absent."""
    ignore: str | None = None
    """The name of the segment that stands for its data set's ignore label."""

    @property
    def names(self) -> Sequence[str]:
        return [segment.name for segment in self.segments if segment.started and segment.name != self.ignore]

    def read(self, image: Volume, names: Sequence[str]) -> Labels:
        layers = read_layers(self.path, image)
        if not all(0 <= segment.layer < len(layers) for segment in self.segments):
            raise DataError(f"{self.path}: a segment is on a layer that the file lacks. Save it again in Slicer.")
        wanted = [s for s in self.segments if s.started and (s.name in names or s.name == self.ignore)]
        masks = {s.name: layers[s.layer].mask([s.value], f"{self.path}: '{s.name}'") for s in wanted}
        ignored = masks.pop(self.ignore, None) if self.ignore else None
        return Labels(masks, ignored if ignored and ignored.voxels else None)


def slicer_segments(path: Path) -> SlicerSegments | None:
    """The file's own named segments, if it has any. One that has voxels was started, whatever its status says."""
    segments = nrrd.read_segments(path) if suffix_of(path).endswith(".nrrd") else None
    if not segments:
        return None
    if not all(segment.started for segment in segments):
        layers = read_volume(path).array
        segments = [
            s if s.started else replace(s, started=bool((layers[s.layer : s.layer + 1] == s.value).any()))
            for s in segments
        ]
    return SlicerSegments(path, segments)


def with_values(table: ValueTable, given: ValueTable) -> Mapping[str, tuple[int, ...]]:
    """A data set's table, with the user's entries in place of those for the same structure."""
    replaced = set(map(fold, given))
    return {name: values for name, values in table.items() if fold(name) not in replaced} | dict(given)
