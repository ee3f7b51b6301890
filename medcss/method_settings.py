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
    extra_negatives: bool = False
    nesting: bool = True
