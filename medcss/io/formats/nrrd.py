"""NRRD files, and 3D Slicer's segmentations in them."""

import gzip
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.io.checksum import stamp_of_voxels
from medcss.io.grid import LPS, affine_of, mm_per_unit
from medcss.io.guards import check_stored, reading
from medcss.io.names import fold
from medcss.io.style import Style, colour_of
from medcss.io.volume import Mask, Segmentation

MAX_HEADER_BYTES = 1 << 22
STAMP_KEY = "medcss_unreviewed"
NOT_STARTED = "Segmentation.Status:notstarted"
TO_RAS = {
    **dict.fromkeys(("ras", "right-anterior-superior"), np.eye(4)),
    **dict.fromkeys(("las", "left-anterior-superior"), np.diag([-1.0, 1, 1, 1])),
    **dict.fromkeys(("lps", "left-posterior-superior"), LPS),
}


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    value: int
    started: bool = True
    """False if Slicer's status says that nobody has worked on it. It says so of imported segments too."""


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The fields, and where the voxels start."""
    with path.open("rb") as file:
        block = file.read(MAX_HEADER_BYTES)
    if not (end := re.search(rb"\r?\n\r?\n", block)):
        raise ValueError("the header has no end")
    # Given text, pynrrd keeps the accents that it drops from bytes.
    return nrrd.read_header(iter(re.split(r"\r?\n", block[: end.start()].decode(errors="replace")))), end.end()


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The voxels as (i, j, k, ...) and their affine."""
    with reading(path, "NRRD"), path.open("rb") as file:
        header, start = _read_header(path)
        if header["encoding"] not in ("raw", "gzip", "gz") or {"data file", "datafile"} & set(header):
            raise DataError(f"{path}: only raw or gzip voxels in the file itself are read. Save it again that way.")
        check_stored(path, header["sizes"].tolist(), 1, deflated=header["encoding"] != "raw")
        to_ras = TO_RAS.get(header.get("space", "").lower())
        if to_ras is None or not {"space directions", "space origin"} <= set(header):
            raise DataError(f"{path}: does not say how it lies in the patient. Export it with its geometry.")
        spatial = np.flatnonzero(~np.isnan(header["space directions"]).all(axis=1))
        scale = [mm_per_unit(path, unit) for unit in header.get("space units") or ["mm"] * 3]
        affine = to_ras @ np.diag([*scale, 1]) @ affine_of(header["space directions"][spatial], header["space origin"])
        file.seek(start)
        return np.moveaxis(nrrd.read_data(header, file, str(path)), spatial, (0, 1, 2)), affine


def read_segments(path: Path) -> list[Segment]:
    """The named segments, of which a plain NRRD has none."""
    with reading(path, "NRRD"):
        header, _ = _read_header(path)
        keys = [key.removesuffix("Name") for key in header if re.fullmatch(r"Segment\d+_Name", key)]
        # Before Slicer 4.11, each segment had a layer of its own, with the value 1.
        return [
            Segment(
                header[f"{key}Name"],
                int(header.get(f"{key}Layer", n)),
                int(header.get(f"{key}LabelValue", 1)),
                NOT_STARTED not in header.get(f"{key}Tags", "").split("|"),
            )
            for n, key in enumerate(keys)
        ]


def is_unreviewed(path: Path) -> bool:
    """Whether the file holds a result of medcss, with the voxels and names that it was written with."""
    with reading(path, "NRRD"):
        stamp = _read_header(path)[0].get(STAMP_KEY)
    return stamp is not None and stamp == _stamp(read(path)[0], read_segments(path))


def _stamp(array: np.ndarray, segments: Sequence[Segment]) -> str:
    return stamp_of_voxels(array, sorted(f"{fold(s.name)} {s.layer} {s.value}" for s in segments))


def write(path: Path, segmentation: Segmentation, styles: Mapping[str, Style]) -> None:
    """Write a .seg.nrrd. Structures that overlap go on separate layers, so that each stays whole."""
    layers = [np.zeros(segmentation.image.shape, segmentation.label_map.dtype, order="F")]
    fields: dict[str, object] = {}
    segments = []
    for number, (name, mask) in enumerate(segmentation.masks.items()):
        value = segmentation.values[name]
        segment = Segment(name, _paint(layers, mask, value), value)
        segments.append(segment)
        described = _describe(segment, mask, styles.get(name, Style()))
        fields |= {f"Segment{number}_{key}": text for key, text in described.items()}
    array = layers[0] if len(layers) == 1 else np.stack([layer.T for layer in layers], axis=-1).T
    fields[STAMP_KEY] = _stamp(array if len(layers) == 1 else np.moveaxis(array, 0, -1), segments)
    # The header is written here because pynrrd writes only ASCII, and Slicer's names are UTF-8.
    lines = [*_geometry(array, LPS @ segmentation.image.affine), *(f"{key}:={text}" for key, text in fields.items())]
    with atomic_path(path) as draft:
        voxels = gzip.compress(np.ascontiguousarray(array.T, array.dtype.newbyteorder("<")).data, 1, mtime=0)
        draft.write_bytes("\n".join([*lines, "", ""]).encode() + voxels)


def _paint(layers: list[np.ndarray], mask: Mask, value: int) -> int:
    """Paint on the first layer that has room, and return its index."""
    free = next((n for n, layer in enumerate(layers) if not layer[mask.box][mask.inside].any()), len(layers))
    if free == len(layers):
        layers.append(np.zeros_like(layers[0]))
    layers[free][mask.box][mask.inside] = value
    return free


def _geometry(array: np.ndarray, affine: np.ndarray) -> list[str]:
    layered = array.ndim == 4
    return [
        "NRRD0004",
        f"type: {array.dtype.name}",
        f"dimension: {array.ndim}",
        "space: left-posterior-superior",
        f"sizes: {nrrd.format_number_list(array.shape)}",
        f"space directions: {'none ' * layered}{nrrd.format_matrix(affine[:3, :3].T)}",
        f"kinds: {'list ' * layered}domain domain domain",
        "endian: little",
        "encoding: gzip",
        f"space origin: {nrrd.format_vector(affine[:3, 3])}",
        "Segmentation_MasterRepresentation:=Binary labelmap",
        "Segmentation_ContainedRepresentationNames:=Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset:=0 0 0",
    ]


def _describe(segment: Segment, mask: Mask, style: Style) -> dict[str, object]:
    fields = {
        "ID": f"Segment_{segment.value}",
        "Name": " ".join(segment.name.split()),
        "NameAutoGenerated": 0,
        "Color": " ".join(f"{part / 255:.6f}" for part in colour_of(style, segment.value)),
        "ColorAutoGenerated": 0,
        "Layer": segment.layer,
        "LabelValue": segment.value,
        "Extent": " ".join(f"{side.start} {side.stop - 1}" for side in mask.box),
    }
    if style.code:
        code = "^".join(re.sub(r"[\^~|\s]", " ", p) for p in (style.code.scheme, style.code.value, style.code.meaning))
        fields["Tags"] = f"TerminologyEntry:medcss~SCT^123037004^Anatomical Structure~{code}~^^~~^^~^^|"
    return fields
