import pytest

from tests.io import phantom


@pytest.fixture
def image():
    return phantom.phantom()[0]


@pytest.fixture
def masks():
    return phantom.phantom()[1]


@pytest.fixture
def convert(medcss, tmp_path):
    """Run `medcss convert`. Returns the voxels, their affine, and the notices."""

    def run(source, *options):
        output = tmp_path / "converted" / "out.nii.gz"
        result = medcss("convert", source, "-o", output, *options)
        return *phantom.load(output), result.err

    return run


@pytest.fixture
def refusal(medcss, tmp_path):
    """Run `medcss convert` where it must refuse and write nothing. Returns the message."""

    def run(source, *options):
        output = tmp_path / "refused" / "out.nii.gz"
        message = medcss("convert", source, "-o", output, *options, code=1).err
        assert not output.parent.exists()
        return message

    return run
