"""Generated CT scans of a simple abdomen, for the demo and the tests. They show no real person."""

import json
from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np
from scipy import ndimage

from medcss.io.formats import nifti
from medcss.io.volume import Volume

SHAPE = (72, 56, 24)
SPACING_MM = (4.0, 4.0, 6.0)
ORGANS = {
    # The centre and the radii in mm, towards the right, the front and the head; and the Hounsfield units.
    "liver": ((48, 28, 18), (52, 42, 42), 95),
    "right_kidney": ((58, -42, -28), (21, 19, 32), 170),
    "left_kidney": ((-58, -42, -22), (21, 19, 32), 170),
    "spine": ((0, -58, 0), (15, 15, 400), 700),
    "stomach": ((-52, 32, 24), (30, 26, 30), 100),
}
CYST = ((58, 34, 18), (36, 30, 32), -10)


def patient(seed: int, *, cyst: bool = False) -> tuple[Volume, dict[str, np.ndarray]]:
    """One scan and its organs. The two kidneys look the same, so only their side tells them apart.

    With `cyst`, the same patient has a large cyst, which counts as liver.
    """
    random = np.random.default_rng(seed)
    origin = -(np.array(SHAPE) - 1) / 2 * SPACING_MM
    points = np.moveaxis(np.indices(SHAPE), 0, -1) * SPACING_MM + origin
    bends = [ndimage.zoom(random.normal(0, 3.5, (5, 4, 3)), np.divide(SHAPE, (5, 4, 3))) for _ in range(3)]
    points = (points + np.stack(bends, axis=-1) + random.normal(0, 3, 3)) / random.uniform(0.9, 1.03)

    def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        return (((points - centre) / radii) ** 2).sum(-1) < 1

    hounsfield = np.full(SHAPE, -1000.0)
    hounsfield[ellipsoid(np.zeros(3), np.array([128, 96, 900]))] = -90
    hounsfield[ellipsoid(np.zeros(3), np.array([116, 85, 900]))] = 20
    labels = np.zeros(SHAPE, np.uint8)
    for value, (centre, radii, level) in enumerate(ORGANS.values(), start=1):
        organ = ellipsoid(centre + random.normal(0, 3, 3), radii * random.uniform(0.85, 1.15, 3))
        hounsfield[organ], labels[organ] = level + random.normal(0, 8), value
    if cyst:
        centre, radii, level = CYST
        hounsfield[ellipsoid(np.array(centre), np.array(radii)) & (labels == 1)] = level
    hounsfield = ndimage.gaussian_filter(hounsfield, (0.5, 0.5, 0.2)) + random.normal(0, 14, SHAPE)
    affine = np.diag([*SPACING_MM, 1])
    affine[:3, 3] = origin
    masks = {name: labels == value for value, name in enumerate(ORGANS, start=1)}
    return Volume(hounsfield.round().astype(np.int16)[None], affine, "CT"), masks


def write_cohort(path: str | Path, seeds: Iterable[int], *, cysts: Container[int] = ()) -> Path:
    """Write a Decathlon datalist, with its scans and labels beside it. `cysts` are the seeds of those that have one."""
    datalist, cases = Path(path), []
    for seed in seeds:
        image, masks = patient(seed, cyst=seed in cysts)
        labels = sum(value * mask for value, mask in enumerate(masks.values(), start=1))
        cases.append({part: f"{part}s/phantom_{seed:03}.nii.gz" for part in ("image", "label")})
        nifti.write(datalist.parent / cases[-1]["image"], image.array[0], image.affine)
        nifti.write(datalist.parent / cases[-1]["label"], np.asarray(labels, np.uint8), image.affine)
    names = dict(enumerate(["background", *ORGANS]))
    datalist.write_text(json.dumps({"modality": {"0": "CT"}, "labels": names, "training": cases}, indent=1))
    return datalist
