"""Segmentations as DICOM objects that refer to their source slices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.uid import generate_uid

from medcss.errors import DataError
from medcss.io.boxes import Box
from medcss.io.checksum import stamp_of_slices
from medcss.io.dicom.provenance import MAKER, UNREVIEWED
from medcss.io.dicom.stack import Stack
from medcss.io.guards import reading
from medcss.io.style import Code, Style, colour_of
from medcss.io.volume import Segmentation

SERIES_NUMBER = 9000
MAX_NESTING = 32
BLANKABLE = {
    # The standard lets these be empty. Anonymisers drop them, or fill them with what no reader accepts.
    **dict.fromkeys(("PatientID", "PatientName", "ReferringPhysicianName"), r".*"),
    **dict.fromkeys(("AccessionNumber", "StudyID"), r".{0,16}"),
    **dict.fromkeys(("PatientBirthDate", "StudyDate"), r"[12]\d{7}"),
    **{"PatientSex": r"[MFO]", "PatientAge": r"\d{3}[DWMY]", "StudyTime": r"[\d.]+"},
}


@dataclass(frozen=True)
class CodedMask:
    """One structure of a result, on the original slices."""

    label: str
    value: int
    colour: tuple[int, ...]
    code: Code | None
    roi_type: str
    box: Box
    """Columns and rows."""
    slices: Mapping[int, np.ndarray]
    """By the frame's index in its stack, with the shape of `box`."""


def structures_of(segmentation: Segmentation, stack: Stack | None, styles: Mapping[str, Style]) -> list[CodedMask]:
    """`stack` is None for a 2-D image."""
    structures = []
    for name, mask in segmentation.masks.items():
        style, value = styles.get(name, Style()), segmentation.values[name]
        look = (colour_of(style, value), style.code, style.roi_type or "")
        slices = stack.to_frames(mask) if stack else {0: mask.inside[..., 0]} if mask.voxels else {}
        structures.append(CodedMask(long_string(name), value, *look, mask.box[:2], slices))
    return structures


def stamp_of(structures: Sequence[CodedMask]) -> str:
    pixels = {}
    for structure in structures:
        corner = [side.start for side in structure.box]
        pixels[structure.label] = {index: np.argwhere(inside) + corner for index, inside in structure.slices.items()}
    return stamp_of_slices(pixels)


def decode_text(dataset: Dataset, depth: int = 0) -> None:
    """Decode each value in place, so that it is written in UTF-8. pydicom would keep the bytes of what was copied."""
    if depth > MAX_NESTING:
        raise ValueError(f"sequences nested more than {MAX_NESTING} deep")
    for element in dataset:
        if element.VR == "PN" and element.value:
            names = element.value if isinstance(element.value, MultiValue) else [element.value]
            element.value = "\\".join(map(str, names))
        elif element.VR == "SQ":
            for inner in element.value:
                decode_text(inner, depth + 1)
                inner.pop("SpecificCharacterSet", None)


def long_string(text: str) -> str:
    """What DICOM's LO can hold."""
    return "".join(c if c.isprintable() and c != "\\" else "_" for c in text)[:64]


def read_source(path: Path) -> Dataset:
    """The header of a source slice, fit to copy the patient and the study from."""
    with reading(path, "DICOM"):
        source = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
            if not source.get(keyword):
                raise DataError(f"{path}: has no {keyword} to refer to. Export it with its UIDs, or write NIfTI.")
        if not source.get("FrameOfReferenceUID"):
            source.FrameOfReferenceUID = generate_uid(entropy_srcs=[source.SeriesInstanceUID])
        for keyword, pattern in BLANKABLE.items():
            text = str(source.get(keyword) or "")  # decoded here, from the source's character set
            setattr(source, keyword, text if re.fullmatch(pattern, text) else "")
    return source


def identity() -> dict[str, Any]:
    """What highdicom needs to know of a new object and its maker."""
    return {
        "series_instance_uid": generate_uid(prefix=None),
        "sop_instance_uid": generate_uid(prefix=None),
        "series_number": SERIES_NUMBER,
        "instance_number": 1,
        "series_description": UNREVIEWED,
        "manufacturer": MAKER,
        "manufacturer_model_name": "medcss",
        "software_versions": version("medcss"),
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset
