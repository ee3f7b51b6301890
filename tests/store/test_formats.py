"""A site and a bundle of format 1, which every release must open with the same predictions. Never regenerate them.

The site learned the phantom's liver with a narrow decoder. Its moments were cut to their first 256 features to keep the
files small. The key in `home` is a throwaway, made only to open this bundle.
"""

import shutil
from pathlib import Path

import pytest

from medcss import Site
from tests.helpers import overlap, voxels

V1 = Path(__file__).parents[1] / "fixtures" / "v1"


# Border voxels vary with the processor. A bundle's also vary with which slices share a window, as that shifts the
# encoder's grid.
@pytest.mark.parametrize(("source", "least"), [("site", 0.99), ("bundle", 0.98)])
def test_format_1_opens_with_the_same_predictions(tmp_path, monkeypatch, source, least):
    monkeypatch.setenv("MEDCSS_HOME", str(shutil.copytree(V1 / "home", tmp_path / "home")))
    if source == "site":
        site = Site.open(shutil.copytree(V1 / "site", tmp_path / "site"))
    else:
        (site := Site.create(tmp_path / "site")).import_bundles([V1 / "site.medcss"])
    assert site.audit().passed
    assert site.predict(V1 / "scan.nii.gz", tmp_path / "masks").labels == {"liver": 1}
    assert overlap(voxels(tmp_path / "masks/scan.nii.gz") > 0, voxels(V1 / f"from-{source}.nii.gz") > 0) > least
