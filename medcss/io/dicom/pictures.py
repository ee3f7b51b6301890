"""2-D DICOM images: radiographs, ultrasound, single slices, and clips of these."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut

from medcss.errors import DataError
from medcss.io.dicom.frames import Reference, is_placed, macro, numbers, pixel_shape, plane_of, raw
from medcss.io.dicom.pixels import decode
from medcss.io.dicom.series import Series
from medcss.io.grid import LPS, affine_of
from medcss.io.guards import check_affine, check_size, notice, reading
from medcss.io.volume import Volume

MAX_FRAMES = 20_000
CENTIMETRES = 3
"""As PhysicalUnitsXDirection says it."""
ON_OWN_SCALE = ("CT", "MR", "PT")


@dataclass(frozen=True)
class PictureFrame:
    path: Path
    uid: str
    index: int
    """Among the frames of its file."""


@dataclass(frozen=True, eq=False)
class DicomPicture:
    """One frame, or those of a clip in the order of time."""

    series: Series
    planes: tuple[PictureFrame, ...]
    shape: tuple[int, int]
    """Columns and rows."""

    @classmethod
    def of(cls, path: Path, dataset: Dataset, series: Series) -> Self:
        """With all the frames of a file."""
        shape, count = pixel_shape(path, dataset)
        if count > MAX_FRAMES:
            raise DataError(f"{path}: claims {count:,} frames, and the limit is {MAX_FRAMES:,}. Export a shorter clip.")
        return cls(
            series, tuple(PictureFrame(path, raw(dataset, "SOPInstanceUID"), index) for index in range(count)), shape
        )

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(plane.path for plane in self.planes))

    @cached_property
    def references(self) -> frozenset[Reference]:
        """Every way in which labels may name one of its frames."""
        return frozenset((plane.uid, number) for plane in self.planes for number in (0, plane.index + 1))

    @property
    def series_uids(self) -> frozenset[str]:
        return frozenset({self.series.uid})

    def frames(self) -> list[Self]:
        """Each frame of a clip as a picture of its own."""
        return [replace(self, planes=(plane,)) for plane in self.planes]

    def load(self) -> Volume:
        """A clip is grey, with its frames along the first axis."""
        check_size(self.planes[0].path, (*self.shape, len(self.planes)))
        frames = self._read()
        first = next(frames)
        if len(self.planes) == 1:
            return first
        arrays = [first.with_channels(1).array, *(frame.with_channels(1).array for frame in frames)]
        return replace(first, array=np.concatenate(arrays), rgb=False, may_be_cine=True)

    def _read(self) -> Iterator[Volume]:
        for path, planes in groupby(self.planes, key=lambda plane: plane.path):
            indices = [plane.index for plane in planes]
            with reading(path, "DICOM that can be decoded"):
                dataset = pydicom.dcmread(path, force=True)
                pairs = zip(indices, decode(dataset, indices), strict=True)
                frames = [self._volume(path, dataset, index, stored) for index, stored in pairs]
            yield from frames

    def _volume(self, path: Path, dataset: Dataset, index: int, stored: np.ndarray) -> Volume:
        pixels, modality = _values(dataset, index, stored), self.series.known_modality
        if not is_placed(dataset):
            return Volume.from_pixels(pixels, _spacing(path, dataset, index), modality)
        position, axes = plane_of(path, dataset, index)
        normal = np.cross(*axes)
        affine = LPS @ affine_of(np.vstack([axes, normal / np.linalg.norm(normal)]), position)
        check_affine(path, affine)
        return replace(Volume.from_pixels(pixels, (1, 1), modality), affine=affine)


def _values(dataset: Dataset, index: int, stored: np.ndarray) -> np.ndarray:
    """Red, green and blue, or else grey in which dense tissue is bright, as it is shown."""
    photometric = raw(dataset, "PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)[..., :3]
    if stored.ndim == 3:
        return stored[..., 0] if (stored == stored[..., :1]).all() else stored
    rescale = macro(dataset, index, "PixelValueTransformationSequence")
    is_scaled = rescale.get("ModalityLUTSequence") or (
        raw(rescale, "RescaleSlope") and raw(rescale, "RescaleIntercept")
    )
    values = apply_modality_lut(stored, rescale).astype(np.float32) if is_scaled else stored
    if photometric == "MONOCHROME1" and raw(dataset, "Modality") not in ON_OWN_SCALE:
        return values.max() - values + values.min()
    return values


def _spacing(path: Path, dataset: Dataset, index: int) -> tuple[float, float] | None:
    """Millimetres between rows and between columns: in the patient if that is stated, else at the detector."""
    magnification = numbers(dataset, "EstimatedRadiographicMagnificationFactor").max(initial=1)
    stated = (
        numbers(macro(dataset, index, "PixelMeasuresSequence"), "PixelSpacing"),
        numbers(macro(dataset, index, "FramePixelDataPropertiesSequence"), "ImagerPixelSpacing") / magnification,
        numbers(dataset, "NominalScannedPixelSpacing"),
    )
    regions = {
        (round(10 * abs(region.get("PhysicalDeltaY") or 0), 6), round(10 * abs(region.get("PhysicalDeltaX") or 0), 6))
        for region in dataset.get("SequenceOfUltrasoundRegions") or ()
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == CENTIMETRES
    }
    if len(regions) > 1:
        notice(f"{path}: its ultrasound regions differ in scale, so sizes are given in pixels")
        return None
    usable = [own for own in (*map(np.array, regions), *stated) if len(own) == 2 and (own > 0).all()]
    return (float(usable[0][0]), float(usable[0][1])) if usable else None
