"""Labels that are kept as volume files: label maps, single masks and Slicer's segmentations."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medcss.errors import DataError
from medcss.io.boxes import Box, hull
from medcss.io.formats import nifti, nrrd, picture
from medcss.io.formats.files import is_nifti, is_nrrd, is_picture, read_volume
from medcss.io.formats.nesting import Nesting
from medcss.io.formats.stored import Stored
from medcss.io.guards import notice, report_cut, sized
from medcss.io.names import ValueTable, fold, listed
from medcss.io.placement import Placement, mask_at, place
from medcss.io.volume import Labels, Mask, Volume

MAX_VALUE = 65535
FRACTION_TOLERANCE = 0.05
SCALING_TOLERANCE = 0.25
"""Labels that were stored as scaled integers are further from whole numbers, but each by one amount everywhere."""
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
    """Each volume of a file of labels, at the voxel size of `image` and in its axis order."""
    if is_picture(path) and not image.is_2d:
        raise DataError(f"{path}: is a 2-D picture, and its scan is 3-D. Export the labels as a volume, such as NIfTI.")
    stored = picture.read_labels(path) if is_picture(path) else read_volume(path)
    arrays = [_whole_numbers(path, array) for array in stored.array]
    unmoved = Placement((0, 1, 2), (), (0, 0, 0), image.shape)
    if stored.shape == (1, 1, 1) and not stored.array.any():  # Slicer's empty segmentation, which lies nowhere.
        return [Layer(array, unmoved) for array in arrays]
    if image.is_2d and stored.shape[2] == 1:
        stored = replace(stored, affine=np.where([0, 0, 1, 0], image.affine, stored.affine))  # No thickness counts.
        if not (image.has_spacing and stored.has_spacing):
            placement = _place_pixels(path, stored, image) or unmoved
            return [Layer(placement.turn(array), placement) for array in arrays]
    nesting = Nesting(path, stored.shape, stored.affine, image)
    placement = place(path, nesting.shape, nesting.affine, image)
    layers = [Layer(placement.turn(nesting.resample(array)), placement) for array in arrays]
    if nesting.shape != stored.shape:
        notice(f"{path}: its {sized(stored.shape)} voxels nest in its image's {sized(image.shape)}, and are resampled")
    elif (shape := layers[0].array.shape) != image.shape:
        notice(f"{path}: has {sized(shape)} voxels and its image {sized(image.shape)}; it is placed by position")
    return layers


def _place_pixels(path: Path, stored: Stored, image: Volume) -> Placement | None:
    """Where one of two pictures has no pixel size, they are the same grid by their affines, or else pixel by pixel."""
    with suppress(DataError):
        placement = place(path, stored.shape, stored.affine, image)
        if placement.turn(stored.array[0]).shape == image.shape:
            return placement
    if stored.shape != image.shape:
        raise DataError(
            f"{path}: has {sized(stored.shape[:2])} pixels, and its image {sized(image.shape[:2])}. "
            "Save it in the image's size."
        )
    return None


def _read_single_layer(path: Path, image: Volume) -> Layer:
    layer, *others = read_layers(path, image)
    if others:
        raise DataError(
            f"{path}: holds {len(others) + 1} volumes, not one. Export one label map for each scan, or a .seg.nrrd."
        )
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
    if low < -SCALING_TOLERANCE or high > MAX_VALUE:
        raise DataError(f"{path}: has values from {low:g} to {high:g}, {LIKE_AN_IMAGE}")
    if array.dtype.kind != "f":
        return array
    whole = np.rint(array)
    error = np.abs(array - whole)
    if error.max() > FRACTION_TOLERANCE and not (error.max() < SCALING_TOLERANCE and _is_scaled(array)):
        if high > FEW_VALUES:
            raise DataError(f"{path}: has fractions up to {high:g}, {LIKE_AN_IMAGE}")
        raise DataError(
            f"{path}: has fractions such as {array.flat[error.argmax()]:.3g}, and labels are whole numbers. "
            "Resample labels by nearest neighbour, and threshold probabilities."
        )
    if error.any():
        notice(f"{path}: values within {error.max():.2g} of a whole number are rounded")
    return whole.astype(np.uint16)


def _is_scaled(array: np.ndarray) -> bool:
    values = np.unique(array)
    return len(np.unique(np.rint(values))) == len(values)


@dataclass(frozen=True, eq=False)
class LabelFile:
    path: Path

    def is_unreviewed(self) -> bool:
        if is_nifti(self.path):
            return nifti.is_unreviewed(self.path)
        if is_picture(self.path):
            return picture.is_unreviewed(self.path)
        return is_nrrd(self.path) and nrrd.is_unreviewed(self.path)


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
        layer = self._with_white_named(_read_single_layer(self.path, image))
        if self.declared is not None and (strays := sorted(set(layer.boxes) - self.declared)):
            notice(f"{self.path}: values that the data set does not name are read as background: {listed(strays)}")
        ignored = layer.mask(self.ignore)
        masks = {name: layer.mask(self.values[name], f"{self.path}: '{name}'") for name in names}
        return Labels(masks, ignored if ignored.voxels else None)

    def _with_white_named(self, layer: Layer) -> Layer:
        """Masks are often saved in black and white, whatever value their data set gives its one structure."""
        named = {value for values in self.values.values() for value in values}.union(self.declared or ()) - {0}
        if not is_picture(self.path) or set(layer.boxes) != {picture.WHITE} or named != {1}:
            return layer
        notice(f"{self.path.parent}: in black and white masks, {picture.WHITE} is read as 1", once=True)
        return replace(layer, array=layer.array // picture.WHITE)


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
        if not any(layer.boxes for layer in layers):  # Slicer saves one layer then, whatever the segments say.
            return Labels({name: layers[0].mask(()) for name in self.names if name in names})
        if not all(0 <= segment.layer < len(layers) for segment in self.segments):
            raise DataError(f"{self.path}: a segment is on a layer that the file lacks. Save it again in Slicer.")
        wanted = [s for s in self.segments if s.started and (s.name in names or s.name == self.ignore)]
        masks = {s.name: layers[s.layer].mask([s.value], f"{self.path}: '{s.name}'") for s in wanted}
        ignored = masks.pop(self.ignore, None) if self.ignore else None
        return Labels(masks, ignored if ignored and ignored.voxels else None)


def slicer_segments(path: Path) -> SlicerSegments | None:
    """The file's own named segments, if it has any. One that has voxels was started, whatever its status says."""
    segments = nrrd.read_segments(path) if is_nrrd(path) else None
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
