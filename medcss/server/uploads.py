"""Uploaded volume files, which the ordinary readers parse without a disk."""

import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Self, cast

import numpy as np

from medcss.errors import DataError
from medcss.io.formats.scan import FileScan
from medcss.io.guards import unpacking_at_most
from medcss.io.volume import Volume
from medcss.server.bodies import FormPart

SUFFIXES = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd", ".mha")
"""Of the formats that hold a whole volume in one file."""
MAX_UNPACKED_BYTES = 2 * 10**9


@dataclass(frozen=True, eq=False)
class MemoryFile:
    """Bytes with the few methods of a Path that the readers call. It is no PathLike, so it cannot reach a disk."""

    name: str
    """Chosen by the server. It shows in messages, and its suffix picks the reader."""
    content: bytes = field(repr=False)

    @classmethod
    def of(cls, part: FormPart, stem: str) -> Self:
        """Raises DataError if the part's file name has no known suffix."""
        for suffix in SUFFIXES:
            if part.filename.lower().endswith(suffix):
                return cls(stem + suffix, part.content)
        raise DataError(f"{stem}: its file name ends in none of {', '.join(SUFFIXES)}. Send one of these formats.")

    @property
    def path(self) -> Path:
        """This object, for a reader."""
        return cast(Path, self)

    @property
    def suffix(self) -> str:
        return "." + self.name.rpartition(".")[2]

    def open(self, mode: str = "rb") -> io.BytesIO:
        return io.BytesIO(self.content)

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=len(self.content))

    def is_file(self) -> bool:
        return True

    def __str__(self) -> str:
        return self.name


def load_scan(file: MemoryFile) -> Volume:
    """Read it as `predict` reads the same file. Raises DataError."""
    with unpacking_at_most(MAX_UNPACKED_BYTES):
        return FileScan((file.path,)).load()


def digest_of_scan(image: Volume) -> bytes:
    """What tells one scan from another, whatever it is called and however its file was compressed."""
    digest = hashlib.sha256(repr((image.array.shape, image.array.dtype, image.affine.tolist())).encode())
    for channel in image.array:
        digest.update(np.ascontiguousarray(channel.T).data)
    return digest.digest()
