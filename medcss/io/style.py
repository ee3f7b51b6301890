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
