"""CPU time to read a scan in each file format, against SimpleITK. From the repository's root:

python -m benchmarks.read_files [--repeats N]

The volume is a generated CT of 256 x 256 x 192, and the picture one of 1024 x 1024. Readings alternate, from the file's
path to the voxels in memory, with warm file caches.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from medcss.io.formats.scan import FileScan
from medcss.phantom import patient

FILES = {
    **dict.fromkeys(("a.nii", "pair.hdr", "a.mha", "a.mhd", "a.nrrd", "pair.nhdr"), False),
    **dict.fromkeys(("packed.nii.gz", "packed.mha", "packed.nrrd"), True),
    **dict.fromkeys(("a.png", "a.jpg", "a.tif"), False),
}
"""Whether each is compressed, beyond what its format always does."""


def scan(shape: tuple[int, ...]) -> np.ndarray:
    """The phantom, enlarged, with new noise so that it packs as real CT does."""
    small = patient(0)[0].array[0]
    large = small[np.ix_(*(np.arange(n) * old // n for n, old in zip(shape, small.shape, strict=True)))]
    return large + np.random.default_rng(0).integers(-20, 20, shape, np.int16)


def measure(path: Path, repeats: int) -> dict[str, float]:
    ours, theirs = [], []
    for _ in range(repeats):
        start = time.process_time()
        volume = FileScan((path,)).load()
        middle = time.process_time()
        image = sitk.ReadImage(path)
        ours.append(middle - start)
        theirs.append(time.process_time() - middle)
    difference = volume.array[0].T.squeeze().astype(int) - sitk.GetArrayViewFromImage(image)
    if np.abs(difference).max() > (path.suffix == ".jpg"):
        raise SystemExit(f"The readers disagree on the voxels of {path.name}.")
    return {
        "medcss_ms": round(1000 * statistics.median(ours), 1),
        "simpleitk_ms": round(1000 * statistics.median(theirs), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    volume, picture = scan((256, 256, 192)), (scan((1024, 1024, 1))[..., 0] // 8 + 128).clip(0, 255).astype(np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        for name, compressed in FILES.items():
            array = picture if name.endswith((".png", ".jpg", ".tif")) else volume
            sitk.WriteImage(sitk.GetImageFromArray(array.T), Path(folder, name), useCompression=compressed)
            print(name, json.dumps(measure(Path(folder, name), options.repeats)))


if __name__ == "__main__":
    main()
