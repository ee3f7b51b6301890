"""Compare settings for configs/small_photos.toml on held-back training images. No validation image is read.

    python benchmarks/tune_photos.py VOC2012 work 15-1 branch "branch closed_form.share=0.7"

A candidate is a method and its changes to the preset. Every third training image is held back and scored. Features and
trained steps are kept in the work folder, so a candidate that changes only prediction or later steps costs little.
"""

import argparse
import time
import tomllib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from medcss.config import overlay
from medcss.errors import TrainingError
from medcss.protocols.checkpoints import Checkpoints
from medcss.protocols.layouts import read_photos
from medcss.protocols.photos import PhotoStudy
from medcss.protocols.results import Means
from medcss.protocols.settings import load_experiment

PREDICTION_ONLY = {"closed_form": {"share": 0.5, "edge_rounds": 8}}
"""Pinned when trained steps are named, since training does not read them."""


def held_back(root: Path, folder: Path) -> Path:
    """A VOC folder, of links, whose validation list is a third of the training list."""
    lists = folder / "ImageSets" / "Segmentation"
    if not lists.is_dir():
        names = [photo.image.stem for photo in read_photos("voc", root, "training")]
        lists.mkdir(parents=True)
        (lists / "val.txt").write_text("\n".join(names[::3]))
        (lists / "train_aug.txt").write_text("\n".join(name for index, name in enumerate(names) if index % 3))
        (folder / "JPEGImages").symlink_to(root.resolve() / "JPEGImages")
        for labels in ("SegmentationClass", "SegmentationClassAug"):
            (folder / labels).symlink_to(root.resolve() / "SegmentationClassAug")
    return folder


def score(candidate: str, root: Path, protocol: str, work: Path) -> Means:
    method, *settings = candidate.split()
    changes = overlay(tomllib.loads("\n".join(settings)), {"photos": {"cache_folder": str(work / "features")}})
    experiment = load_experiment("voc", method, "small", None, None, changes)
    study = PhotoStudy("voc", root, protocol, experiment, disjoint=False)
    trained_as = load_experiment("voc", method, "small", None, None, overlay(changes, PREDICTION_ONLY))
    for step, file in enumerate(Checkpoints(work, trained_as, study.steps, "tuning").paths):
        if file.is_file():
            study.restore(step, load_file(file))
            continue
        torch.manual_seed(experiment.seed + step)
        study.learn(step, lambda done: None)
        file.parent.mkdir(exist_ok=True)
        save_file({name: tensor.cpu().contiguous() for name, tensor in study.state().items()}, file)
    return Means.of({name: overlap.iou for name, overlap in study.score(step).items()}, study.old)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("protocol")
    parser.add_argument("candidates", nargs="+", metavar='"METHOD [KEY=VALUE]..."')
    given = parser.parse_args()
    root = held_back(given.root, given.work / "held-back")
    print("| candidate | mIoU old | mIoU new | mIoU all | CPU seconds |\n|---|---:|---:|---:|---:|")
    for candidate in given.candidates:
        started = time.process_time()
        try:
            means = score(candidate, root, given.protocol, given.work)
        except TrainingError:
            means = Means()  # It diverged.
        scores = " | ".join("-" if mean is None else f"{mean:.1f}" for mean in (means.old, means.new, means.all))
        print(f"| {candidate} | {scores} | {time.process_time() - started:.0f} |", flush=True)


if __name__ == "__main__":
    main()
