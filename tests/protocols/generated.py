"""Tiny data sets in the official layouts, and a network small enough to learn them in a second."""

import json
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

TINY = """
weights = "random"
kept_images = 3
[model]
encoder = "resnet10t"
stages = 2
aspp_width = 16
aspp_rates = [2]
decoder_widths = []
stem_widths = []
feature_width = 16
[training]
optimiser = "adamw"
weight_decay = 0.01
warmup = 0.05
lr = 0.02
later_lr = 0.02
new_head_lr_factor = 5
encoder_lr_factor = 0.1
precision = "fp32"
[schedule]
iterations = 40
later_iterations = 40
[photos]
crop = 32
test_side = 32
batch = 4
centre_crop = true
frozen_encoder = false
[star]
kaiming_init = false
prototype_cells = "area"
[closed_form]
long_side = 140
features = 96
[baselines]
dkd_first_positive_weight = 4
dkd_positive_weight = 8
dkd_kaiming_init = false
[only.ssul.schedule]  # its network is frozen after the first step, so that must not specialise too far
iterations = 25
later_iterations = 100
[only.ssul.training]
later_lr = 0.1
encoder_lr_factor = 0.1
[plan]
batch = 4
patch = 32
[only.branch.photos]
crop = 70
[only.joint.schedule]
iterations = 70
[only.medical.training]
later_lr = 0.005
new_head_lr_factor = 20
encoder_lr_factor = 1.0
# These four start a new class slowly.
[only.plop.schedule]
later_iterations = 160
[only.mib.schedule]
later_iterations = 160
[only.pmcd.schedule]
later_iterations = 160
[only.dkd.schedule]
later_iterations = 80
"""
COLOURS = ((230, 30, 30), (30, 220, 30), (40, 40, 240), (240, 230, 40))
VOC_SHOWN = (1, 2, 19, 20)
ADE_SHOWN = (1, 100, 101, 150)
PAIRS = ((0, 1), (0, 2), (1, 3), (1, 2), (0, 3), (2, 3), (1, 0))
"""Which of the four classes each photograph shows."""


def write_pair(image: Path, label: Path, number: int, values: tuple[int, ...]) -> None:
    """Two coloured blocks on grey, above a strip of void."""
    random = np.random.default_rng(number)
    picture, truth = random.normal(120, 8, (40, 48, 3)), np.zeros((40, 48), np.uint8)
    for left, kind in zip((5, 26), PAIRS[number % len(PAIRS)], strict=True):
        top = random.integers(2, 14)
        picture[top : top + 22, left : left + 17] = COLOURS[kind]
        truth[top : top + 22, left : left + 17] = values[kind]
    truth[-1] = 255
    for path, array in ((image, picture.astype(np.uint8)), (label, truth)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(path)


def write_voc(root: Path) -> Path:
    lists = root / "ImageSets" / "Segmentation"
    lists.mkdir(parents=True)
    parts = (("train_aug", "SegmentationClassAug", range(14)), ("val", "SegmentationClass", range(14, 21)))
    for part, labels, numbers in parts:
        (lists / f"{part}.txt").write_text("".join(f"p{n}\n" for n in numbers))
        for n in numbers:
            write_pair(root / "JPEGImages" / f"p{n}.jpg", root / labels / f"p{n}.png", n, VOC_SHOWN)
    return root


def write_ade(root: Path) -> Path:
    for n in range(21):
        part = "training" if n < 14 else "validation"
        write_pair(root / "images" / part / f"p{n}.jpg", root / "annotations" / part / f"p{n}.png", n, ADE_SHOWN)
    return root


def write_scans(root: Path) -> Path:
    """CT of a body with a dense block and a fainter one. Each step has other patients, and both labels."""
    root.mkdir(parents=True)
    for name, numbers in (("step0", range(3)), ("step1", range(3, 6)), ("test", range(6, 9))):
        for n in numbers:
            random = np.random.default_rng(n)
            scan, truth = random.normal(30, 10, (32, 32, 8)), np.zeros((32, 32, 8), np.uint8)
            for value, (left, density) in enumerate(((4, 500), (18, 160)), start=1):
                block = np.s_[left : left + 10, (top := random.integers(6, 14)) : top + 12, 1:7]
                scan[block] += density
                truth[block] = value
            for kind, array in (("image", scan.astype(np.int16)), ("label", truth)):
                nibabel.save(nibabel.Nifti1Image(array, np.diag([3.0, 3, 5, 1])), root / f"{kind}{n}.nii.gz")
        cases = [{"image": f"image{n}.nii.gz", "label": f"label{n}.nii.gz"} for n in numbers]
        datalist = {
            "modality": {"0": "CT"},
            "labels": {"0": "background", "1": "bone", "2": "vessel"},
            "training": cases,
        }
        (root / f"{name}.json").write_text(json.dumps(datalist))
    return root
