"""How a site spells, colours and codes a structure."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from medcss.records import Record

RoiType = Literal[
    "ORGAN",
    "OAR",
    "EXTERNAL",
    "CAVITY",
    "GTV",
    "CTV",
    "PTV",
    "AVOIDANCE",
    "CONTROL",
    "DOSE_REGION",
    "DOSE_MEASUREMENT",
    "TREATED_VOLUME",
    "IRRAD_VOLUME",
    "BOLUS",
    "SUPPORT",
    "FIXATION",
    "DEVICE",
    "MARKER",
    "REGISTRATION",
    "ISOCENTER",
    "CONTRAST_AGENT",
    "BRACHY_CHANNEL",
    "BRACHY_ACCESSORY",
    "BRACHY_SRC_APP",
    "BRACHY_CHNL_SHLD",
]
"""The defined terms of RTROIInterpretedType."""


class Code(Record):
    """A coded concept, such as SNOMED CT's 10200004 for the liver."""

    value: str = Field(min_length=1, max_length=64)
    scheme: str = Field(default="SCT", min_length=1, max_length=16)
    meaning: str = Field(min_length=1, max_length=64)


class Appearance(Record):
    """What can be learned of a structure from the files that it was drawn in. It holds no free text."""

    colour: str | None = Field(default=None, pattern=r"^#[0-9a-fA-F]{6}$")
    roi_type: RoiType | None = None


class Style(Appearance):
    aliases: tuple[str, ...] = ()
    code: Code | None = None


PALETTE = (
    *("#ff5a5f", "#2fc4f3", "#ffd23f", "#4fdc7b", "#c58bff", "#ff9a3c"),
    *("#ff7ad1", "#31e0c9", "#b9e84a", "#7c9bff", "#e0b98d", "#f2f2f2"),
)
"""Bright enough to stand out on a scan."""


def with_appearances(styles: Mapping[str, Style], learned: Mapping[str, Appearance]) -> dict[str, Style]:
    """The config's `styles`, with the `learned` colour and ROI type wherever the config sets none."""
    merged = dict(styles)
    for name, appearance in learned.items():
        configured = styles.get(name, Style()).model_dump(exclude_none=True)
        merged[name] = Style.model_validate(appearance.model_dump() | configured)
    return merged


def colour_of(style: Style | None, value: int) -> tuple[int, ...]:
    """Red, green and blue from 0 to 255: the style's colour, or the one that goes with a label value."""
    return tuple(bytes.fromhex(((style and style.colour) or PALETTE[(value - 1) % len(PALETTE)])[1:]))
