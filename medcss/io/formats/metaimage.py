"""MetaImage files (.mha), with header and voxels in one file."""

import math
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from medcss.errors import DataError
from medcss.io.grid import LPS, affine_of, mm_per_unit
from medcss.io.guards import check_stored, reading

MAX_HEADER_LINES, MAX_LINE_BYTES = 4096, 1 << 16
TYPES = {
    **{"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8", "FLOAT": "f4", "DOUBLE": "f8"},
    **{"UCHAR": "u1", "USHORT": "u2", "UINT": "u4", "ULONG": "u4", "ULONG_LONG": "u8"},
}
SYNONYMS = {
    **{"Position": "Offset", "Origin": "Offset", "Rotation": "TransformMatrix", "Orientation": "TransformMatrix"},
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The voxels as (i, j, k, ...) and their affine."""
    with reading(path, "MetaImage"), path.open("rb") as file:
        header = _read_header(file)
        if header["ElementDataFile"] != "LOCAL" or header.get("BinaryData") == "FALSE":
            raise DataError(f"{path}: only binary voxels in the file itself are read. Save it again as .mha.")
        shape = [int(header.get("ElementNumberOfChannels", 1)), *map(int, header["DimSize"].split())]
        order = ">" if header.get("BinaryDataByteOrderMSB") == "TRUE" else "<"
        dtype = np.dtype(order + TYPES[header["ElementType"].removeprefix("MET_")])
        deflated = header.get("CompressedData") == "TRUE"
        check_stored(path, shape, dtype.itemsize, deflated=deflated)
        affine = _affine(path, header, dimensions=len(shape) - 1)
        size = math.prod(shape) * dtype.itemsize
        voxels = zlib.decompressobj().decompress(file.read(), size + 1) if deflated else file.read(size)
        return np.moveaxis(np.frombuffer(bytearray(voxels), dtype).reshape(shape, order="F"), 0, -1), affine


def _read_header(file: BinaryIO) -> dict[str, str]:
    header = {}
    for _ in range(MAX_HEADER_LINES):
        key, _equals, text = (part.strip() for part in file.readline(MAX_LINE_BYTES).decode("latin-1").partition("="))
        header[SYNONYMS.get(key, key)] = text.upper()
        if key == "ElementDataFile":
            return header
    raise ValueError("the header has no end")


def _affine(path: Path, header: dict[str, str], dimensions: int) -> np.ndarray:
    keys = ("TransformMatrix", "ElementSpacing", "Offset")
    if dimensions < 3 or not all(key in header for key in keys):
        raise DataError(f"{path}: does not say how it lies in the patient. Export it as a volume with its geometry.")
    directions, spacing, origin = (np.array(header[key].split(), float) for key in keys)
    scale = mm_per_unit(path, header.get("DistanceUnits", ""))
    axes = directions.reshape(dimensions, dimensions)[:3, :3] * spacing[:3, None]
    return LPS @ affine_of(scale * axes, scale * origin[:3])
