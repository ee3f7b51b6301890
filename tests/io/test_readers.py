"""One contract for every reader of scans."""

import gdcm
import nibabel
import numpy as np
import pytest
from pydicom import uid

from medcss.errors import DataError
from medcss.io.dataset import find_scans
from medcss.io.volume import Volume
from tests.io import export
from tests.io.phantom import AXIS_ORDERS, assert_same_in_patient, reorder, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def volume_file(name):
    return lambda folder, image: save(folder / name, image.array[0], image.affine)


def detached(name):
    """The header's folder, in which the last file holds the voxels."""
    return lambda folder, image: volume_file(name)(folder, image).parent


def analyze(folder, image):
    folder.mkdir()
    nibabel.Spm2AnalyzeImage(image.array[0], image.affine).to_filename(folder / "a.hdr")
    return folder / "a.hdr"


def nifti2(folder, image):
    folder.mkdir()
    header = nibabel.Nifti2Header(endianness=">")
    nibabel.Nifti2Image(image.array[0], image.affine, header, dtype=np.int16).to_filename(folder / "a.nii")
    return folder / "a.nii"


def series(syntax):
    def write(folder, image):
        slices = export.ct_slices(image)
        for dataset in slices:
            if syntax.is_compressed:
                dataset.compress(syntax, generate_instance_uid=False)
            dataset.file_meta.TransferSyntaxUID = syntax
        return export.save_all(folder, slices)

    return write


def transcoded(syntax):
    def write(folder, image):
        for path in export.save_all(folder, export.ct_slices(image)).iterdir():
            reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
            reader.SetFileName(str(path))
            assert reader.Read()
            change.SetTransferSyntax(gdcm.TransferSyntax(syntax))
            change.SetInput(reader.GetImage())
            assert change.Change()
            writer.SetFileName(str(path))
            writer.SetFile(reader.GetFile())
            writer.SetImage(change.GetOutput())
            assert writer.Write()
        return folder

    return write


WRITERS = {
    **{name: volume_file(name) for name in ("a.nii", "a.nii.gz", "a.nrrd", "a.mha", "A.NII.GZ", "A.Nrrd", "A.MHA")},
    **{name: volume_file(name) for name in ("a.mgz", "a.mgh")},
    **{name: detached(name) for name in ("a.mhd", "a.nhdr", "a.hdr")},
    "Analyze with SPM's matrix": analyze,
    "big-endian NIfTI-2": nifti2,
    "explicit": series(uid.ExplicitVRLittleEndian),
    "implicit": series(uid.ImplicitVRLittleEndian),
    "deflated": series(uid.DeflatedExplicitVRLittleEndian),
    "RLE": series(uid.RLELossless),
    "JPEG-LS": series(uid.JPEGLSLossless),
    "JPEG Lossless": transcoded(gdcm.TransferSyntax.JPEGLosslessProcess14_1),
    "JPEG 2000": transcoded(gdcm.TransferSyntax.JPEG2000Lossless),
    "enhanced": lambda folder, image: export.save(folder / "a", export.enhanced(export.ct_slices(image)[::-1])),
}
every_reader = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@every_reader
def test_gives_the_same_volume_without_a_notice(write, image, convert, tmp_path):
    array, affine, notices = convert(write(tmp_path / "scan", image))
    assert_same_in_patient(array, affine, image.array[0], image.affine)
    assert (array.dtype, notices) == (np.int16, "")


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha", "a.mgz", "explicit"])
def test_all_48_axis_orders_are_the_same_in_the_patient(name, image, tmp_path):
    for n, order in enumerate(AXIS_ORDERS):
        array, affine = reorder(image.array[0], image.affine, *order)
        [case] = find_scans(WRITERS[name](tmp_path / str(n), Volume(array[None], affine)))
        read = case.load_image()
        assert_same_in_patient(read.array[0], read.affine, image.array[0], image.affine)


@every_reader
@pytest.mark.parametrize("kept", [0, 0.05, 0.3, 0.6, 0.97])
def test_a_truncated_file_is_refused_by_name(write, kept, image, refusal, tmp_path):
    source = write(tmp_path / "scan", image)
    victim = max(source.iterdir()) if source.is_dir() else source  # the last slice, which leaves no gap
    victim.write_bytes(victim.read_bytes()[: int(victim.stat().st_size * kept)])
    assert victim.name in refusal(source)


@every_reader
def test_damaged_bytes_never_end_in_a_traceback(write, image, tmp_path):
    source = write(tmp_path / "scan", image)
    victim = min(source.iterdir()) if source.is_dir() else source
    whole, random, refused = victim.read_bytes(), np.random.default_rng(0), 0
    for _ in range(12):
        damaged, start = bytearray(whole), random.integers(min(len(whole), 600) - 40)
        damaged[start : start + 40] = random.bytes(40)
        victim.write_bytes(damaged)
        try:
            assert all(np.isfinite(case.load_image().affine).all() for case in find_scans(source))
        except DataError:
            refused += 1
    assert refused


@pytest.mark.parametrize("codec", ["JPEG-LS", "JPEG Lossless", "JPEG 2000", "RLE"])
def test_a_damaged_codec_header_does_not_end_the_process(codec, image, tmp_path):
    [case] = find_scans(WRITERS[codec](tmp_path, image))
    whole, refused = case.files[0].read_bytes(), 0
    stream = whole.rindex(b"\xfe\xff\x00\xe0") + 8
    for start in range(stream, stream + 60, 2):
        case.files[0].write_bytes(whole[:start] + b"\x07\x09" + whole[start + 2 :])
        try:
            assert case.load_image().shape == image.shape
        except DataError:
            refused += 1
    assert refused
