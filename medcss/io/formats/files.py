"""Files of voxels or pixels: telling their format by their name, and finding them in a folder."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from medcss.errors import DataError
from medcss.io.formats import analyze, metaimage, mgh, nifti, nrrd, picture
from medcss.io.formats.stored import Stored
from medcss.io.formats.unsupported import why_unread
from medcss.io.guards import reading

READERS: dict[str, Callable[[Path], Stored]] = {
    **dict.fromkeys((".nii", ".nii.gz"), nifti.read),
    **dict.fromkeys((".seg.nrrd", ".seg.nhdr", ".nrrd", ".nhdr"), nrrd.read),
    **dict.fromkeys((".mha", ".mhd"), metaimage.read),
    **dict.fromkeys((".mgz", ".mgh"), mgh.read),
    ".hdr": analyze.read,
    **dict.fromkeys(picture.SUFFIXES, picture.read),
}
"""By suffix, of which the first that fits counts."""
DATA_FILES = {".nhdr": nrrd.data_files, ".mhd": metaimage.data_files, ".hdr": analyze.data_files}
FORMATS = "NIfTI, NRRD, MetaImage, Analyze, MGH, PNG, JPEG, TIFF or BMP"
OVERLAY = ".overlay.png"


def suffix_of(path: Path) -> str:
    """The suffix that makes `path` a volume file or a picture, in lower case, or nothing."""
    name = path.name.lower()
    return next((suffix for suffix in READERS if name.endswith(suffix)), "")


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def is_nifti(path: Path) -> bool:
    return suffix_of(path).startswith(".nii")


def is_nrrd(path: Path) -> bool:
    return suffix_of(path).endswith((".nrrd", ".nhdr"))


def is_picture(path: Path) -> bool:
    return suffix_of(path) in picture.SUFFIXES


def read_volume(path: Path) -> Stored:
    """A file's voxels and geometry. Whatever it has beyond three axes comes first."""
    if suffix := suffix_of(path):
        return READERS[suffix](path)
    if not path.exists():
        raise DataError(f"{path}: no such file or folder. Restore it, or correct the path.")
    raise DataError(f"{path}: is no {FORMATS} file. {why_unread([path]) or 'Convert it to one of these.'}")


def with_data_files(paths: Iterable[Path]) -> tuple[Path, ...]:
    """These files, and after them those in which detached headers keep their voxels."""
    found = list(paths)
    for path in tuple(found):
        if data_files := DATA_FILES.get(path.suffix.lower()):
            with suppress(DataError):  # Loading it reports the fault.
                found += data_files(path)
    return tuple(found)


def header_of(path: Path) -> Path:
    """The header whose voxels are in `path`, such as `a.mhd` for `a.raw`. For any other file, itself."""
    stem = path.name.removesuffix(".gz").rpartition(".")[0]
    headers = (path.with_name(stem + suffix) for suffix in DATA_FILES) if stem and not suffix_of(path) else ()
    return next((header for header in headers if header.is_file() and path in with_data_files([header])), path)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files such as macOS's `._` companions."""
    with reading(folder, "a folder"):
        return sorted(path for path in folder.iterdir() if not path.name.startswith(".")) if folder.is_dir() else []


def volume_files(folder: Path) -> list[Path]:
    """The volume files and pictures in a folder."""
    return readable(path for path in entries(folder) if suffix_of(path) and not path.is_dir())


def readable(files: Iterable[Path]) -> list[Path]:
    """The volume files and pictures among `files`, without overlays. A picture that is named like a volume is one."""
    files = [path for path in files if suffix_of(path) and not path.name.lower().endswith(OVERLAY)]
    volumes = {(path.parent, stem_of(path)) for path in files if not is_picture(path)}
    return [path for path in files if not is_picture(path) or (path.parent, stem_of(path)) not in volumes]


def by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in files:
        groups.setdefault(stem_of(path), []).append(path)
    return groups
