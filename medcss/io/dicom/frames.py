"""Single planes of DICOM files: where each lies, and how it is stored."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
)

from medcss.errors import DataError
from medcss.io.guards import check_size

DEFER_BYTES = 1024
UNDEFINED_LENGTH = 0xFFFFFFFF
COSINE_TOLERANCE = 0.01
MAX_SPARE_BYTES = 4096
"""Some writers pad the pixels to a block. More than that means that the header gives a wrong size."""
PLANE = {
    "ImagePositionPatient": ("PlanePositionSequence", 3),
    "ImageOrientationPatient": ("PlaneOrientationSequence", 6),
    "PixelSpacing": ("PixelMeasuresSequence", 2),
}
"""What places a frame: each tag's macro, and its number of values."""
PADDING = ("PixelPaddingValue", "PixelPaddingRangeLimit")
VARIANTS = {
    # What tells apart two frames at one position: (the classic tag), (the enhanced macro and its tag).
    "echo": (("EchoTime", "EchoNumbers"), ("MREchoSequence", "EffectiveEchoTime")),
    "time": (("TemporalPositionIdentifier",), ("FrameContentSequence", "TemporalPositionIndex")),
    "b": (("DiffusionBValue",), ("MRDiffusionSequence", "DiffusionBValue")),
    "type": (("ImageType",), ("MRImageFrameTypeSequence", "FrameType")),
    "acquisition": (("AcquisitionNumber",), ("FrameContentSequence", "FrameAcquisitionNumber")),
    "phase": (("TriggerTime",), ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime")),
}

Reference = tuple[str, int]
"""An image's SOPInstanceUID, and a frame's number from 1, or 0 for the whole image."""


@dataclass(frozen=True)
class Storage:
    """Plain little-endian pixels, which can be read without parsing the file again."""

    offset: int
    dtype: np.dtype
    bits_allocated: int
    bits_stored: int


@dataclass(frozen=True, eq=False)
class Frame:
    path: Path
    index: int
    """Among the frames of its file."""
    uid: str
    series_uid: str
    number: int | None
    shape: tuple[int, int]
    """Columns and rows."""
    position: np.ndarray
    """Of the first pixel's centre, in LPS+ millimetres."""
    axes: np.ndarray
    """2 x 3: the step to the next column and to the next row."""
    slope: float
    intercept: float
    has_intercept: bool
    """Whether the file states one."""
    storage: Storage | None
    padding: tuple[int, int] | None
    """The range of stored values that mean "outside the field of view"."""
    thickness: float | None
    variant: Mapping[str, tuple[str, ...]]
    """Its echo, time point and so on, by the keys of `VARIANTS`."""
    acquired: tuple[str, str]
    """Its AcquisitionDate and AcquisitionTime."""


def open_dataset(path: Path) -> Dataset:
    """Parse a file. Long values stay on disk until they are asked for."""
    dataset = pydicom.dcmread(path, defer_size=DEFER_BYTES, force=True)
    last = dataset.get_item(max(dataset.keys()), keep_deferred=True)
    deflated = dataset.file_meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian
    if isinstance(last, RawDataElement) and last.length != UNDEFINED_LENGTH and not deflated:
        missing = last.value_tell + last.length - path.stat().st_size
        if missing > 0:
            raise EOFError(f"{missing:,} bytes are missing")
    return dataset


@cache
def _tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def _has(dataset: Dataset, keyword: str) -> bool:
    return _tag(keyword) in dataset.keys()  # noqa: SIM118 (much faster)


def raw(dataset: Dataset, keyword: str) -> str:
    """An ASCII value as it is written. This is many times faster than pydicom's conversion, which counts here."""
    element = dataset.get_item(_tag(keyword))
    value = None if element is None else element.value
    if isinstance(value, bytes):
        return value.decode("latin-1").strip(" \0")
    return "" if value is None else "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)


def numbers(dataset: Dataset, keyword: str) -> np.ndarray:
    """The values of a decimal or integer string."""
    text = raw(dataset, keyword)
    return np.array(text.split("\\") if text else [], float)


def patient_of(dataset: Dataset) -> str:
    """Where an anonymiser has blanked the ID, the study stands in, so that patients are not lumped together."""
    return str(dataset.get("PatientID") or "").strip() or raw(dataset, "StudyInstanceUID")


def macro(dataset: Dataset, index: int, name: str) -> Dataset:
    """The item that holds a frame's attributes of one kind: its own, the shared one, or a classic file itself."""
    for keyword, item in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
        if _has(dataset, keyword) and dataset[keyword].value:
            found = dataset[keyword][item].get(name)
            if found:
                return found[0]
    return dataset


def nested(items: Iterable[Dataset], *sequences: str) -> list[Dataset]:
    """The items at the end of a path of sequences, which are named without their suffix `Sequence`."""
    for name in sequences:
        items = [inner for item in items for inner in item.get(f"{name}Sequence") or ()]
    return list(items)


def references(items: Iterable[Dataset]) -> frozenset[Reference]:
    """The images, or frames of images, that these items name."""
    return frozenset(
        (uid, int(number))
        for item in items
        if (uid := raw(item, "ReferencedSOPInstanceUID"))
        for number in numbers(item, "ReferencedFrameNumber").tolist() or [0]
    )


def is_placed(dataset: Dataset) -> bool:
    """Whether a file says where each of its frames lies in the patient."""
    if int(raw(dataset, "NumberOfFrames") or 1) > 1 and not _has(dataset, "PerFrameFunctionalGroupsSequence"):
        return False
    return all(raw(macro(dataset, 0, name), keyword) for keyword, (name, _) in PLANE.items())


def pixel_shape(path: Path, dataset: Dataset) -> tuple[tuple[int, int], int]:
    """The columns and rows of a file's frames, and their number."""
    if not (dataset.get("Rows") and dataset.get("Columns")):
        raise DataError(f"{path}: a DICOM header with no pixels. Export the images themselves.")
    shape, count = (dataset.Columns, dataset.Rows), int(raw(dataset, "NumberOfFrames") or 1)
    check_size(path, (*shape, count))
    if not _has(dataset, "PixelData") and not _has(dataset, "FloatPixelData"):
        raise EOFError("the pixels are missing")
    return shape, count


def read_frames(path: Path, dataset: Dataset) -> list[Frame]:
    shape, count = pixel_shape(path, dataset)
    if count > 1 and len(dataset.get("PerFrameFunctionalGroupsSequence", ())) != count:
        raise DataError(f"{path}: does not say where each of its {count} frames lies. Export it as single slices.")
    storage, padding = _storage(dataset, shape[0] * shape[1], count), _padding(dataset)
    uid, number = raw(dataset, "SOPInstanceUID"), raw(dataset, "InstanceNumber")

    def frame(index: int) -> Frame:
        position, axes = plane_of(path, dataset, index)
        rescale = macro(dataset, index, "PixelValueTransformationSequence")
        slope, intercept = _rescale(path, rescale)
        return Frame(
            path=path,
            index=index,
            uid=uid,
            series_uid=raw(dataset, "SeriesInstanceUID"),
            number=index if count > 1 else int(number) if number.isdecimal() else None,
            shape=shape,
            position=position,
            axes=axes,
            slope=slope,
            intercept=intercept,
            has_intercept=bool(raw(rescale, "RescaleIntercept")),
            storage=storage,
            padding=padding,
            thickness=_thickness(dataset, index),
            variant=_variant(dataset, index),
            acquired=(raw(dataset, "AcquisitionDate"), raw(dataset, "AcquisitionTime")),
        )

    return [frame(index) for index in range(count)]


def plane_of(path: Path, dataset: Dataset, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A frame's position and axes, as in `Frame`."""

    def required(keyword: str) -> np.ndarray:
        name, count = PLANE[keyword]
        values = numbers(macro(dataset, index, name), keyword)
        if len(values) != count or not np.isfinite(values).all():
            raise DataError(f"{path}: has no usable {keyword}, so its place is unknown. Export the original images.")
        return values

    position = required("ImagePositionPatient")
    cosines = required("ImageOrientationPatient").reshape(2, 3)
    between_rows, between_columns = required("PixelSpacing")
    if np.abs(cosines @ cosines.T - np.eye(2)).max() > COSINE_TOLERANCE or min(between_rows, between_columns) <= 0:
        raise DataError(f"{path}: its ImageOrientationPatient or PixelSpacing is impossible. Export it again.")
    return position, cosines * [[between_columns], [between_rows]]


def _rescale(path: Path, item: Dataset) -> tuple[float, float]:
    slope, intercept = float(raw(item, "RescaleSlope") or 1), float(raw(item, "RescaleIntercept") or 0)
    if slope == 0 or not abs(slope) + abs(intercept) < 1e20 or "ModalityLUTSequence" in item:
        raise DataError(f"{path}: has a modality LUT, or an unusable slope or intercept. Export the original images.")
    return slope, intercept


def _storage(dataset: Dataset, frame_pixels: int, count: int) -> Storage | None:
    pixels = dataset.get_item("PixelData", keep_deferred=True)
    syntax, bits = dataset.file_meta.get("TransferSyntaxUID", ImplicitVRLittleEndian), dataset.BitsAllocated
    if not isinstance(pixels, RawDataElement) or syntax not in (ImplicitVRLittleEndian, ExplicitVRLittleEndian):
        return None
    expected = (frame_pixels * count * bits + 7) // 8
    spare = pixels.length - expected
    is_whole_frames = spare > 1 and 8 * spare % (frame_pixels * bits) == 0
    if not 0 <= spare <= MAX_SPARE_BYTES or is_whole_frames or not 0 < dataset.BitsStored <= bits:
        raise ValueError(f"{pixels.length:,} bytes of pixels, where the header claims {expected:,}")
    dtype = np.dtype(f"<{'i' if dataset.PixelRepresentation else 'u'}{max(bits // 8, 1)}")
    return Storage(pixels.value_tell, dtype, bits, dataset.BitsStored)


def _variant(dataset: Dataset, index: int) -> dict[str, tuple[str, ...]]:
    variant, enhanced = {}, _has(dataset, "PerFrameFunctionalGroupsSequence")
    for kind, (classic, (name, keyword)) in VARIANTS.items():
        variant[kind] = tuple(raw(dataset, tag) for tag in classic)
        if enhanced:
            variant[kind] += (raw(macro(dataset, index, name), keyword),)
    return variant


def _thickness(dataset: Dataset, index: int) -> float | None:
    try:
        return float(raw(macro(dataset, index, "PixelMeasuresSequence"), "SliceThickness"))
    except ValueError:
        return None


def _padding(dataset: Dataset) -> tuple[int, int] | None:
    """The lowest and highest stored value that pads. Files mix up US and SS here, so only the bits count."""
    written = [dataset[keyword].value for keyword in PADDING if _has(dataset, keyword) and dataset[keyword].VM]
    if not written or "BitsStored" not in dataset:
        return None
    count = 1 << dataset.BitsStored
    lowest = -count // 2 if dataset.get("PixelRepresentation") else 0
    values = [int.from_bytes(n, "little") if isinstance(n, bytes) else int(n) for n in written]
    values = [(value - lowest) % count + lowest for value in values]
    return min(values), max(values)
