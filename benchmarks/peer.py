"""Driving the peers in benchmarks/peers: one step's cases in, masks out."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from common import Run, run

from medcss.evaluation.metrics import dice
from medcss.io.dataset import read_dataset
from medcss.io.volume import Mask, Volume

SCRIPTS = {"nnU-Net": "nnunet.py", "MONAI": "monai_unet.py"}


@dataclass(frozen=True)
class Peer:
    name: str
    python: Path
    folder: Path

    def train(self, datalist: Path, names: Sequence[str], minutes: float, *options: object) -> dict:
        """Returns its iterations, batch and patch."""
        raw = self.folder / "raw/Dataset001_step"
        for case, image, labels in labelled(datalist, names):
            write_channels(raw / "imagesTr", case, image)
            write(raw / "labelsTr" / f"{case}.nii.gz", labels, image)
        description = {
            "channel_names": json.loads(datalist.read_text())["modality"],
            "labels": {name: value for value, name in enumerate(["background", *names])},
            "numTraining": len(list(raw.glob("labelsTr/*"))),
            "file_ending": ".nii.gz",
        }
        (raw / "dataset.json").write_text(json.dumps(description))
        self._run("--minutes", minutes, *options)
        return json.loads((self.folder / "training.json").read_text())

    def predict(self, scans: Path, masks: Path) -> Run:
        masks.mkdir(parents=True, exist_ok=True)
        return self._run("--predict", scans, masks)

    def _run(self, *arguments: object) -> Run:
        return run(self.python, Path(__file__).with_name("peers") / SCRIPTS[self.name], self.folder, *arguments)


def write(file: Path, array: np.ndarray, image: Volume) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(array, image.affine).to_filename(file)


def write_channels(folder: Path, case: str, image: Volume) -> None:
    """Under the names that nnU-Net expects."""
    for number, channel in enumerate(image.array):
        write(folder / f"{case}_{number:04}.nii.gz", channel, image)


def write_scans(datalist: Path, folder: Path) -> None:
    for case, image, _ in labelled(datalist, []):
        write_channels(folder, case, image)


def labelled(datalist: Path, names: Sequence[str]) -> Iterator[tuple[str, Volume, np.ndarray]]:
    """Each case's name, scan and label map. The structures count from 1."""
    for case in read_dataset(datalist, None).cases:
        image = case.load_image()
        labels = np.zeros(image.shape, np.uint8)
        for name, mask in case.load_labels(image, names).masks.items():
            labels[mask.full()] = 1 + names.index(name)
        yield case.name, image, labels


def mean_dice(masks: Path, datalist: Path, names: Sequence[str]) -> float:
    """One scorer for the files of medcss and of its peers."""
    scores = []
    for case, _, truth in labelled(datalist, names):
        found = np.asarray(nibabel.load(masks / f"{case}.nii.gz").dataobj)
        for value in np.unique(truth[truth > 0]):
            scores.append(dice(Mask.of(found == value), Mask.of(truth == value)))
    return float(np.mean(scores))
