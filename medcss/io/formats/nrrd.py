"""NRRD files, and 3D Slicer's segmentations in them."""

import gzip
import io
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
from medcss.io.formats.stored import Stored, data_file, read_voxels, require_data_file, unpacked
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


def _is_detached(path: Path) -> bool:
    return path.suffix.lower() == ".nhdr"


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The fields, and where the voxels start."""
    with path.open("rb") as file:
        block = file.read(MAX_HEADER_BYTES)
    if _is_detached(path) and len(block) < MAX_HEADER_BYTES:
        block += b"\n\n"  # It needs no blank line at its end.
    if not (end := re.search(rb"\r?\n\r?\n", block)):
        raise ValueError("the header has no end")
    # Given text, pynrrd keeps the accents that it drops from bytes.
    return nrrd.read_header(iter(re.split(r"\r?\n", block[: end.start()].decode(errors="replace")))), end.end()


def read(path: Path) -> Stored:
    with reading(path, "NRRD"):
        header, start = _read_header(path)
        if header["encoding"] not in ("raw", "gzip", "gz"):
            raise DataError(
                f"{path}: its voxels are encoded as {header['encoding']:.20}. Save it again as raw or gzip."
            )
        spatial = _spatial_axes(header)
        affine = _affine(path, header, spatial)
        if data := _data_file(path, header):
            require_data_file(path, data)
    with reading(data or path, "NRRD"):
        array = np.moveaxis(_read_voxels(data or path, 0 if data else start, header), spatial, range(len(spatial)))
    rgb = "RGB-color" in header.get("kinds", ())
    return Stored.of(path, array if len(spatial) > 2 else np.expand_dims(array, 2), affine, rgb=rgb)


def data_files(path: Path) -> list[Path]:
    with reading(path, "NRRD"):
        data = _data_file(path, _read_header(path)[0])
    return [data] if data else []


def _data_file(path: Path, header: dict[str, Any]) -> Path | None:
    written = header.get("data file", header.get("datafile"))
    if written and not _is_detached(path):
        raise DataError(f"{path}: is only a header, whose voxels are in another file. End its name with .nhdr.")
    return data_file(path, written) if written else None


def _read_voxels(path: Path, start: int, header: dict[str, Any]) -> np.ndarray:
    """pynrrd would unpack the whole stream, whatever the header's sizes, so it only names the type."""
    one_voxel: dict[str, Any] = {key: header[key] for key in ("type", "endian") if key in header}
    one_voxel |= {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
    shape, dtype = header["sizes"].tolist(), nrrd.read_data(one_voxel, io.BytesIO(bytes(8))).dtype
    deflated = header["encoding"] != "raw"
    check_stored(path, shape, dtype.itemsize, deflated=deflated)
    with path.open("rb") as raw:
        raw.seek(start)
        for _ in range(min(header.get("line skip", header.get("lineskip", 0)), MAX_HEADER_BYTES)):
            raw.readline()
        with unpacked(raw, deflated=deflated) as file:
            skip = header.get("byte skip", header.get("byteskip", 0))
            if skip < 0:  # The voxels are the last bytes of the file.
                file.seek(-int(np.prod(shape)) * dtype.itemsize, io.SEEK_END)
            elif skip:
                file.seek(skip, io.SEEK_CUR)
            array = read_voxels(file, shape, dtype)
            if file.read(dtype.itemsize + 2).strip(b"\r\n"):  # gzip verifies its checksum on reaching the end
                raise ValueError("it holds more voxels than its header says")
    return array


def _spatial_axes(header: dict[str, Any]) -> list[int]:
    if "space directions" in header:
        return np.flatnonzero(~np.isnan(header["space directions"]).all(axis=1)).tolist()[:3]
    kinds = header.get("kinds", ["domain"] * header["dimension"])
    return [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space")][:3]


def _affine(path: Path, header: dict[str, Any], spatial: list[int]) -> np.ndarray | None:
    """A 2-D file names no space, and is taken as ITK takes it."""
    to_ras = TO_RAS.get(header.get("space", "").lower(), LPS if len(spatial) == 2 else None)
    if len(spatial) == 2 and "spacings" in header:
        header = {"space directions": np.diag(np.nan_to_num(header["spacings"]))[:, spatial]} | header
    if to_ras is None or "space directions" not in header or (len(spatial) > 2 and "space origin" not in header):
        return None
    axes = header["space directions"][spatial, :3]
    origin = header.get("space origin", np.zeros(axes.shape[1]))[:3]
    scale = np.array([mm_per_unit(path, unit) for unit in header.get("space units", [])[:3] or ["mm"]])
    return to_ras @ affine_of(axes * scale, origin * scale)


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
    return stamp is not None and stamp == _stamp(np.moveaxis(read(path).array, 0, -1), read_segments(path))


def _stamp(array: np.ndarray, segments: Sequence[Segment]) -> str:
    return stamp_of_voxels(array, sorted(f"{fold(s.name)} {s.layer} {s.value}" for s in segments))


def write(path: Path, segmentation: Segmentation, styles: Mapping[str, Style]) -> None:
    content = encode(segmentation, styles)
    with atomic_path(path) as draft:
        draft.write_bytes(content)


def encode(segmentation: Segmentation, styles: Mapping[str, Style]) -> bytes:
    """The content of a .seg.nrrd. Structures that overlap go on separate layers, so that each stays whole."""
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
    voxels = gzip.compress(np.ascontiguousarray(array.T, array.dtype.newbyteorder("<")).data, 1, mtime=0)
    return "\n".join([*lines, "", ""]).encode() + voxels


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
