"""One structure in a file of labels."""

from dataclasses import dataclass

from medcss.io.dicom.frames import Reference


@dataclass(frozen=True)
class Roi:
    """An RTSTRUCT's ROI or a SEG's segment, before its contours or pixels are read."""

    number: int
    name: str
    sources: frozenset[Reference]
    """The images that its own contours or frames name."""
    colour: str | None
    kind: str = ""
    """Its RTROIInterpretedType."""
    is_empty: bool = False
    """Whether it is an ROI that has no contours."""
