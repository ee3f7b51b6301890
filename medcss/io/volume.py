"""Arrays that never travel without their geometry."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from medcss.errors import DataError
from medcss.io import interop
from medcss.io.boxes import Box, bounding_box, hull, intersect, relative, sizes
from medcss.io.formats.stored import Stored
from medcss.io.guards import check_affine, check_size, finite

if TYPE_CHECKING:
    from nibabel import Nifti1Image
    from nibabel.spatialimages import SpatialImage
    from SimpleITK import Image

    from medcss.io.interop import MetaTensor

SizeUnit = Literal["ml", "mm2", "pixels"]
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The shares of red, green and blue in grey (ITU-R BT.601)."""


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan on a regular grid, in the axis order of its file.

    Args:
        array: (channel, i, j, k) real numbers, or (i, j, k) for one channel, or (i, j) for one slice. NaN and infinite
            voxels become background in a copy, with a notice: air in CT, and else the channel's lowest value. A clean
            array is not copied.
        affine: 4 x 4, from voxel indices to RAS+ millimetres, as in nibabel.
        modality: A DICOM code such as "CT" or "MR", if it is known.

    Raises:
        DataError: If the array's shape or type, or the affine, cannot be those of a scan.

    Example:
        >>> import numpy as np
        >>> scan = Volume(np.zeros((64, 48, 20), np.int16), np.diag([1.0, 1.0, 5.0, 1.0]), "CT")
        >>> scan.array.shape, scan.spacing_mm, scan.size_unit
        ((1, 64, 48, 20), (1.0, 1.0, 5.0), 'ml')
    """

    array: np.ndarray
    """(channel, i, j, k), finite, of any real type. Hounsfield units for CT."""
    affine: np.ndarray
    """4 x 4, from voxel indices to RAS+ millimetres. It may be oblique or sheared."""
    modality: str | None = None
    """A DICOM code such as "CT", "MR" or "PT", where the file or its data set states one."""
    acquired: np.ndarray | None = None
    """Where uneven slices were interpolated: for each k, the index of the nearest slice that was acquired."""
    has_spacing: bool = True
    """False if the pixel size is unknown. The affine then counts in pixels, and no result is given in mm or ml."""
    rgb: bool = False
    """Whether the three channels are red, green and blue."""
    may_be_cine: bool = False
    """Whether the first axis may be time, since nothing says that it holds channels."""
    channel_names: tuple[str, ...] = ()
    """What each channel is, such as "CT" and "PT", where that is known."""
    own_channel: int | None = None
    """Where several series were joined: the one on whose grid they lie."""

    def __post_init__(self) -> None:
        array, affine = np.asarray(self.array), np.asarray(self.affine)
        if array.ndim not in (2, 3, 4) or array.dtype.kind not in "biuf":
            raise DataError(
                f"the volume: its array has the shape {array.shape} and the type {array.dtype}. "
                "Give real numbers as (channel, i, j, k), (i, j, k) or (i, j)."
            )
        array = array if array.ndim == 4 else np.atleast_3d(array)[None]
        check_size("the volume", array.shape)
        if affine.shape != (4, 4) or affine.dtype.kind not in "iuf" or not np.allclose(affine[3], [0, 0, 0, 1]):
            raise DataError("the volume: its affine is no 4 x 4 matrix of numbers whose last row is 0 0 0 1. Give one.")
        check_affine("the volume", affine)
        if not isinstance(self.modality, str | None):
            raise DataError("the volume: its modality is no text. Give a DICOM code such as 'CT' or 'MR', or None.")
        if self.rgb and len(array) != 3:
            raise DataError(f"the volume: is said to be RGB, but has {len(array)} channel(s). Put the colours first.")
        modality = self.modality.upper() if self.modality else None
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        object.__setattr__(self, "array", finite("the volume", array, modality))
        object.__setattr__(self, "affine", affine.astype(float))
        object.__setattr__(self, "modality", modality)

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, spacing: tuple[float, float] | None = None, modality: str | None = None
    ) -> Self:
        """A 2-D image, from pixels as Pillow and pydicom give them.

        Args:
            pixels: (row, column), or (row, column, 3) for red, green and blue.
            spacing: Millimetres between rows and between columns, as in DICOM's PixelSpacing. None if unknown.
            modality: A DICOM code such as "US" or "DX".

        Returns:
            A volume of one slice, whose i runs along a row and whose j runs down the picture. It lies as an axial
            slice does on a radiologist's screen.

        Example:
            >>> import numpy as np
            >>> picture = Volume.from_pixels(np.zeros((270, 400), np.uint8))
            >>> picture.shape, picture.is_2d, picture.size_unit
            ((400, 270, 1), True, 'pixels')
        """
        pixels = np.asarray(pixels)
        if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
            raise DataError(f"the picture: has the shape {pixels.shape}. Give (row, column) or (row, column, 3).")
        down, across = (1.0, 1.0) if spacing is None else spacing
        affine = np.diag([-across, -down, 1.0, 1.0])
        array = np.atleast_3d(pixels).T[..., None]
        return cls(array, affine, modality, has_spacing=spacing is not None, rgb=pixels.ndim == 3)

    @classmethod
    def from_nibabel(cls, image: "SpatialImage", modality: str | None = None) -> Self:
        """From an image of nibabel, whose fourth axis becomes the channels.

        Raises:
            DataError: If it is no such image, or is 3-D and has no orientation.

        Example:
            >>> from medcss.phantom import patient
            >>> nifti = patient(0)[0].to_nibabel()
            >>> nifti.shape, Volume.from_nibabel(nifti, "CT").array.shape
            ((72, 56, 24), (1, 72, 56, 24))
        """
        return cls._from_voxels(*interop.from_nibabel(image), modality)

    @classmethod
    def from_simpleitk(cls, image: "Image", modality: str | None = None) -> Self:
        """From an image of SimpleITK, whose components or fourth axis become the channels.

        Example:
            >>> import SimpleITK as sitk
            >>> Volume.from_simpleitk(sitk.Image([64, 48, 20], sitk.sitkInt16), "MR").shape
            (64, 48, 20)
        """
        return cls._from_voxels(*interop.from_simpleitk(image), modality)

    @classmethod
    def from_metatensor(cls, tensor: "MetaTensor", modality: str | None = None) -> Self:
        """From one scan as MONAI's `LoadImage` and transforms give it, with or without a first axis of channels.

        Give CT in Hounsfield units: medcss normalises intensities itself.

        Example:
            >>> from medcss.phantom import patient
            >>> tensor = patient(0)[0].to_metatensor()
            >>> tuple(tensor.shape), Volume.from_metatensor(tensor, "CT").spacing_mm
            ((1, 72, 56, 24), (4.0, 4.0, 6.0))
        """
        return cls._from_voxels(*interop.from_metatensor(tensor), modality)

    @classmethod
    def _from_voxels(cls, array: np.ndarray, affine: np.ndarray | None, modality: str | None) -> Self:
        stored = Stored.of("the image", array, affine)
        return cls(stored.array, stored.affine, modality, has_spacing=stored.has_spacing)

    def to_nibabel(self) -> "Nifti1Image":
        """As a NIfTI image that shares its voxels. Several channels are its fourth axis."""
        return interop.to_nibabel(self.array, self.affine)

    def to_simpleitk(self) -> "Image":
        """As a 3-D image of SimpleITK, in its LPS+ space. Several channels are its components."""
        return interop.to_simpleitk(self.array, self.affine)

    def to_metatensor(self) -> "MetaTensor":
        """As a MetaTensor of MONAI, with the channels first."""
        return interop.to_metatensor(self.array, self.affine)

    @property
    def shape(self) -> tuple[int, ...]:
        """Voxels along i, j and k."""
        return self.array.shape[1:]

    @property
    def is_2d(self) -> bool:
        """Whether it is one slice. Its spacing along k then means nothing."""
        return self.shape[2] == 1

    @property
    def spacing(self) -> np.ndarray:
        """Millimetres between voxels along i, j and k, or ones unless it `has_spacing`."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def spacing_mm(self) -> tuple[float, ...] | None:
        """The spacing to report: two numbers for a 2-D image, and None if the pixel size is unknown."""
        return tuple(self.spacing[: 2 if self.is_2d else 3].round(4).tolist()) if self.has_spacing else None

    @property
    def voxel_ml(self) -> float:
        """A voxel's volume by the affine. Show it to a user only where `size_unit` is "ml"."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def size_unit(self) -> SizeUnit:
        """What a structure's size can truly be given in."""
        if not self.has_spacing:
            return "pixels"
        return "mm2" if self.is_2d else "ml"

    @property
    def voxel_size(self) -> float:
        """One voxel, in `size_unit`."""
        area = float(np.linalg.norm(np.cross(self.affine[:3, 0], self.affine[:3, 1])))
        return {"ml": self.voxel_ml, "mm2": area, "pixels": 1.0}[self.size_unit]

    def with_channels(self, count: int) -> Self:
        """A colour picture in grey for one channel, and a grey picture in colour for three. Else itself."""
        if self.rgb and count == 1:
            return replace(self, array=np.tensordot(LUMA, self.array, 1)[None], rgb=False)
        if count == 3 and len(self.array) == 1 and self.is_2d:
            return replace(self, array=self.array.repeat(3, axis=0), rgb=True)
        return self

    def frames(self) -> list[Self]:
        """Each volume along the first axis as a scan of one channel. They share its memory."""
        return [replace(self, array=frame[None], rgb=False, may_be_cine=False) for frame in self.array]


@dataclass(frozen=True, eq=False)
class Mask:
    """One structure on a volume's grid. Only its box is held, so many masks cost little more than one."""

    shape: tuple[int, ...]
    box: Box
    inside: np.ndarray
    """Booleans, with the shape of `box`."""

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        box = bounding_box(array)
        return cls(array.shape, box, array[box].astype(bool))

    @property
    def voxels(self) -> int:
        return int(np.count_nonzero(self.inside))

    def full(self) -> np.ndarray:
        array = np.zeros(self.shape, bool)
        array[self.box] = self.inside
        return array

    def within(self, box: Box) -> np.ndarray:
        """Its booleans in any box of the grid."""
        array = np.zeros(sizes(box), bool)
        shared = intersect(box, self.box)
        if all(sizes(shared)):
            array[relative(shared, box)] = self.inside[relative(shared, self.box)]
        return array

    def __or__(self, other: "Mask") -> "Mask":
        box = hull([self.box, other.box])
        return Mask(self.shape, box, self.within(box) | other.within(box))


@dataclass(frozen=True, eq=False)
class SkippedSlices:
    """The slices on which nobody drew a structure, although it may be there."""

    axis: int
    """0, 1 or 2, for i, j or k of the image's array."""
    unlabelled: np.ndarray
    """A boolean for each slice along that axis."""

    def mask(self, shape: tuple[int, ...]) -> Mask:
        """These slices, whole, on a grid of `shape`."""
        [span] = bounding_box(self.unlabelled)
        box = tuple(span if axis == self.axis else slice(0, n) for axis, n in enumerate(shape))
        inside = np.zeros(sizes(box), bool)
        np.moveaxis(inside, self.axis, 0)[self.unlabelled[span]] = True
        return Mask(shape, box, inside)


@dataclass(frozen=True, eq=False)
class Labels:
    """What was annotated in one case. A structure without a mask here is unknown, not absent."""

    masks: Mapping[str, Mask]
    ignored: Mask | None = None
    """Voxels that count neither as a structure nor as background."""
    skipped: Mapping[str, SkippedSlices] = field(default_factory=dict)
    """For each structure that was drawn on only some slices, those that were left out."""

    def unknown(self, name: str) -> Mask | None:
        """The voxels where it is not known whether the structure is there: ignored ones, and its skipped slices."""
        if name not in self.skipped:
            return self.ignored
        skipped = self.skipped[name].mask(self.masks[name].shape)
        return skipped | self.ignored if self.ignored else skipped


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Structures on the grid of `image`, as `Site.segment` returns them: each whole, and all in one label map.

    Example:
        >>> from medcss.io.overlap import label_map
        >>> from medcss.io.volume import Mask
        >>> from medcss.phantom import patient
        >>> image, organs = patient(0)
        >>> masks, values = {"liver": Mask.of(organs["liver"])}, {"liver": 1}
        >>> result = Segmentation(image, masks, values, label_map(masks, values, image.shape))
        >>> result.masks["liver"].full().shape, round(result.sizes["liver"]), image.size_unit
        ((72, 56, 24), ..., 'ml')
        >>> result.to_nibabel().to_filename("liver.nii.gz")
    """

    image: Volume
    masks: Mapping[str, Mask]
    """Each structure whole, so masks may overlap. An empty mask means that it was not found."""
    values: Mapping[str, int]
    """Each structure's value in the label map."""
    label_map: np.ndarray
    """(i, j, k) unsigned integers, with overlaps settled."""
    confidence: Mapping[str, float] = field(default_factory=dict)
    """For each structure that was looked for, an estimate of its mask's Dice."""
    notes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Reasons to review a structure's mask."""

    @property
    def sizes(self) -> dict[str, float]:
        """Of each structure whole, in the image's `size_unit`."""
        return {name: mask.voxels * self.image.voxel_size for name, mask in self.masks.items()}

    def to_nibabel(self) -> "Nifti1Image":
        """The label map, as a NIfTI image."""
        return interop.to_nibabel(self.label_map[None], self.image.affine)

    def to_simpleitk(self) -> "Image":
        """The label map, as an image of SimpleITK."""
        return interop.to_simpleitk(self.label_map[None], self.image.affine)

    def to_metatensor(self) -> "MetaTensor":
        """The label map, as a MetaTensor of MONAI with one channel."""
        return interop.to_metatensor(self.label_map[None], self.image.affine)
