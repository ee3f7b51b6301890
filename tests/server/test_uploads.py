"""The readers on files in memory."""

import gzip
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import SimpleITK

from medcss.errors import DataError
from medcss.io.formats.scan import FileScan
from medcss.server import uploads
from medcss.server.uploads import MemoryFile, digest_of_scan, load_scan
from tests.server.conftest import write_scan

NRRD = (
    "NRRD0004\ntype: uint8\ndimension: 3\nspace: left-posterior-superior\nsizes: 2 2 2\n"
    "space directions: (1,0,0) (0,1,0) (0,0,1)\nspace origin: (0,0,0)\n{}\n\n"
)
METAIMAGE = (
    "ObjectType = Image\nNDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\nElementSpacing = 1 1 1\nOffset = 0 0 0\n"
    "TransformMatrix = 1 0 0 0 1 0 0 0 1\nElementDataFile = {}\n"
)


@pytest.mark.parametrize("suffix", uploads.SUFFIXES)
def test_each_format_reads_as_from_a_disk_and_within_the_limit(suffix, tmp_path, monkeypatch):
    original = write_scan(tmp_path / "original.nii", 0)
    SimpleITK.WriteImage(SimpleITK.ReadImage(original), path := tmp_path / f"scan{suffix}", useCompression=True)
    expected, file = FileScan((path,)).load(), MemoryFile(f"the scan{suffix}", path.read_bytes())
    path.unlink()
    image = load_scan(file)
    np.testing.assert_array_equal(image.array, expected.array)
    assert digest_of_scan(image) == digest_of_scan(expected)

    monkeypatch.setattr(uploads, "MAX_UNPACKED_BYTES", image.array.nbytes - 1)
    with pytest.raises(DataError, match="the scan"):
        load_scan(file)


@pytest.mark.parametrize(
    ("name", "header", "inline"),
    [
        ("a.nrrd", NRRD.format("encoding: raw\ndata file: {}"), NRRD.format("encoding: raw")),
        ("a.mha", METAIMAGE, METAIMAGE.format("LOCAL")),
    ],
    ids=["nrrd", "mha"],
)
def test_a_header_cannot_point_at_a_file_of_the_server(name, header, inline, tmp_path):
    assert load_scan(MemoryFile(name, inline.encode() + bytes(range(8)))).shape == (2, 2, 2)
    (private := tmp_path / "private.raw").write_bytes(bytes(range(8)))
    with pytest.raises(DataError):
        load_scan(MemoryFile(name, header.format(private).encode()))


def test_a_stream_is_not_inflated_beyond_what_its_header_claims():
    file = MemoryFile("a.nrrd", NRRD.format("encoding: gzip").encode() + gzip.compress(bytes(40_000_000), 1))
    tracemalloc.start()
    with suppress(DataError):
        load_scan(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
