from pathlib import Path

import pytest

from medcss.steps import loading
from tests.privacy.synthetic import site_with
from tests.thresholds import Thresholds


@pytest.fixture
def untrained(tmp_path, monkeypatch):
    """Makes `site` in an empty working folder, with a step of `Thresholds` for each name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "load_ensemble", Thresholds)
    return lambda *names: site_with(Path("site"), *names)
