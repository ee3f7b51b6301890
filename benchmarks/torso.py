"""Generated CTs of a scanner's size, 512 x 512 x 300, with eight structures from the liver down to the spinal cord."""

import json
from pathlib import Path

import nibabel
import numpy as np
from common import medcss

SHAPE = (512, 512, 300)
SPACING_MM = (0.8, 0.8, 1.5)
BODY = {"fat": ((0, 0, 0), (175, 125, 2000), -90), "muscle": ((0, 0, 0), (158, 110, 2000), 30)}
ORGANS = {
    # The centre and the radii in mm, towards the right, the front and the head; and the Hounsfield units.
    "liver": ((65, 25, 90), (80, 70, 80), 100),
    "spleen": ((-95, -35, 100), (35, 45, 50), 120),
    "right_kidney": ((70, -50, -30), (28, 25, 55), 180),
    "left_kidney": ((-70, -50, -20), (28, 25, 55), 180),
    "stomach": ((-55, 50, 80), (45, 35, 55), -20),
    "bladder": ((0, 45, -170), (40, 35, 35), 0),
    "aorta": ((-18, -20, 30), (11, 11, 180), 260),
    "spinal_cord": ((0, -75, 40), (6, 5, 170), 90),
}
STEPS = [list(ORGANS)[:4], list(ORGANS)[4:]]


def write_case(image: Path, label: Path, seed: int) -> None:
    random = np.random.default_rng(seed)
    axes = [((np.arange(n) - n / 2) * mm).astype(np.float32) for n, mm in zip(SHAPE, SPACING_MM, strict=True)]
    hounsfield, labels = np.full(SHAPE, -1000, np.int16, order="F"), np.zeros(SHAPE, np.uint8, order="F")
    for value, (centre, radii, level) in enumerate((BODY | ORGANS).values(), start=1 - len(BODY)):
        centre, radii = centre + random.normal(0, 3, 3), radii * random.uniform(0.92, 1.08, 3)
        x, y, z = (((axis - c) / r) ** 2 for axis, c, r in zip(axes, centre, radii, strict=True))
        for k in np.flatnonzero(z < 1):
            inside = x[:, None] + y < 1 - z[k]
            hounsfield[..., k][inside], labels[..., k][inside] = level, max(value, 0)
    hounsfield += random.integers(-25, 26, SHAPE[::-1], dtype=np.int16).T
    for path, array in ((image, hounsfield), (label, labels)):
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(array, np.diag([*SPACING_MM, 1])).to_filename(path)


def write_cohort(datalist: Path, seeds: list[int]) -> Path:
    """A seed that comes again is listed as a further patient, whose files are links to the first one's."""
    cases = [
        {part: f"{datalist.stem}-{part}s/torso{n}.nii.gz" for part in ("image", "label")} for n in range(len(seeds))
    ]
    for case, seed in zip(cases, seeds, strict=True):
        files = {part: datalist.parent / "generated" / f"{part}{seed}.nii.gz" for part in case}
        if not files["label"].exists():
            write_case(*files.values(), seed)
        for part, file in files.items():
            (link := datalist.parent / case[part]).parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.hardlink_to(file)
    names = dict(enumerate(["background", *ORGANS]))
    datalist.write_text(json.dumps({"modality": {"0": "CT"}, "labels": names, "training": cases}))
    return datalist


def taught_site(work: Path) -> Path:
    """A site that has learned both steps. It is made once."""
    if not (site := work / "site").exists():
        cohort = write_cohort(work / "train.json", [1, 2, 3])
        medcss("init", site)
        for names in STEPS:
            medcss("add", site, cohort, "--structures", ",".join(names), "--iterations", 500)
    return site
