"""What each tensor of a step's file means, and how many patients are behind it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from medcss.privacy.findings import Fault, TensorFinding
from medcss.privacy.screening import identifiers_in, identifiers_in_name, looks_like_image
from medcss.store.index import Part, is_weights
from medcss.store.schema import StepRecord
from medcss.store.tensors import Names, decode_statistics, decode_tensors, reason, sha256

MAX_KERNEL_SIDE = 16
WEIGHT_NAME = re.compile(r"(encoder|decoder|heads|gram)\.[\w.]{1,200}")
GRAM_MEANING = "Mean products of a layer's inputs, which let it train on without forgetting"
CHECKPOINT_MEANINGS = {
    WEIGHT_NAME.pattern: "Weights in training",
    r"optimiser\.\d+\.(step|exp_avg|exp_avg_sq|momentum_buffer)": "The optimiser's running means of gradients",
    r"method\.(prototypes|sums|counts)": "PMCD's prototype memory",
}
CHECKPOINT_BOOKKEEPING = {
    "progress": "How far training had come",
    "random": "The state of the random number generator",
    "seal": "A hash of these tensors and of the add's settings",
}
PART_MEANINGS = {
    "statistics": "exact statistics, derived from patients",
    "weights": "trained weights, derived from patients",
    "noisy": "differentially private prototypes",
}

Meaning = tuple[str, int | None]
"""What a tensor is, and its patients."""
UNKNOWN: Meaning = "Unknown", None


def take_inventory(
    where: str, data: bytes, part: Part | None, sources: Sequence[StepRecord]
) -> tuple[tuple[TensorFinding, ...], list[Fault]]:
    """The tensors in a file's `data`, and their faults. `sources` are the steps behind the file, its own last.

    `part` may also be "checkpoint".
    """
    try:
        tensors, metadata = decode_tensors(data)
    except ValueError as error:
        return (), [("tensors", f"{where}: {error}")]
    faults = list(_screen(where, tensors, metadata))
    meanings: dict[str, Meaning] = {}
    if part and is_weights(part):
        meanings = _weight_meanings(tensors, sources)
        faults += [("tensors", f"{where}: it has metadata, and weights have none")] if metadata else []
    elif part == "checkpoint":
        meanings = _checkpoint_meanings(tensors)
    elif part:
        with suppress(KeyError, ValueError):  # reported just below
            meanings = _statistic_meanings(Names.model_validate_json(metadata["names"]), sources, part == "noisy")
        faults += _malformations(where, data, known=set(tensors) <= set(meanings))
    faults += [("tensors", f"{where}: unknown tensor '{name}'") for name in sorted(set(tensors) - set(meanings))]
    return tuple(_finding(name, array, meanings.get(name, UNKNOWN)) for name, array in tensors.items()), faults


def inspect_sent(
    where: str, data: bytes, part: Part, sources: Sequence[StepRecord]
) -> tuple[tuple[TensorFinding, ...], list[Fault]]:
    """`take_inventory` of one step of a bundle, and the faults of its names. An export must pass this too."""
    tensors, faults = take_inventory(where, data, part, sources)
    kinds = dict.fromkeys(kind for name in sources[-1].free_text for kind in identifiers_in_name(name))
    return tensors, faults + [("identifiers", f"{where}: a structure's name looks like {kind}") for kind in kinds]


def _finding(name: str, array: np.ndarray, meaning: Meaning) -> TensorFinding:
    text, patients = meaning
    digest = sha256(array.tobytes())
    return TensorFinding(name, text, array.dtype.name, array.shape, array.nbytes, digest, patients, patients != 0)


def _screen(where: str, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> Iterator[Fault]:
    for name, array in tensors.items():
        # Position embeddings are smooth by design, and squared gradients are alike from channel to channel.
        smooth = re.fullmatch(r"encoder\..*\.pos_embed|optimiser\.\d+\.exp_avg_sq", name)
        if not smooth and looks_like_image(array):
            yield "images", f"{where}: tensor '{name}' is as smooth as an image"
    # With their dots, nested layer numbers would pass for a UID.
    for kind in identifiers_in(" ".join([*(name.replace(".", "_") for name in tensors), *metadata.values()])):
        yield "identifiers", f"{where}: its header holds what looks like {kind}"


def _malformations(where: str, data: bytes, *, known: bool) -> Iterator[Fault]:
    try:
        decode_statistics(data)
    except ValueError as error:
        if known:  # otherwise the unknown tensors are named one by one
            yield "tensors", f"{where}: {reason(error)}"


def _statistic_meanings(names: Names, sources: Sequence[StepRecord], noisy: bool) -> dict[str, Meaning]:
    found: dict[str, int] = {}
    for structure in (structure for record in sources for structure in record.structures):
        found[structure.name] = found.get(structure.name, 0) + structure.patients
    cohort = sum(record.patients for record in sources)
    trained = sources[-1].kind.trains_encoder
    meanings: dict[str, Meaning] = {
        "background": ("Count of background feature cells", cohort) if trained else ("Not used by this method", 0)
    }
    for number, name in enumerate(names.prototypes):
        if name in found:
            kind = "Noisy prototype" if noisy else "Prototype"
            meanings[f"prototypes.{number}"] = f"{kind} of {name}: summed feature directions", found[name]
    for number, group in enumerate(() if noisy else names.moments):
        meanings[f"moments.{number}.gram"] = f"Summed feature products, for {', '.join(group)}", cohort
        meanings[f"moments.{number}.targets"] = f"Features summed in and around {', '.join(group)}", cohort
    return meanings


def _weight_meanings(tensors: Mapping[str, np.ndarray], sources: Sequence[StepRecord]) -> dict[str, Meaning]:
    patients = patients_behind("weights", sources)
    frozen = not sources[-1].kind.trains_encoder
    return {
        name: (GRAM_MEANING if match[1] == "gram" else f"Trained weights of the {match[1]}", patients)
        for name, array in tensors.items()
        if (match := WEIGHT_NAME.fullmatch(name)) and _is_layer(array) and not (frozen and match[1] == "encoder")
    }


def _checkpoint_meanings(tensors: Mapping[str, np.ndarray]) -> dict[str, Meaning]:
    meanings: dict[str, Meaning] = {name: (text, 0) for name, text in CHECKPOINT_BOOKKEEPING.items()}
    for pattern, text in CHECKPOINT_MEANINGS.items():
        meanings |= {name: (text, None) for name in tensors if re.fullmatch(pattern, name) and _is_layer(tensors[name])}
    return meanings


def _is_layer(array: np.ndarray) -> bool:
    """A scalar, a vector, a matrix, a transformer's tokens, or convolution kernels."""
    tokens = array.ndim == 3 and array.shape[0] == 1
    shaped = tokens or (array.ndim <= 5 and all(side <= MAX_KERNEL_SIDE for side in array.shape[2:]))
    return shaped and (array.dtype.kind == "f" or array.ndim == 0)


def patients_behind(part: Part, sources: Sequence[StepRecord]) -> int:
    """A patient who is in several of the steps counts each time."""
    patients = sum(record.patients for record in sources)
    if not is_weights(part):
        return patients
    # A step without weights of its own took part through its moments, which hold all of its patients.
    untrained = sum(record.untrained for record in sources if record.decoders or record.kind.trains_encoder)
    return patients + sum(record.unlabelled + record.negative for record in sources) - untrained
