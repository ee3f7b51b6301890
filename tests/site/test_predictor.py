"""Models stay loaded for as long as the site stays the same, and no longer."""

import numpy as np
import pytest

from medcss import Site
from medcss.errors import ConfigError
from medcss.phantom import patient


def test_a_predictor_lasts_until_the_steps_or_the_config_change(site):
    first = site.predictor()
    assert site.predictor() is first
    with (site.store.path / "config.toml").open("a") as config:
        config.write('\n[structures.liver]\ncolour = "#102030"\n')
    second = site.predictor()
    assert second is not first
    Site.open(site.store.path).remove(1)
    assert site.predictor().values == {"liver": 1}
    assert second.segment(patient(0)[0]).masks["left_kidney"].voxels


def test_chosen_structures_have_the_same_masks_and_values(taught):
    image = patient(0)[0]
    whole, part = taught.segment(image), taught.segment(image, "Left Kidney")
    assert part.values == {"left_kidney": 3} and part.confidence == {"left_kidney": whole.confidence["left_kidney"]}
    np.testing.assert_array_equal(part.label_map, 3 * whole.masks["left_kidney"].full())
    with pytest.raises(ConfigError, match=r"has not learned .spleen.\. Choose from: liver"):
        taught.segment(image, ["liver", "spleen"])
