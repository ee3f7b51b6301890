"""How a step looks at scans."""

from typing import Annotated

from pydantic import Field

from medcss.records import Record

Millimetres = Annotated[float, Field(ge=0.01, le=64)]


class View(Record):
    """The grid and intensities that the encoder sees. Steps with equal views share its pass, and their moments merge."""

    modality: str = Field(pattern=r"^[A-Z]{2,8}$")
    channels: int = Field(ge=1, le=16)
    slice_axis: int = Field(ge=0, le=2)
    """0 for sagittal slices, 1 for coronal and 2 for axial."""
    slice_mm: Millimetres
    pixel_mm: Millimetres


class Plan(Record):
    view: View
    patch: tuple[int, int]
    batch: int = Field(ge=2)
