import pytest

from medcss import Site
from medcss.privacy.keys import own_identity

from .synthetic import ENCODER, site_with


@pytest.fixture(autouse=True)
def no_encoder(monkeypatch):
    monkeypatch.setattr(Site, "_encoder_hash", lambda self: ENCODER)


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Switch to a user with a key of their own, and return that key."""

    def switch(user):
        monkeypatch.setenv("MEDCSS_HOME", str(tmp_path / "homes" / user))
        return own_identity().public

    return switch


@pytest.fixture
def site(tmp_path):
    return site_with(tmp_path / "site", "liver", "spleen")


@pytest.fixture
def other(tmp_path):
    return site_with(tmp_path / "other")


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "out.medcss"
