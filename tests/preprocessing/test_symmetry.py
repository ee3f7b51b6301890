"""Which names forbid mirroring."""

import numpy as np
import pytest

from medcss.io.volume import Labels, Mask
from medcss.phantom import patient
from medcss.preprocessing.fingerprint import Fingerprint
from medcss.preprocessing.symmetry import mirror_partners


@pytest.mark.parametrize(("name", "partners"), [("L4", (0,)), ("vertebrae_L4", (0,)), ("L4_pedicle_L", ())])
def test_a_lumbar_vertebra_has_no_side(name, partners):
    image, masks = patient(0)
    on_midline = Mask.of(masks["spine"] | np.flip(masks["spine"], 0))
    assert mirror_partners([Fingerprint.of(image, Labels({name: on_midline}))], [name]) == partners
