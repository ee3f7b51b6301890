"""The settings of STAR and PMCD: the tables `[star]` and `[pmcd]` of a config."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from medcss.records import Record


class StarSettings(Record):
    replay: bool = True
    background_repetition: bool = True
    ocfm_weight: NonNegativeFloat = 5.0
    ocfm_on_spread: bool = False
    sad_weight: NonNegativeFloat = 0.05
    positive_weight: PositiveFloat = 4.0
    kaiming_init: bool = False
    """Whether the decoder and the heads start as in the released code. If not, a head starts with a bias of -3."""
    prototype_cells: Literal["area", "centre"] = "area"
    """Whether a feature cell belongs to a class by the area that the class fills, or by its middle pixel."""


class PmcdSettings(Record):
    kd_weight: NonNegativeFloat = 1.0
    kd_temperature: PositiveFloat = 2.0
    kd_t_squared: bool = False
    prototype_weight: NonNegativeFloat = 0.5
    prototype_temperature: PositiveFloat = 0.1
    prototype_update: Literal["iteration", "phase", "never"] = "iteration"
    momentum: float = Field(default=0.999, ge=0, le=1)
    features: Literal["decoder", "encoder"] = "decoder"
    unbiased_ce: bool = False
    region_mean: bool = False
    """Whether the cross-entropy and the distillation are each averaged over their own pixels, and not over all."""
    old_pixel_mean: bool = False
    """Whether the distillation and the prototype loss are divided by |Ω_old|, the pixels outside the new classes, as
    Eq. 4 and 6 print. If not, the prototype loss is averaged over its anchors, which are far fewer."""
    extra_negatives: bool = False
    nesting: bool = True
