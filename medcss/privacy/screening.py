"""Searches for what must never be stored: images and identifiers. They catch accidents, not a determined insider."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from medcss.errors import DataError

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

DAY, MONTH, YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])", r"(19|20)\d\d"
MONTH_NAME = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
GAP = r"[ _.,/-]{0,2}"
DATES = (
    rf"{YEAR}[ _./-]{MONTH}[ _./-]{DAY}",
    rf"({DAY}[ _./-]{MONTH}|{MONTH}[ _./-]{DAY})[ _./-]{YEAR}",
    rf"({DAY}\.{MONTH}\.|{DAY}/{MONTH}/|{MONTH}/{DAY}/|(0[1-9]|[12]\d|3[01])-(0[1-9]|1[0-2])-)\d\d",
    rf"{DAY}{GAP}{MONTH_NAME}{GAP}(19|20)?\d\d",
    rf"(?<![a-z]){MONTH_NAME}{GAP}{DAY}[ _,-]{{1,2}}{YEAR}",
)
NAME_IDENTIFIERS = {
    "a date": rf"(?i)(?<!\d)({'|'.join(DATES)})(?!\d)",
    "a patient number": (
        r"(?i)(?<!\d)(?<!\d\.)\d{6}"  # A dose in cGy and a label's value have up to five digits.
        r"|(?<!\d)\d{3}[ -]\d{2,3}[ -]\d{4}(?!\d)"  # as social security and NHS numbers are grouped
        r"|(?<![a-z])(id|pat|pt|nhs|ssn|dob)[ _#:=.-]{0,3}\d{4}"
    ),
    "a person's title": r"(?<![A-Za-z])(Mrs?|Ms|Miss|Herr|Frau|Mme)\.?[ _][A-Z][a-z]+",
    "an e-mail address": r"\w@[\w-]+\.[A-Za-z]{2}",
}
"""Sought in structures' names only. In settings, a long number or an address is nothing odd."""

MIN_IMAGE_SIDE = 32
IMAGE_CORRELATION = 0.7
"""Neighbouring pixels are alike. Neighbouring channels of a network are in no order, and correlate near 0."""


def image_format(start: bytes) -> str | None:
    return next((name for name, (at, magic) in IMAGE_SIGNATURES.items() if start[at:].startswith(magic)), None)


def identifiers_in(text: str) -> list[str]:
    """The kinds that occur. The matches are not returned, so that a report does not repeat them."""
    return [kind for kind, pattern in IDENTIFIERS.items() if re.search(pattern, text)]


def identifiers_in_name(name: str) -> list[str]:
    """The kinds that occur in a structure's name. Storing, exporting and the audit all judge a name by this."""
    name = unicodedata.normalize("NFKC", name)
    kinds = [kind for kind, pattern in NAME_IDENTIFIERS.items() if re.search(pattern, name)]
    return list(dict.fromkeys([*identifiers_in(name), *kinds]))


def screen_names(names: Iterable[str], where: object) -> None:
    """Raises DataError if a structure's name, found in `where`, may identify a patient."""
    for name in names:
        if kinds := identifiers_in_name(name):
            raise DataError(
                f"{where}: the structure '{name}' has what looks like {kinds[0]} in its name, so nothing was stored."
                " Leave it out, or give it a plain name with an alias in the site's config.toml. A * keeps the"
                ' identifier out of that file too: under [structures.GTV], aliases = ["GTV *"].'
            )


def looks_like_image(array: np.ndarray) -> bool:
    """Whether values vary smoothly along two long axes."""
    long_axes = [axis for axis, side in enumerate(array.shape) if side >= MIN_IMAGE_SIDE]
    if len(long_axes) < 2 or not array.size:
        return False
    with np.errstate(all="ignore"):  # a constant or non-finite array gives NaN, which is no image
        values = np.real(array).astype(np.float32)
        correlations = [1 - np.mean(np.diff(values, axis=axis) ** 2) / (2 * values.var()) for axis in long_axes]
    return sum(bool(correlation > IMAGE_CORRELATION) for correlation in correlations) >= 2
