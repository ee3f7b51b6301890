"""What is left of a full label map if someone draws only some slices, or only scribbles. Slices are the first axis."""

from collections.abc import Callable, Sequence
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

IGNORE = 99
STROKE_PIXELS = 2
"""How far a scribble keeps from the true border."""


def every_nth_slice(labels: np.ndarray, random: np.random.Generator, every: int) -> np.ndarray:
    drawn = np.arange(len(labels)) % every == random.integers(every)
    return labels * drawn[:, None, None]


def scribbles(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """In each slice: half a loop inside each structure, half a loop outside it, and a line through the background."""
    drawn, (rows, columns) = np.full_like(labels, IGNORE), np.indices(labels.shape[1:])
    for truth, strokes in zip(labels, drawn, strict=True):
        line = (rows if random.uniform() < 0.5 else columns) == random.integers(min(truth.shape))
        strokes[line & ~ndimage.binary_dilation(truth, iterations=STROKE_PIXELS)] = 0
        for value in np.unique(truth[truth > 0]):
            inside, outside = (ndimage.distance_transform_edt(side) for side in (truth == value, truth != value))
            row, column = ndimage.center_of_mass(truth == value)
            for distance in (inside, outside * (truth == 0)):
                angle, depth = random.uniform(0, 2 * np.pi), min(STROKE_PIXELS + 1, distance.max())
                half = (rows - row) * np.cos(angle) + (columns - column) * np.sin(angle) >= 0
                stroke = half & (distance > depth - 1) & (distance <= depth)
                strokes[stroke] = truth[stroke]
    return drawn


def redrawn(cases: Sequence[dict], draw: Callable[..., np.ndarray], folder: Path, seed: int) -> list[dict]:
    """The cases, with new label files in `folder` that were drawn on axial slices."""
    random, result = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(cases):
        label, file = nibabel.load(case["label"]), (folder / f"{number}.nii.gz").absolute()
        axis = int(np.flatnonzero(nibabel.io_orientation(label.affine)[:, 0] == 2)[0])
        slices = draw(np.moveaxis(np.asarray(label.dataobj).astype(np.uint8), axis, 0), random)
        nibabel.Nifti1Image(np.moveaxis(slices, 0, axis), label.affine).to_filename(file)
        result.append(case | {"label": str(file)})
    return result
