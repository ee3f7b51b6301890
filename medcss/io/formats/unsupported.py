"""Kinds of file that medcss does not read, each with its name and what to do about it."""

from collections.abc import Iterable
from pathlib import Path

TO_NIFTI = "Convert it to NIfTI, for example in 3D Slicer."
KINDS = {
    ".zip .tar .tgz .tar.gz .tar.bz2 .tar.xz .7z .rar .iso": "an archive. Unpack it, and give the folder.",
    ".mrb": "a 3D Slicer scene, which is an archive. Save its volume and its segmentation as NRRD.",
    ".npy .npz .h5 .hdf5 .mat .pt .pkl .b2nd": "a bare array, with no geometry. Save it as NIfTI, with its affine.",
    ".raw .zraw .raw.gz .img .img.gz": "voxels without their header. Put its .mhd, .nhdr or .hdr file beside it.",
    ".mnc .mnc.gz": f"a MINC volume. {TO_NIFTI}",
    ".par .rec": "a Philips PAR/REC export. Convert it to NIfTI, for example with dcm2niix.",
    ".brik .brik.gz .head": "an AFNI volume. Convert it to NIfTI with 3dAFNItoNIFTI.",
    ".gipl .gipl.gz .vtk .vti .mrc .am .isq": f"a volume in a format that medcss does not read. {TO_NIFTI}",
    ".stl .obj .ply .vtp .gii": "a surface mesh. Turn it into a label map on its scan's grid, as 3D Slicer can.",
    ".avi .mp4 .mov .mpg .wmv .mkv": "a video. Save its frames as PNG.",
    ".gif .webp .heic .jp2 .pgm .ppm .psd": "a picture in a format that medcss does not read. Save it as PNG.",
    ".svs .ndpi .mrxs .czi .lif .nd2": "a microscope's image. Export the region to segment as PNG or TIFF.",
    ".dcm.gz .nii.bz2 .nii.zst .nrrd.gz .mha.gz .hdr.gz": "packed as a whole. Unpack it first.",
}


def why_unread(paths: Iterable[Path]) -> str | None:
    """What the first file of a known kind is, and the remedy: `a.zip is an archive. Unpack it, ...`."""
    for path in paths:
        for suffixes, text in KINDS.items():
            if path.name.lower().endswith(tuple(suffixes.split())):
                return f"{path.name} is {text}"
    return None
