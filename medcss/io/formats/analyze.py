"""Pairs of .hdr and .img: NIfTI in two files, or its forerunner, Analyze 7.5."""

from pathlib import Path

import numpy as np
from nibabel import Nifti1Header, Nifti2Header, Spm2AnalyzeImage
from nibabel.fileholders import FileHolder

from medcss.errors import DataError
from medcss.io.formats import nifti
from medcss.io.formats.stored import Stored, require_data_file
from medcss.io.guards import check_stored, notice, reading


def read(path: Path) -> Stored:
    data = data_files(path)[0]
    with reading(path, "a NIfTI or Analyze header"), path.open("rb") as file:
        block = file.read(Nifti2Header.sizeof_hdr)
    if block.lstrip().startswith((b"!INTERFILE", b"ENVI")):
        raise DataError(f"{path}: is an Interfile or ENVI header, not Analyze. Convert the scan to NIfTI.")
    require_data_file(path, data)
    if any(kind.may_contain_header(block) for kind in (Nifti1Header, Nifti2Header)):
        return nifti.read(path, data)
    files = {"header": path, "image": data, "mat": path.with_suffix(".mat")}
    with reading(path, "a NIfTI or Analyze header"):
        image = Spm2AnalyzeImage.from_file_map({key: FileHolder(str(file)) for key, file in files.items()}, mmap=False)
        check_stored(data, image.shape, image.get_data_dtype().itemsize, deflated=data.suffix.lower() == ".gz")
        array = np.asarray(image.dataobj)
    if not files["mat"].is_file():
        notice(f"{path}: Analyze 7.5 states no sides; its axes are taken to run to the left, the front and the head")
    return Stored.of(path, array, image.affine)


def data_files(path: Path) -> list[Path]:
    """The voxels, and SPM's matrix if there is one."""
    plain = path.with_suffix(".IMG" if path.suffix.isupper() else ".img")
    packed, matrix = plain.with_name(f"{plain.name}.gz"), path.with_suffix(".mat")
    return [packed if packed.is_file() and not plain.is_file() else plain, *([matrix] if matrix.is_file() else [])]
