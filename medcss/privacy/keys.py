"""A user's Ed25519 key. It signs bundles, and age encrypts bundles to it."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from medcss.errors import BundleError
from medcss.io.atomic import atomic_path
from medcss.store.public_keys import checked_key, raw_key, spell

SECRET, PUBLIC = "secret.key", "public.key"

log = logging.getLogger(__name__)


def parse_key(text: str, where: str) -> str:
    try:
        return checked_key(text.strip())
    except ValueError as error:
        raise BundleError(f"{where}: {error}") from None


def short(key: str) -> str:
    """Enough of a key to recognise it, and too little to paste into `--from` unchecked."""
    return f"{key[:19]}…"


def is_signed_by(key: str, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(raw_key(key)).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def encrypt(data: bytes, recipient: str) -> bytes:
    import pyrage
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    line = Ed25519PublicKey.from_public_bytes(raw_key(recipient)).public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    try:
        return pyrage.encrypt(data, [pyrage.ssh.Recipient.from_str(line.decode())])
    except pyrage.RecipientError:
        raise BundleError(f"{short(recipient)}: not a usable key. Ask its owner to run `medcss key`.") from None


@dataclass(frozen=True)
class Identity:
    secret: Ed25519PrivateKey

    @classmethod
    def read(cls, file: Path) -> Self:
        from cryptography.hazmat.primitives.serialization import load_ssh_private_key

        try:
            secret = load_ssh_private_key(file.read_bytes(), password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            secret = None
        if not isinstance(secret, Ed25519PrivateKey):
            raise BundleError(f"{file}: not a medcss secret key. Restore it from a backup, or move it away.")
        return cls(secret)

    @property
    def public(self) -> str:
        return spell(self.secret.public_key().public_bytes_raw())

    def as_openssh(self) -> bytes:
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        return self.secret.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())

    def decrypt(self, data: bytes) -> bytes:
        import pyrage

        try:
            return pyrage.decrypt(data, [pyrage.ssh.Identity.from_buffer(self.as_openssh())])
        except (pyrage.DecryptError, OSError) as error:
            raise ValueError(f"it cannot be decrypted ({error})") from None


def key_file() -> Path:
    """Where this user's secret key is kept. Windows would copy the roaming profile to a server, so it is not there."""
    from typer import get_app_dir

    if home := os.environ.get("MEDCSS_HOME"):
        return Path(home).expanduser() / SECRET
    local, roaming = (Path(get_app_dir("medcss", roaming=roams)) / SECRET for roams in (False, True))
    if roaming.is_file() and not local.exists():  # where medcss 0.1.0 kept it
        _store(Identity.read(roaming), local)
        roaming.unlink(missing_ok=True)
    return local


def find_identity() -> Identity | None:
    """This user's key, if there is one."""
    file = key_file()
    return Identity.read(file) if file.exists() else None


def own_identity() -> Identity:
    """This user's key, made on first use. Raises BundleError if one was made before, and is gone."""
    from filelock import FileLock

    file = key_file()
    witness = file.with_name(PUBLIC)
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # two first uses at once must not end with two keys
            if not file.exists():
                _make_key(file, witness)
    identity = Identity.read(file)
    if not witness.exists():
        with suppress(OSError), atomic_path(witness) as draft:  # A key may be mounted read-only.
            draft.write_text(identity.public + "\n", encoding="ascii")
    return identity


def _make_key(file: Path, witness: Path) -> None:
    if witness.exists():
        raise BundleError(
            f"{file}: your secret key is missing. Restore it from a backup. Or delete {witness} to get a new key,"
            " which opens no earlier bundle, and which your partners must be given."
        )
    _store(Identity(Ed25519PrivateKey.generate()), file)
    log.warning("made a new secret key, %s. Back it up: bundles encrypted to it cannot be read without it", file)


def _store(identity: Identity, file: Path) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_path(file) as draft:
        draft.touch(mode=0o600)
        draft.chmod(0o600)
        draft.write_bytes(identity.as_openssh())
