"""The checksum in each result, by which medcss knows its own masks for as long as nobody changes them."""

import re
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from medcss.io.names import fold

CHUNK_VOXELS = 1 << 20
STAMP = re.compile(r"medcss [0-9a-f]{8}")


def stamp_of_voxels(array: np.ndarray, names: Iterable[str] = ()) -> str:
    """`medcss` and a CRC-32, in 15 characters. The voxels count in the order of the file, whatever their type."""
    crc = zlib.crc32(repr(list(names)).encode())
    voxels = array.reshape(-1, order="F")
    for start in range(0, voxels.size, CHUNK_VOXELS):
        chunk = voxels[start : start + CHUNK_VOXELS]
        labelled = np.flatnonzero(chunk != 0)
        crc = zlib.crc32((start + labelled).astype("<u4").tobytes() + chunk[labelled].astype("<f4").tobytes(), crc)
    return _stamp(crc)


def stamp_of_slices(structures: Mapping[str, Mapping[int, np.ndarray]]) -> str:
    """The same for DICOM, from each structure's (column, row) pixels by slice. How a file encodes them is no matter."""
    crc = 0
    for name in sorted(structures, key=fold):
        for index, pixels in sorted(structures[name].items()):
            if len(pixels):
                crc = zlib.crc32(f"{fold(name)} {index}".encode() + pixels.astype("<u2").tobytes(), crc)
    return _stamp(crc)


def _stamp(crc: int) -> str:
    return f"medcss {crc:08x}"
