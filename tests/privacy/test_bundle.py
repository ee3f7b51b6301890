"""The reader, against damaged files and against malformed ones that carry a good signature."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from medcss.errors import BundleError
from medcss.privacy.audit import audit
from medcss.privacy.bundle import HEADER, MAX_BUNDLE_BYTES, seal, verify
from medcss.privacy.keys import own_identity
from medcss.store.public_keys import raw_key, spell
from medcss.store.tensors import decode_tensors, encode_tensors

from .synthetic import contents, receive, site_with

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    site_with(folder / "sender", "liver").export(file := folder / "a.medcss")
    identity = own_identity()
    payload = identity.decrypt(verify(file, [identity.public]).payload)
    end = 8 + int.from_bytes(payload[:8], "little")
    return SimpleNamespace(
        file=file, data=file.read_bytes(), manifest=payload[8:end], tensors=payload[end:], site=site_with(folder / "b")
    )


def signed(manifest, tensors, *, encrypted=True):
    identity = own_identity()
    payload = len(manifest).to_bytes(8, "little") + manifest + tensors
    return seal(payload, identity, identity.public if encrypted else None)


def refusal(good, data):
    good.file.write_bytes(data)
    before = contents(good.site.store.path)
    with pytest.raises(BundleError) as error:
        receive(good.site, good.file)
    assert contents(good.site.store.path) == before and not audit(good.file).passed
    return str(error.value)


def assert_refused_or_usable(good, data):
    good.file.write_bytes(data)
    try:
        (received,) = receive(good.site, good.file).steps
    except BundleError:
        assert not good.site.store.steps
    else:
        (stored,) = good.site.store.steps
        assert set(stored.statistics().prototypes) == set(good.site.store.values)
        good.site.remove(received.number)


def test_these_tests_sign_as_export_does(good):
    good.file.write_bytes(signed(good.manifest, good.tensors))
    assert audit(good.file).passed


@settings(max_examples=150)
@given(st.data())
def test_any_changed_bit_is_refused(good, data):
    position = data.draw(st.integers(0, HEADER.size) | st.integers(0, len(good.data) - 1))
    changed = bytearray(good.data)
    changed[position] ^= 1 << data.draw(st.integers(0, 7))
    assert "malformed" not in refusal(good, changed), "nothing is parsed before the signature is checked"


@given(st.data())
def test_any_truncation_is_refused(good, data):
    assert "truncated" in refusal(good, good.data[: data.draw(st.integers(6, len(good.data) - 1))])


@given(st.binary(max_size=200))
def test_any_other_bytes_are_refused(good, junk):
    assert "stray bytes" in refusal(good, good.data + junk + b"\0")
    assert "not a medcss bundle" in refusal(good, b"?" + junk)
    assert "malformed" in refusal(good, seal(junk, own_identity(), None))


@settings(max_examples=150)
@given(st.data())
def test_any_value_in_the_manifest_is_refused_or_usable(good, data):
    manifest = json.loads(good.manifest)
    parent, key = manifest["steps"], 0
    for _ in range(data.draw(st.integers(1, 5))):
        if parent[key] and isinstance(parent[key], dict | list):
            parent = parent[key]
            key = data.draw(st.sampled_from(list(parent if isinstance(parent, dict) else range(len(parent)))))
    parent[key] = data.draw(JSON)
    assert_refused_or_usable(good, signed(json.dumps(manifest).encode(), good.tensors))


@settings(max_examples=100)
@given(st.data())
def test_any_byte_in_the_tensors_is_refused_or_usable(good, data):
    tensors = bytearray(good.tensors)
    tensors[data.draw(st.integers(0, len(tensors) - 1))] = data.draw(st.integers(0, 255))
    assert_refused_or_usable(good, signed(good.manifest, bytes(tensors)))


@pytest.mark.parametrize(
    ("name", "array", "reason"),
    [
        ("scan", np.zeros((8, 8), np.float32), "unknown tensor 'scan'"),
        ("prototypes.0", np.full(20, np.inf, np.float32), "not finite"),
        ("prototypes.0", np.zeros(20, np.float32), "impossible"),
        ("prototypes.0", np.ones(20, np.int16), "wrong type"),
        ("moments.0.gram", np.ones(20, np.float32), "do not fit"),
    ],
)
def test_signed_tensors_are_still_checked(good, name, array, reason):
    tensors, metadata = decode_tensors(good.tensors)
    data, manifest = encode_tensors(tensors | {name: array}, metadata), json.loads(good.manifest)
    manifest["steps"][0]["size"] = len(data)
    assert reason in refusal(good, signed(json.dumps(manifest).encode(), data))


def test_signed_manifests_are_still_checked(good):
    stranger = good.manifest.replace(own_identity().public.encode(), spell(bytes(range(32))).encode())
    assert "another signed it" in refusal(good, signed(stranger, good.tensors))
    assert "unencrypted" in refusal(good, signed(good.manifest, good.tensors, encrypted=False))
    assert "do not add up" in refusal(good, signed(good.manifest, good.tensors + b"pixels"))
    assert "not those of the structures" in refusal(
        good, signed(good.manifest.replace(b"liver", b"lung"), good.tensors)
    )
    assert "recursion" in refusal(good, signed(b"[" * 100_000, b""))
    assert "4 MiB" in refusal(good, signed(b" " * 5_000_000, b""))


def test_a_signed_but_broken_ciphertext_is_refused(good):
    identity = own_identity()
    key = raw_key(identity.public)
    for payload in (good.data[HEADER.size : -80], b"junk"):
        message = HEADER.pack(b"MEDCSS", 1, key, key, len(payload)) + payload
        assert "cannot be decrypted" in refusal(good, message + identity.secret.sign(message))


def test_a_newer_format_is_refused(good):
    assert "format 3" in refusal(good, b"MEDCSS\3\0")


def test_an_oversized_file_is_refused_unread(good):
    with good.file.open("wb") as stream:
        stream.write(good.data)
        stream.truncate(MAX_BUNDLE_BYTES + 1)
    with pytest.raises(BundleError, match="1 GiB"):
        receive(good.site, good.file)
    good.file.unlink()
