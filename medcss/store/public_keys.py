"""How a public key is written in the ledger, in a policy and on the command line."""

import base64
import hashlib
from typing import Annotated

from pydantic import AfterValidator

PREFIX = "medcss1"

KEY_BYTES = 32

CHECKSUM_BYTES = 3


def spell(raw: bytes) -> str:
    """A public key as one word, with a checksum that catches a slip in copying it."""
    return PREFIX + base64.b32encode(raw + hashlib.sha256(raw).digest()[:CHECKSUM_BYTES]).decode().lower()


def raw_key(key: str) -> bytes:
    return base64.b32decode(key.removeprefix(PREFIX), casefold=True)[:KEY_BYTES]


def checked_key(key: str) -> str:
    try:
        whole = len(raw_key(key)) == KEY_BYTES and spell(raw_key(key)) == key
    except ValueError:
        whole = False
    if not whole:
        raise ValueError("not a medcss public key, or a mistyped one. Copy the whole line that `medcss key` prints.")
    return key


PublicKey = Annotated[str, AfterValidator(checked_key)]
