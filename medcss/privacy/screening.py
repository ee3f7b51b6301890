"""Searches for what must never be stored: images and identifiers. They catch accidents, not a determined insider."""

import re

import numpy as np

IMAGE_SIGNATURES = {
    "DICOM": (128, b"DICM"),
    "NIfTI": (344, b"n+1\0"),
    "NIfTI-2": (4, b"n+2\0"),
    "NRRD": (0, b"NRRD"),
    "PNG": (0, b"\x89PNG"),
    "JPEG": (0, b"\xff\xd8\xff"),
    "NumPy": (0, b"\x93NUMPY"),
    "gzip (perhaps NIfTI)": (0, b"\x1f\x8b"),
}
SIGNATURE_BYTES = 348

IDENTIFIERS = {
    "a DICOM UID": r"\b[012](\.\d{1,40}){5}",
    "a DICOM person name": r"[^\W\d]{2}\^[^\W\d]",
    "a patient number": r"(?i)(?<![a-z])(mrn|pid|patient|subject|case|accession)[ _#:=-]{0,3}(id)?[ _#:=-]{0,3}\d{2}",
    "a scan's file name": r"(?i)\w\.(nii|dcm|nrrd|mha)\b",
    "a date": r"(?<![\d.])((19|20)\d\d-?(0[1-9]|1[0-2])-?[0-3]\d|[0-3]?\d[./][0-3]?\d[./](19|20)\d\d)(?!\d)",
}

MIN_IMAGE_SIDE = 32
IMAGE_CORRELATION = 0.7
"""Neighbouring pixels are alike. Neighbouring channels of a network are in no order, and correlate near 0."""


def image_format(start: bytes) -> str | None:
    return next((name for name, (at, magic) in IMAGE_SIGNATURES.items() if start[at:].startswith(magic)), None)


def identifiers_in(text: str) -> list[str]:
    """The kinds that occur. The matches are not returned, so that a report does not repeat them."""
    return [kind for kind, pattern in IDENTIFIERS.items() if re.search(pattern, text)]


def looks_like_image(array: np.ndarray) -> bool:
    """Whether values vary smoothly along two long axes."""
    long_axes = [axis for axis, side in enumerate(array.shape) if side >= MIN_IMAGE_SIDE]
    if len(long_axes) < 2 or not array.size:
        return False
    with np.errstate(all="ignore"):  # a constant or non-finite array gives NaN, which is no image
        values = np.real(array).astype(np.float32)
        correlations = [1 - np.mean(np.diff(values, axis=axis) ** 2) / (2 * values.var()) for axis in long_axes]
    return sum(bool(correlation > IMAGE_CORRELATION) for correlation in correlations) >= 2
