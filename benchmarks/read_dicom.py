"""Time and memory to read a 512 x 512 x 300 CT series, against SimpleITK. From the repository's root:

python -m benchmarks.read_dicom [--repeats N] [--like SLICE.dcm]

Each reading runs in a fresh process, after its imports, from the folder's path to the voxels in memory.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

import medcss.io.dicom.export  # noqa: F401 (imported late otherwise, and imports are not timed)
from medcss.io.dataset import find_scans
from medcss.io.volume import Volume
from tests.io.export import ct_slices, save

SHAPE = (512, 512, 300)
VOLUME_BYTES = 2 * int(np.prod(SHAPE))


def with_medcss(folder: Path) -> Callable[[], np.ndarray]:
    volume = find_scans(folder)[0].load_image()
    return lambda: volume.array[0].T


def with_simpleitk(folder: Path) -> Callable[[], np.ndarray]:
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    return lambda: sitk.GetArrayFromImage(image)


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(read: Callable[[Path], Callable[[], np.ndarray]], folder: Path) -> tuple[float, float, int]:
    """CPU seconds, the peak's rise in volumes, and a checksum of the voxels."""
    before, start = memory("VmRSS"), time.process_time()
    voxels = read(folder)
    seconds, peak = time.process_time() - start, memory("VmHWM") - before
    return seconds, peak / VOLUME_BYTES, zlib.crc32(np.ascontiguousarray(voxels(), np.int16).data)


def write_series(folder: Path, like: Path | None) -> None:
    array = np.random.default_rng(0).integers(-1024, 2000, SHAPE[::-1], np.int16).T
    extra = pydicom.dcmread(like, stop_before_pixels=True) if like else ()
    for n, dataset in enumerate(ct_slices(Volume(array[None], np.diag([-0.8, -0.8, 1.0, 1.0])))):
        dataset.update({element.tag: element for element in extra if element.tag not in dataset})
        save(folder / f"{n:04}.dcm", dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--like", type=Path, help="a real slice, whose other tags make the headers as long as real ones"
    )
    options = parser.parse_args()
    runs: dict[str, list[tuple[float, float, int]]] = {"medcss": [], "simpleitk": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        write_series(Path(folder), options.like)
        for _ in range(options.repeats):
            for name, read in zip(runs, (with_medcss, with_simpleitk), strict=True):
                runs[name].append(pool.apply(measure, (read, Path(folder))))
    if len({checksum for own in runs.values() for *_, checksum in own}) != 1:
        raise SystemExit("The readers disagree on the voxels.")
    seconds = {name: round(statistics.median(run[0] for run in own), 3) for name, own in runs.items()}
    peaks = {name: round(max(run[1] for run in own), 2) for name, own in runs.items()}
    ratio = round(seconds["medcss"] / seconds["simpleitk"], 2)
    print(json.dumps({"median_seconds": seconds, "time_ratio": ratio, "peak_in_volumes": peaks}, indent=2))


if __name__ == "__main__":
    main()
