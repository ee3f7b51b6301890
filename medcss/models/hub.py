"""The one use of the network: the download of a public encoder, with no token and no telemetry."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from medcss.errors import ConfigError

FILE = "model.safetensors"

log = logging.getLogger(__name__)


class Pin(NamedTuple):
    revision: str
    sha256: str


PINS = {
    "resnet18.a1_in1k": Pin(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
    ),
    "resnet50.a1_in1k": Pin(
        "767268603ca0cb0bfe326fa87277f19c419566ef", "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"
    ),
    "vit_small_patch14_dinov2.lvd142m": Pin(
        "4610ca143709d58a633b6397a74412c2c3842454", "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"
    ),
    "vit_base_patch14_dinov2.lvd142m": Pin(
        "4685c99dabffe5affac90bd99dbffd25801ae58d", "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b"
    ),
}
"""Sites and bundles need the very weights that they were made with, so an entry never changes."""


def download_weights(encoder: str) -> Path:
    """The file of a timm encoder's weights. One that is in the cache is not asked after again."""
    pin = PINS.get(encoder)
    if pin is None:
        return _cached(encoder, "main") or _download(encoder, "main")
    if file := _cached(encoder, pin.revision):
        return file
    # A mirror, or a repository whose history was rewritten, may have the same file under another revision.
    latest = _cached(encoder, "main")
    if latest and _matches(latest, pin):
        return latest
    with suppress(ConfigError):
        return _download(encoder, pin.revision)
    latest = _download(encoder, "main")
    if not _matches(latest, pin):
        raise _unavailable(encoder, "its published weights have changed")
    return latest


def _cached(encoder: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(f"timm/{encoder}", FILE, revision=revision)
    return Path(file) if isinstance(file, str) else None


def _download(encoder: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with _without_telemetry():
            file = Path(hf_hub_download(f"timm/{encoder}", FILE, revision=revision, token=False))
    except Exception as error:  # The hub's client raises the errors of several HTTP libraries.
        raise _unavailable(encoder, type(error).__name__) from None
    if encoder not in PINS:
        log.warning("medcss pins no revision of %s. Back up %s: a site needs these very weights", encoder, file)
    return file


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """The client reads HF_HUB_DISABLE_TELEMETRY once, on import. Other libraries get their own setting back."""
    from huggingface_hub import constants

    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before


def _matches(file: Path, pin: Pin) -> bool:
    return hashlib.sha256(file.read_bytes()).hexdigest() == pin.sha256


def _unavailable(encoder: str, cause: str) -> ConfigError:
    revision = PINS[encoder].revision if encoder in PINS else "main"
    return ConfigError(
        f"the encoder {encoder} could not be downloaded ({cause}). Copy its {FILE} from another machine's cache, or"
        f" from huggingface.co/timm/{encoder}/tree/{revision}, and name that file as `weights` in config.toml."
    )
