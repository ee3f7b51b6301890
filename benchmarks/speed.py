"""Start-up against `import torch`, and `predict` on a generated 512 x 512 x 300 CT, with one step and with three.

It uses the head_neck `branch` site that accuracy.py leaves in the same work folder.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from common import medcss, parser, print_table, run
from scipy import ndimage

from medcss import Site

SHAPE = (512, 512, 300)


def full_size_ct(source: Path, file: Path) -> None:
    """A real scan, enlarged to a scanner's matrix, with a scanner's noise."""
    small = nibabel.load(source)
    zoom = np.divide(SHAPE, small.shape)
    array = ndimage.zoom(np.asarray(small.dataobj), zoom, order=0, grid_mode=True, mode="nearest")
    array += np.random.default_rng(0).integers(-15, 16, SHAPE, dtype=np.int16)
    nibabel.Nifti1Image(array, small.affine / [*zoom, 1]).to_filename(file)


options = parser(__doc__).parse_args()
site = max(options.work.glob("head_neck-branch-*"))


def best(*command: object) -> float:
    return min(run(*command).seconds for _ in range(3))


torch = best(sys.executable, "-c", "import torch")
commands = {"--help": ["--help"], "status": ["status", site], "audit": ["audit", site]}
times = {name: best(Path(sys.executable).with_name("medcss"), *arguments) for name, arguments in commands.items()}
print_table(
    ("command", "seconds", "of `import torch`"), ((f"`{n}`", f"{s:.2f}", f"{s / torch:.2f}") for n, s in times.items())
)

with tempfile.TemporaryDirectory() as folder:
    scan, one = Path(folder, "ct.nii.gz"), Site.open(shutil.copytree(site, Path(folder, "one")))
    full_size_ct(options.data / "head_neck/imagesTr/kbp_201.nii.gz", scan)
    for step in one.status().steps[1:]:
        one.remove(step.number)
    rows = []
    for path in (one.store.path, site):
        timed = medcss("predict", path, scan, "-o", Path(folder, "masks"), "--json")
        found = sum(ml > 0 for ml in timed.json["cases"][0]["volumes_ml"].values())
        rows.append((len(Site.open(path).status().steps), found, f"{timed.seconds:.1f}", f"{timed.peak_gib:.1f}"))
    print_table(("steps", "structures found", "seconds", "peak (GiB)"), rows)
