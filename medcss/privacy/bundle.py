"""The `.medcss` file: a header, a payload that may be encrypted, and a signature over both (docs/formats.md)."""

import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from medcss.errors import BundleError
from medcss.memory.statistics import Statistics
from medcss.privacy.keys import Identity, encrypt, is_signed_by, key_file, short
from medcss.privacy.manifest import MAX_STEPS, ExactStep, Manifest, NoisyStep
from medcss.store.index import Part
from medcss.store.privacy_budget import PrivacyBudget
from medcss.store.public_keys import KEY_BYTES, raw_key, spell
from medcss.store.schema import StepRecord
from medcss.store.tensors import decode_statistics, reason, sha256

MAGIC = b"MEDCSS"
FORMAT = 2
HEADER = struct.Struct("<6sH32s32sQ")
"""Magic, format, sender, recipient, and the payload's length."""
NOBODY = bytes(KEY_BYTES)
SIGNATURE_BYTES = 64
LENGTH_BYTES = 8
MAX_BUNDLE_BYTES = 1 << 30
MAX_MANIFEST_BYTES = 4 << 20

ASK_AGAIN = "Ask the sender for a new copy."


@dataclass(frozen=True, eq=False)
class Envelope:
    """A bundle whose signature is good, and whose payload is still unread."""

    file: Path
    sha256: str
    size: int
    sender: str
    recipient: str | None
    payload: bytes


@dataclass(frozen=True, eq=False)
class Parcel:
    """One step of a bundle."""

    entry: ExactStep | NoisyStep
    record: StepRecord
    statistics: Statistics
    data: bytes

    @property
    def budget(self) -> PrivacyBudget | None:
        return self.entry.budget if isinstance(self.entry, NoisyStep) else None

    @property
    def part(self) -> Part:
        return "noisy" if self.budget else "statistics"


def pack(steps: Sequence[tuple[ExactStep | NoisyStep, bytes]], identity: Identity, recipient: str | None) -> bytes:
    if len(steps) > MAX_STEPS or sum(len(data) for _, data in steps) > MAX_BUNDLE_BYTES - 2 * MAX_MANIFEST_BYTES:
        raise BundleError(f"A bundle holds at most {MAX_STEPS} steps and 1 GiB, and this site has more. Remove some.")
    manifest = Manifest(sender=identity.public, steps=tuple(entry for entry, _ in steps)).model_dump_json().encode()
    payload = b"".join([len(manifest).to_bytes(LENGTH_BYTES, "little"), manifest, *(data for _, data in steps)])
    return seal(payload, identity, recipient)


def seal(payload: bytes, identity: Identity, recipient: str | None) -> bytes:
    if recipient:
        payload = encrypt(payload, recipient)
    keys = raw_key(identity.public), raw_key(recipient) if recipient else NOBODY
    signed = HEADER.pack(MAGIC, FORMAT, *keys, len(payload)) + payload
    return signed + identity.secret.sign(signed)


def is_bundle(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


def verify(file: Path, trusted: Collection[str]) -> Envelope:
    """Check a bundle's sizes, and its signature against the `trusted` keys."""
    data = _read_whole(file)
    signed, signature = data[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:]
    _, _, claimed, recipient, _ = HEADER.unpack_from(data)
    sender = spell(claimed)
    if sender not in trusted:
        raise BundleError(
            f"{file}: its signature claims the key {short(sender)}, which is not one that you trust. "
            "Get the sender's key from them directly, and pass it with --from."
        )
    if not is_signed_by(sender, signature, signed):
        raise BundleError(f"{file}: the signature does not match, so the file is damaged or was altered. {ASK_AGAIN}")
    addressee = None if recipient == NOBODY else spell(recipient)
    return Envelope(file, sha256(data), len(data), sender, addressee, signed[HEADER.size :])


def _read_whole(file: Path) -> bytes:
    if not file.is_file():
        raise BundleError(f"{file}: no such file. Check the path.")
    if not is_bundle(file):
        raise BundleError(f"{file}: not a medcss bundle. Name a file that `medcss export` wrote.")
    size = file.stat().st_size
    if size > MAX_BUNDLE_BYTES:
        raise BundleError(f"{file}: larger than the 1 GiB that a bundle may have. {ASK_AGAIN}")
    with file.open("rb") as stream:
        header = stream.read(HEADER.size)
        _, version, _, _, length = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
        if version > FORMAT:
            raise BundleError(
                f"{file}: it has format {version}, and this medcss reads format {FORMAT}. Upgrade medcss."
            )
        expected = HEADER.size + length + SIGNATURE_BYTES
        if size != expected:
            fault = "truncated" if size < expected else "followed by stray bytes"
            raise BundleError(f"{file}: {fault} ({size} bytes, where its header says {expected}). {ASK_AGAIN}")
        return header + stream.read(size - HEADER.size)


def unpack(envelope: Envelope, identity: Identity | None) -> tuple[Parcel, ...]:
    """Decrypt a verified bundle, and check every field and tensor in it."""
    try:
        return tuple(_parcels(envelope, _plaintext(envelope, identity)))
    except ValueError as error:
        raise BundleError(f"{envelope.file}: signed, but malformed ({reason(error)}). {ASK_AGAIN}") from None


def _plaintext(envelope: Envelope, identity: Identity | None) -> bytes:
    if envelope.recipient is None:
        return envelope.payload
    if identity is None:
        raise BundleError(
            f"{envelope.file}: encrypted to the key {short(envelope.recipient)}, and you have no key. If it was yours,"
            f" restore {key_file()} from a backup. If not, run `medcss key`, and ask for a bundle --for that key."
        )
    if identity.public != envelope.recipient:
        raise BundleError(
            f"{envelope.file}: encrypted to the key {short(envelope.recipient)}, which is not yours. "
            "Its sender must export it --for the key that `medcss key` prints here."
        )
    return identity.decrypt(envelope.payload)


def _parcels(envelope: Envelope, payload: bytes) -> Iterator[Parcel]:
    length = int.from_bytes(payload[:LENGTH_BYTES], "little")
    if length > MAX_MANIFEST_BYTES:
        raise ValueError("its manifest is larger than 4 MiB")
    start = LENGTH_BYTES + length
    manifest = Manifest.model_validate_json(payload[LENGTH_BYTES:start])
    if manifest.sender != envelope.sender:
        raise ValueError("one key made it and another signed it")
    if start + sum(entry.size for entry in manifest.steps) != len(payload):
        raise ValueError("the sizes in its manifest do not add up")
    if envelope.recipient is None and manifest.steps[0].kind == "exact":
        raise ValueError("it holds exact statistics unencrypted")
    for entry in manifest.steps:
        data, start = payload[start : start + entry.size], start + entry.size
        statistics = decode_statistics(data)
        yield Parcel(entry, entry.describe(statistics), statistics, data)
