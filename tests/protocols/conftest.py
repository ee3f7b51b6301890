import pytest

from .generated import TINY, write_scans, write_voc


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "tiny.toml").write_text(TINY)
    return path


@pytest.fixture(scope="session")
def voc(tmp_path_factory):
    return write_voc(tmp_path_factory.mktemp("data") / "voc")


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("data") / "scans")


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Runs in here share their first steps."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes longer than these runs train."""
    monkeypatch.setattr("medcss.protocols.benchmark.draw_curve", lambda *arguments: None)
    monkeypatch.setattr("medcss.protocols.photos.draw_photos", lambda *arguments: None)
