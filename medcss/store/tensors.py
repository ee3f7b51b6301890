"""Statistics and weights as safetensors bytes, and the only tensors that those bytes may hold."""

import hashlib
import json
import math
import textwrap
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import ValidationError

from medcss.memory.moments import TARGETS, Moments
from medcss.memory.prototype import SCALARS, Prototype
from medcss.memory.statistics import Statistics
from medcss.records import Record, explain

MAX_HEADER_BYTES = 1 << 20
MAX_PROTOTYPE_WIDTH = 1 << 14


class Names(Record):
    """Whose numbers each tensor holds. It is the only metadata of a statistics file."""

    prototypes: tuple[str, ...]
    moments: tuple[tuple[str, ...], ...]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def reason(error: ValueError) -> str:
    """Why something could not be decoded, in one short line."""
    return textwrap.shorten(explain(error) if isinstance(error, ValidationError) else str(error), 400)


def encode_tensors(tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors copies raw memory, which would scramble a transposed or channels-last array.
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in tensors.items()}, metadata)


def decode_tensors(data: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the metadata. Raises ValueError with the reason."""
    header_bytes = int.from_bytes(data[:8], "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError("not a safetensors file with a header of at most 1 MiB")
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a type that NumPy lacks
        raise ValueError(f"not a readable safetensors file ({error})") from None
    metadata = json.loads(data[8 : 8 + header_bytes]).get("__metadata__") or {}
    return {name: tensors[name] for name in sorted(tensors)}, metadata  # safetensors' order varies from run to run


def numbered(weights: Mapping[str, np.ndarray], decoder: int) -> dict[str, np.ndarray]:
    """One decoder's weights, under names that no other decoder of its step has."""
    return {f"{decoder}:{name}" if decoder else name: array for name, array in weights.items()}


def by_decoder(weights: Mapping[str, np.ndarray]) -> dict[int, dict[str, np.ndarray]]:
    """The inverse of `numbered`."""
    decoders: dict[int, dict[str, np.ndarray]] = {}
    for key, array in weights.items():
        decoder, _, name = key.rpartition(":")
        decoders.setdefault(int(decoder or 0), {})[name] = array
    return decoders


def encode_statistics(statistics: Statistics) -> bytes:
    tensors = {"background": np.array(statistics.background, np.float64)}
    for number, prototype in enumerate(statistics.prototypes.values()):
        tensors[f"prototypes.{number}"] = prototype.sums.astype(np.float32)
    for number, moments in enumerate(statistics.moments):
        tensors[f"moments.{number}.gram"] = moments.gram.astype(np.float32)
        tensors[f"moments.{number}.targets"] = moments.targets.astype(np.float32)
    names = Names(prototypes=tuple(statistics.prototypes), moments=tuple(m.structures for m in statistics.moments))
    return encode_tensors(tensors, {"names": names.model_dump_json()})


def decode_statistics(data: bytes) -> Statistics:
    """Raises ValueError unless `data` holds well-formed statistics and nothing else."""
    tensors, metadata = decode_tensors(data)
    if set(metadata) != {"names"}:
        raise ValueError("its metadata is not that of a statistics file")
    names = Names.model_validate_json(metadata["names"])

    def take(name: str, rank: int, dtype: type = np.float32) -> np.ndarray:
        array = tensors.pop(name, None)
        if array is None or array.ndim != rank or array.dtype != dtype or not np.isfinite(array).all():
            raise ValueError(f"tensor '{name}' is missing, not finite, or of the wrong type or rank")
        return array

    statistics = Statistics(
        {name: Prototype(take(f"prototypes.{n}", 1)) for n, name in enumerate(names.prototypes)},
        tuple(
            Moments(group, take(f"moments.{n}.gram", 1), take(f"moments.{n}.targets", 2))
            for n, group in enumerate(names.moments)
        ),
        float(take("background", 0, np.float64)),
    )
    if tensors:
        raise ValueError(f"unknown tensor '{min(tensors)}'")
    _check_shapes(statistics)
    return statistics


def _check_shapes(statistics: Statistics) -> None:
    for name, prototype in statistics.prototypes.items():
        whole = len(prototype.sums) == SCALARS + 2 * prototype.width
        if not (whole and 0 < prototype.width <= MAX_PROTOTYPE_WIDTH and prototype.count > 0):
            raise ValueError(f"the prototype of '{name}' has an impossible length or count")
    for moments in statistics.moments:
        features, columns = moments.targets.shape
        if not moments.targets.size or (len(moments.gram), columns) != (
            math.comb(features + 1, 2),
            TARGETS * len(moments.structures),
        ):
            raise ValueError("the sizes of its moments do not fit each other")
