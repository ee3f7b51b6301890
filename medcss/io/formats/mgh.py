"""FreeSurfer's volumes: .mgz and .mgh."""

from pathlib import Path

from nibabel.freesurfer.mghformat import MGHHeader

from medcss.io.formats.stored import Stored, read_voxels, unpacked
from medcss.io.guards import check_stored, reading

HEADER_BYTES, FLAG_BYTES = 284, slice(28, 30)
MAX_FOOTER_BYTES = 1 << 20


def read(path: Path) -> Stored:
    deflated = path.suffix.lower() == ".mgz"
    with reading(path, "MGH"), path.open("rb") as raw, unpacked(raw, deflated=deflated) as file:
        block = file.read(HEADER_BYTES)
        # Given the file itself, nibabel would unpack all of it twice, to reach a footer that holds no geometry.
        header = MGHHeader(block[:90].ljust(MGHHeader.template_dtype.itemsize, b"\0"))
        shape, dtype = list(map(int, header.get_data_shape())), header.get_data_dtype()
        check_stored(path, shape, dtype.itemsize, deflated=deflated)
        array = read_voxels(file, shape, dtype)
        file.read(MAX_FOOTER_BYTES)  # past the footer, to gzip's checksum
    is_oriented = any(block[FLAG_BYTES])
    return Stored.of(path, array, header.get_affine().astype(float) if is_oriented else None)
