"""What planning needs to know of each case: its spacing, its body, and the shapes of its structures."""

import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy import ndimage

from medcss.io.boxes import Box, bounding_box, intersect, sizes
from medcss.io.channel_names import ChannelName, channel_names
from medcss.io.hounsfield import GLANCE_VOXELS, hounsfield_channels
from medcss.io.volume import Labels, Mask, Volume
from medcss.preprocessing.grid import Axes
from medcss.preprocessing.intensity import find_body
from medcss.preprocessing.interpolation import interpolate_labels

FIXED_WITHIN = 0.25
"""An organ's centroid scatters between patients by less than this share of its length. A glioma's does by half."""
FREE_FROM = 0.28
"""Even among three patients, an organ's centroid rarely scatters by more than this share."""
LESION_VOLUME_SPREAD = 0.6
"""The deviation of ln(ml) between patients is 0.2 to 0.45 for organs, and 0.8 for gliomas."""
FEWEST_FOR_VOLUME = 5
SPECK = 0.02
"""A piece with less than this share of a label is a slip of the pen."""


@dataclass(frozen=True)
class StructureShape:
    """One structure in one scan."""

    depth_mm: float
    """Volume over surface: a third of a ball's radius, half of a tube's."""
    pieces: int
    extent_mm: np.ndarray
    """The least extent of any piece along each RAS axis."""
    length_mm: float
    """The longest side of its box."""
    offset_mm: np.ndarray
    """How far right, and how far forward, its centroid lies of the body's at that height."""
    height_mm: float
    """How far its centroid lies above the scan's middle."""
    width_mm: float
    """From left to right."""
    volume_ml: float

    @classmethod
    def of(cls, mask: Mask, image: Volume, ras: list[int], body: np.ndarray) -> Self:
        padded = np.pad(mask.inside, 1)
        axes = range(2 if image.is_2d else 3)
        faces = [np.count_nonzero(np.diff(padded, axis=axis)) / image.spacing[axis] for axis in axes]
        pieces, _ = ndimage.label(mask.inside, np.ones((3, 3, 3)))
        real = np.bincount(pieces.ravel())[1:] >= min(SPECK * mask.voxels, np.bincount(pieces.ravel())[1:].max())
        extents = np.array([sizes(box) for box in ndimage.find_objects(pieces)])[real]
        # The faces of voxels overstate a smooth surface by a half, on average over its directions.
        depth_mm = 1.5 * mask.voxels / sum(faces)
        level = tuple(side if axis == ras[2] else slice(0, None) for axis, side in enumerate(mask.box))
        centroid = _centroid(mask.inside, mask.box)
        offset = centroid - _centroid(body[level], level)
        return cls(
            depth_mm=depth_mm,
            pieces=int(real.sum()),
            extent_mm=(extents.min(0) * image.spacing)[ras],
            length_mm=float((image.spacing * sizes(mask.box)).max()),
            offset_mm=(image.affine[:3, :3] @ offset)[:2],
            height_mm=float(image.affine[2, :3] @ (centroid - np.array(image.shape) / 2)),
            width_mm=float((image.spacing * sizes(mask.box))[ras[0]]),
            volume_ml=mask.voxels * image.voxel_ml,
        )


def _centroid(inside: np.ndarray, box: Box) -> np.ndarray:
    """As voxel indices of the grid in which `box` lies. Every other voxel of a large array is enough."""
    step = 1 + round((inside.size / GLANCE_VOXELS) ** (1 / 3))
    points = np.argwhere(inside[::step, ::step, ::step]) * step if inside.size > GLANCE_VOXELS else np.argwhere(inside)
    centre = points.mean(0) if len(points) else np.array(inside.shape) / 2
    return centre + [side.start for side in box]


@dataclass(frozen=True)
class Fingerprint:
    """What planning needs to know of one case. Its axes are RAS."""

    modality: str | None
    channels: int
    hounsfield: tuple[int, ...]
    spacing: np.ndarray
    body_mm: np.ndarray
    shapes: dict[str, StructureShape]
    channel_names: tuple[ChannelName, ...]
    flat_axis: int | None
    """The axis across a 2-D image."""
    enclosed: bool
    """Whether the body ends within the scan both above and below, as a skull-stripped brain does."""
    overlaps: frozenset[frozenset[str]]
    """The pairs of structures that share a voxel."""
    patient: Hashable = field(default_factory=object, repr=False)

    @classmethod
    def of(cls, image: Volume, labels: Labels) -> Self:
        ras = list(Axes.of(image, slice_axis=2).order[::-1])
        hounsfield = hounsfield_channels(image)
        body = find_body(image.array[0], hounsfield=0 in hounsfield)
        box = bounding_box(body)
        masks = interpolate_labels(labels, image.spacing).masks
        return cls(
            modality=image.modality,
            channels=len(image.array),
            hounsfield=hounsfield,
            spacing=image.spacing[ras],
            body_mm=(image.spacing * sizes(box))[ras],
            shapes={name: StructureShape.of(mask, image, ras, body) for name, mask in masks.items() if mask.voxels},
            channel_names=channel_names(image.channel_names),
            flat_axis=ras.index(2) if image.is_2d else None,
            enclosed=box[ras[2]].start > 0 and box[ras[2]].stop < image.shape[ras[2]],
            overlaps=frozenset(_overlaps(labels.masks)),
        )

    def only(self, names: Collection[str]) -> Self:
        shapes = {name: shape for name, shape in self.shapes.items() if name in names}
        return replace(self, shapes=shapes, overlaps=frozenset(pair for pair in self.overlaps if pair <= shapes.keys()))


def _overlaps(masks: Mapping[str, Mask]) -> Iterator[frozenset[str]]:
    for (name, mask), (other_name, other) in itertools.combinations(masks.items(), 2):
        shared = intersect(mask.box, other.box)
        if all(sizes(shared)) and (mask.within(shared) & other.within(shared)).any():
            yield frozenset((name, other_name))


def shapes_of(fingerprints: Sequence[Fingerprint], name: str) -> list[StructureShape]:
    return [fingerprint.shapes[name] for fingerprint in fingerprints if name in fingerprint.shapes]


def _one_a_patient(fingerprints: Sequence[Fingerprint], name: str) -> list[StructureShape]:
    """A lesion stays in its place from one of a patient's scans to the next."""
    return list({found.patient: found.shapes[name] for found in fingerprints if name in found.shapes}.values())


def log_volume(fingerprints: Sequence[Fingerprint], name: str) -> tuple[float, float] | None:
    """The mean and the deviation of ln(ml). They are rounded, and of several patients, so that they describe nobody."""
    logarithms = np.log([shape.volume_ml for shape in _one_a_patient(fingerprints, name)])
    if len(logarithms) < FEWEST_FOR_VOLUME:
        return None
    return round(float(logarithms.mean()), 1), round(float(logarithms.std(ddof=1)), 1)


def is_single(fingerprints: Sequence[Fingerprint], name: str) -> bool:
    """Whether a structure is one piece in nearly every scan that has it."""
    return bool(np.mean([shape.pieces == 1 for shape in shapes_of(fingerprints, name)]) >= 0.8)


def has_fixed_place(fingerprints: Sequence[Fingerprint], name: str) -> bool | None:
    """Whether a structure lies in the same place in every patient, as an organ does. None if these do not tell."""
    shapes = _one_a_patient(fingerprints, name)
    if len(shapes) < 3:
        return None
    scatter_mm = np.sqrt(np.var([shape.offset_mm for shape in shapes], axis=0, ddof=1).sum())
    scatter, understated = scatter_mm / np.median([shape.length_mm for shape in shapes]), 1 + 2 / len(shapes)
    if understated * scatter < FIXED_WITHIN:
        return True
    volume_spread = np.log([shape.volume_ml for shape in shapes]).std(ddof=1)
    return False if scatter > FREE_FROM or volume_spread > LESION_VOLUME_SPREAD else None
