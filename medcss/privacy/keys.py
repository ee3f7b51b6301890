"""A user's Ed25519 key. It signs bundles, and age encrypts bundles to it."""

import base64
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import AfterValidator

from medcss.errors import BundleError
from medcss.io.atomic import atomic_path

PREFIX = "medcss1"
KEY_BYTES = 32
CHECKSUM_BYTES = 3


def spell(raw: bytes) -> str:
    """A public key as one word, with a checksum that catches a slip in copying it."""
    return PREFIX + base64.b32encode(raw + hashlib.sha256(raw).digest()[:CHECKSUM_BYTES]).decode().lower()


def raw_key(key: str) -> bytes:
    return base64.b32decode(key.removeprefix(PREFIX), casefold=True)[:KEY_BYTES]


def _checked(key: str) -> str:
    try:
        whole = len(raw_key(key)) == KEY_BYTES and spell(raw_key(key)) == key
    except ValueError:
        whole = False
    if not whole:
        raise ValueError("not a medcss public key, or a mistyped one. Copy the whole line that `medcss key` prints.")
    return key


PublicKey = Annotated[str, AfterValidator(_checked)]


def parse_key(text: str, where: str) -> str:
    try:
        return _checked(text.strip())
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
    from typer import get_app_dir

    return Path(os.environ.get("MEDCSS_HOME") or get_app_dir("medcss")).expanduser() / "secret.key"


def find_identity() -> Identity | None:
    """This user's key, if there is one."""
    from cryptography.hazmat.primitives.serialization import load_ssh_private_key

    file = key_file()
    if not file.exists():
        return None
    try:
        secret = load_ssh_private_key(file.read_bytes(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        secret = None
    if not isinstance(secret, Ed25519PrivateKey):
        raise BundleError(f"{file}: not a medcss secret key. Restore it from a backup, or move it away for a new one.")
    return Identity(secret)


def own_identity() -> Identity:
    """This user's key, made on first use."""
    from filelock import FileLock

    if identity := find_identity():
        return identity
    file = key_file()
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):  # two first uses at once must not end with two keys
        if identity := find_identity():
            return identity
        identity = Identity(Ed25519PrivateKey.generate())
        with atomic_path(file) as draft:
            draft.touch(mode=0o600)
            draft.chmod(0o600)
            draft.write_bytes(identity.as_openssh())
        return identity
