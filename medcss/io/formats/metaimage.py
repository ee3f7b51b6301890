"""MetaImage files: .mha, and .mhd with its data file.

SimpleITK is not used for these. It returns wrong voxels from a damaged compressed file without raising, and it cannot
read an upload from memory.
"""

import math
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from medcss.errors import DataError
from medcss.io.formats.stored import Stored, data_file, read_voxels, require_data_file
from medcss.io.grid import LPS, affine_of, mm_per_unit
from medcss.io.guards import check_stored, notice, reading

CHUNK_BYTES = 1 << 18
MAX_HEADER_LINES, MAX_LINE_BYTES = 4096, 1 << 16
TYPES = {
    **{"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8", "FLOAT": "f4", "DOUBLE": "f8"},
    **{"UCHAR": "u1", "USHORT": "u2", "UINT": "u4", "ULONG": "u4", "ULONG_LONG": "u8"},
}
SYNONYMS = {
    **{"Position": "Offset", "Origin": "Offset", "Rotation": "TransformMatrix", "Orientation": "TransformMatrix"},
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}


def read(path: Path) -> Stored:
    with reading(path, "MetaImage"), path.open("rb") as file:
        header = _read_header(file)
        if header.get("BinaryData") == "FALSE":
            raise DataError(f"{path}: holds its voxels as text. Save it again with binary voxels.")
        affine = _affine(path, header)
        if data := _data_file(path, header):
            require_data_file(path, data)
            with reading(data, f"the voxels of {path.name}"), data.open("rb") as detached:
                array = _read_voxels(data, detached, header)
        else:
            array = _read_voxels(path, file, header)
    channels_last = np.moveaxis(array if array.ndim > 3 else array[..., None], 0, -1)
    return Stored.of(path, channels_last, affine)


def data_files(path: Path) -> list[Path]:
    with reading(path, "MetaImage"), path.open("rb") as file:
        data = _data_file(path, _read_header(file))
    return [data] if data else []


def _data_file(path: Path, header: dict[str, str]) -> Path | None:
    if header["ElementDataFile"].upper() == "LOCAL":
        return None
    if path.suffix.lower() != ".mhd":
        raise DataError(f"{path}: is only a header, whose voxels are in another file. End its name with .mhd.")
    return data_file(path, header["ElementDataFile"])


def _read_header(file: BinaryIO) -> dict[str, str]:
    header: dict[str, str] = {}
    for _ in range(MAX_HEADER_LINES):
        line = file.readline(MAX_LINE_BYTES).decode(errors="surrogateescape")
        key, _equals, text = (part.strip() for part in line.partition("="))
        if key == "ElementDataFile":
            return header | {key: text}
        header[SYNONYMS.get(key, key)] = text.upper()
    raise ValueError("the header has no end")


def _read_voxels(path: Path, file: BinaryIO, header: dict[str, str]) -> np.ndarray:
    """As (channel, i, j, ...)."""
    shape = [int(header.get("ElementNumberOfChannels", 1)), *map(int, header["DimSize"].split())]
    order = ">" if header.get("BinaryDataByteOrderMSB") == "TRUE" else "<"
    dtype = np.dtype(order + TYPES[header["ElementType"].removeprefix("MET_").removesuffix("_ARRAY")])
    deflated = header.get("CompressedData") == "TRUE"
    check_stored(path, shape, dtype.itemsize, deflated=deflated)
    size = math.prod(shape) * dtype.itemsize
    if skip := int(header.get("HeaderSize", 0)):  # -1 puts the voxels at the end of the file
        file.seek(*((-size, os.SEEK_END) if skip < 0 else (skip, os.SEEK_SET)))
    if not deflated:
        return read_voxels(file, shape, dtype)
    stream, voxels, done = isal_zlib.decompressobj(), np.empty(size + 1, np.uint8), 0
    while not stream.eof and done <= size and (chunk := file.read(CHUNK_BYTES)):
        part = stream.decompress(chunk, size + 1 - done)
        voxels[done : done + len(part)] = np.frombuffer(part, np.uint8)
        done += len(part)
    if not stream.eof or done != size:
        raise EOFError("the voxels do not end where the header says")
    return voxels[:size].view(dtype).reshape(shape, order="F")


def _affine(path: Path, header: dict[str, str]) -> np.ndarray | None:
    """With the format's defaults for all that the header leaves out, but for the voxel size."""
    dimensions = len(header["DimSize"].split())
    if not (spacing := header.get("ElementSpacing") or header.get("ElementSize")):
        return None
    if dimensions > 2 and "TransformMatrix" not in header:
        notice(f"{path}: has no TransformMatrix; its axes are taken to run to the left, the back and the head")
    directions = np.array(header.get("TransformMatrix", "").split() or np.eye(dimensions), float)
    steps = directions.reshape(dimensions, dimensions) * np.array(spacing.split(), float)[:, None]
    origin = np.array(header.get("Offset", "").split() or np.zeros(dimensions), float)
    scale = mm_per_unit(path, header.get("DistanceUnits", ""))
    return LPS @ affine_of(scale * steps[:3, :3], scale * origin[:3])
