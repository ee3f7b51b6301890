"""How a site spells, colours and codes a structure."""

from pydantic import Field

from medcss.records import Record


class Code(Record):
    """A coded concept, such as SNOMED CT's 10200004 for the liver."""

    value: str = Field(min_length=1, max_length=64)
    scheme: str = Field(default="SCT", min_length=1, max_length=16)
    meaning: str = Field(min_length=1, max_length=64)


class Style(Record):
    aliases: tuple[str, ...] = ()
    colour: str | None = Field(default=None, pattern=r"^#[0-9a-fA-F]{6}$")
    code: Code | None = None


PALETTE = (
    *("#ff5a5f", "#2fc4f3", "#ffd23f", "#4fdc7b", "#c58bff", "#ff9a3c"),
    *("#ff7ad1", "#31e0c9", "#b9e84a", "#7c9bff", "#e0b98d", "#f2f2f2"),
)
"""Bright enough to stand out on a scan."""


def colour_of(style: Style | None, value: int) -> tuple[int, ...]:
    """Red, green and blue from 0 to 255: the style's colour, or the one that goes with a label value."""
    return tuple(bytes.fromhex(((style and style.colour) or PALETTE[(value - 1) % len(PALETTE)])[1:]))
