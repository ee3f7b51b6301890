"""The settings of the methods that only benchmarks run."""

from pydantic import NonNegativeFloat, PositiveFloat

from medcss.config import Config
from medcss.records import Record


class Baselines(Record):
    lwf_weight: NonNegativeFloat = 100.0
    mib_weight: NonNegativeFloat = 10.0
    pod_feature_weight: NonNegativeFloat = 0.01
    pod_logit_weight: NonNegativeFloat = 0.0005
    dkd_weight: NonNegativeFloat = 5.0
    dkd_first_positive_weight: PositiveFloat = 2.0
    dkd_positive_weight: PositiveFloat = 1.0
    dkd_kaiming_init: bool = False
    """Whether the decoder and the first heads start as in DKD's released code."""
    freeze_norms: bool = True
    """Whether fine-tuning, LwF, MiB and PLOP keep BatchNorm as the first step left it. The other methods always do."""


class BaselineConfig(Config):
    baselines: Baselines = Baselines()


def settings_of(config: Config) -> Baselines:
    return config.baselines if isinstance(config, BaselineConfig) else Baselines()
