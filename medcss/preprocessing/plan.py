"""A step's plan: its preprocessing, its patches, and how it predicts."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from medcss.io.channel_names import ChannelName
from medcss.records import Record

Millimetres = Annotated[float, Field(ge=0.01, le=64)]
STRIDES = (1, 4, 8, 16)
FEWEST_SLICES = 16
"""Across fewer, a plane is a mere strip."""


class Preprocessing(Record):
    """The grid and intensities that the encoder sees. Steps that agree in it share that pass, and merge moments."""

    modality: str = Field(pattern=r"^[A-Z]{2,8}$")
    """A DICOM code. "OT" where neither the files nor the intensities tell."""
    channels: int = Field(ge=1, le=16)
    channel_names: tuple[ChannelName, ...] = ()
    """Where the scans named their channels. They are then found by name in each new scan."""
    hounsfield: tuple[Annotated[int, Field(ge=0, le=15)], ...] = ()
    """The channels that are on CT's absolute scale. The others are standardised scan by scan."""
    slice_axis: int = Field(ge=0, le=2)
    """0 for sagittal slices, 1 for coronal and 2 for axial."""
    slice_mm: Millimetres
    pixel_mm: Millimetres
    zoom: Literal[1, 2] = 2
    """Slices are enlarged by this much for the encoder, whose finest features have half its input's resolution."""
    height: bool = False
    """Whether the inputs also say how far each pixel lies above the body's middle."""

    @model_validator(mode="after")
    def _channels_exist(self) -> Self:
        if max(self.hounsfield, default=0) >= self.channels:
            raise ValueError("hounsfield names a channel that there is not")
        return self


class Plan(Record):
    view: Preprocessing
    patch: tuple[Annotated[int, Field(ge=8, le=1024)], Annotated[int, Field(ge=8, le=1024)]]
    batch: int = Field(ge=2)
    planes: Literal[1, 3] = 1
    """With 3, the network also learns and reads the two planes across the view's slices."""
    sparse_search: bool = False
    """Whether the structures are so thick that prediction may search some slices first, and skip most others."""
    sparse_stride: Literal[4, 8, 16] = 4
    organs: bool = False
    """Whether each structure is one piece in a fixed place, so that prediction need not look closely at every speck."""
    exclusive: bool = False
    """Whether the structures never overlap, and so share one softmax."""
    mirror: tuple[NonNegativeInt, ...] = ()
    """If left and right are mirrored in training: for each structure, the number of the one that it then becomes."""
    any_orientation: bool = False
    """Whether the structures are lesions, which training may flip along every axis and rotate further."""

    @property
    def stride(self) -> int:
        """Prediction searches one slice in so many."""
        return self.sparse_stride if self.sparse_search else 1
