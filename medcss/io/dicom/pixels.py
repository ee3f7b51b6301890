"""The stored values of frames, plain or compressed."""

import struct
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom.encaps import generate_frames
from pydicom.pixels import iter_pixels
from pydicom.uid import (
    JPEG2000,
    ImplicitVRLittleEndian,
    JPEG2000Lossless,
    JPEGBaseline8Bit,
    JPEGLSTransferSyntaxes,
    JPEGTransferSyntaxes,
)

from medcss.io.dicom.frames import Frame, Storage
from medcss.io.guards import reading

# pydicom would try GDCM first, which aborts the whole process on some damaged streams. It is left the rarer JPEGs.
DECODERS = dict.fromkeys(JPEGLSTransferSyntaxes, "pyjpegls") | dict.fromkeys(
    (JPEG2000, JPEG2000Lossless, JPEGBaseline8Bit), "pillow"
)
START_OF_FRAME, START_OF_SCAN = (0xFFC0, 0xFFC1, 0xFFC2, 0xFFC3), 0xFFDA
OTHER_MARKERS = (0xFFC4, 0xFFDB, 0xFFDD, *range(0xFFE0, 0xFFF0), 0xFFFE)
"""Tables, the restart interval, applications' data and comments."""


def read_pixels(frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """Each frame as (row, column), one at a time."""
    for path, own in groupby(frames, key=lambda frame: frame.path):
        same_file = list(own)
        with closing(_read_file(same_file)) as planes:
            for _ in same_file:
                with reading(path, "DICOM that can be decoded"):
                    pixels = next(planes)
                yield pixels


def _read_file(frames: Sequence[Frame]) -> Generator[np.ndarray, None, None]:
    with frames[0].path.open("rb") as file:
        if storage := frames[0].storage:
            yield from (_read_plain(file, frame, storage) for frame in frames)
        else:
            yield from decode(pydicom.dcmread(file), [frame.index for frame in frames])


def _read_plain(file: BinaryIO, frame: Frame, storage: Storage) -> np.ndarray:
    columns, rows = frame.shape
    start, skip = divmod(frame.index * rows * columns * storage.bits_allocated, 8)
    file.seek(storage.offset + start)
    pixels = np.frombuffer(file.read((skip + rows * columns * storage.bits_allocated + 7) // 8), storage.dtype)
    if storage.bits_allocated == 1:  # frames of bits follow each other without padding
        pixels = np.unpackbits(pixels, bitorder="little")[skip : skip + rows * columns]
    elif unused := storage.bits_allocated - storage.bits_stored:
        pixels = (pixels << unused) >> unused
    return pixels.reshape(rows, columns)


def decode(dataset: pydicom.Dataset, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Some frames of a file as (row, column), or as (row, column, 3) in red, green and blue."""
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian).value
    if syntax in JPEGTransferSyntaxes:
        for stream in generate_frames(dataset.PixelData, number_of_frames=dataset.get("NumberOfFrames") or 1):
            _check_jpeg_header(stream, (dataset.Columns, dataset.Rows), dataset.SamplesPerPixel)
    return iter_pixels(dataset, indices=indices, decoding_plugin=DECODERS.get(syntax, ""))


def _check_jpeg_header(stream: bytes, shape: tuple[int, int], samples: int) -> None:
    """Walk the markers up to the coded pixels, since GDCM does not survive a fault among them."""
    offset, described = 2, False
    while True:
        while stream[offset : offset + 2] == b"\xff\xff":  # fill bytes
            offset += 1
        marker, length = struct.unpack_from(">HH", stream, offset)
        if marker in START_OF_FRAME:
            precision, rows, columns, components = struct.unpack_from(">BHHB", stream, offset + 4)
            described = (columns, rows) == shape and components == samples and 2 <= precision <= 16
        elif marker == START_OF_SCAN and described:
            return
        elif marker not in OTHER_MARKERS:
            raise ValueError("a faulty JPEG header")
        offset += 2 + length
