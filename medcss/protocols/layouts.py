"""The official folders of PASCAL VOC 2012 and ADE20K."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from medcss.errors import DataError

VOID = 255
VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
CLASS_COUNTS = {"voc": len(VOC_CLASSES), "ade": 150}
LAYOUTS = {
    "voc": "VOC2012, with JPEGImages/, SegmentationClass/, SegmentationClassAug/, and train_aug.txt and val.txt in"
    " ImageSets/Segmentation/",
    "ade": "ADEChallengeData2016, with training/ and validation/ in both images/ and annotations/",
}

Part = Literal["training", "validation"]


@dataclass(frozen=True)
class Photo:
    image: Path
    label: Path
    last_class: int

    def read(self) -> tuple[Image.Image, Image.Image]:
        """The picture in RGB, and its label values."""
        with _opened(self.image) as file:
            image = file.convert("RGB")
        label = Image.fromarray(self._values())
        if image.size != label.size:
            raise DataError(f"{self.label}: is {label.size} pixels, but its image is {image.size}. Replace the pair.")
        return image, label

    def classes(self) -> frozenset[int]:
        return frozenset(np.flatnonzero(np.bincount(self._values().ravel())).tolist()) - {0, VOID}

    def _values(self) -> np.ndarray:
        with _opened(self.label) as file:
            values = np.array(file)
        expected = f"Expected one channel of 0 to {self.last_class}, and {VOID} for void"
        if values.ndim != 2:
            raise DataError(f"{self.label}: holds colours. {expected}: use the data set's own label files.")
        if (wrong := values[(values < 0) | (values > self.last_class) & (values != VOID)]).size:
            raise DataError(f"{self.label}: holds the value {wrong[0]}. {expected}: check the data set's name.")
        return values.astype(np.uint8)


def read_photos(dataset: str, root: Path, part: Part) -> tuple[Photo, ...]:
    """The pairs of one part. No pixel is read."""
    if dataset == "voc":
        listing, labels = ("train_aug", "SegmentationClassAug") if part == "training" else ("val", "SegmentationClass")
        source = root / "ImageSets" / "Segmentation" / f"{listing}.txt"
        # Some copies of train_aug.txt give an image's path and its label's, in place of a name.
        names = [Path(fields[0]).stem for fields in _rows(source)] if source.is_file() else []
        pairs = [(root / "JPEGImages" / f"{name}.jpg", root / labels / f"{name}.png") for name in names]
    else:
        source = root / "images" / part
        pairs = [(image, root / "annotations" / part / f"{image.stem}.png") for image in sorted(source.glob("*.jpg"))]
    missing = next((path for pair in pairs for path in pair if not path.is_file()), None)
    if missing or not pairs:
        raise DataError(f"{missing or source}: is missing or empty. ROOT must be the folder {LAYOUTS[dataset]}.")
    return tuple(Photo(*pair, CLASS_COUNTS[dataset]) for pair in pairs)


def class_names(dataset: str, root: Path) -> tuple[str, ...]:
    """By label value, from the background on. ADE20K's begin with their value, since some names occur twice."""
    if dataset == "voc":
        return ("background", *VOC_CLASSES)
    table = root / "objectInfo150.txt"
    words = {row[0]: " ".join(row[4:]).split(",")[0] for row in _rows(table)} if table.is_file() else {}
    return ("background", *(f"{n} {words.get(str(n), '')}".strip() for n in range(1, CLASS_COUNTS[dataset] + 1)))


def read_class_list(path: Path, dataset: str) -> list[frozenset[int]]:
    """Each image's classes, from the lists that SSUL's authors publish: a name, then label values less one."""
    values = {str(value - 1): value for value in range(1, CLASS_COUNTS[dataset] + 1)}
    try:
        return [frozenset(values[field] for field in row[1:]) for row in _rows(path)]
    except KeyError as error:
        raise DataError(f"{path}: holds the class {error}. Expected 0 to {len(values) - 1} for {dataset}.") from None


def _rows(path: Path) -> list[list[str]]:
    return [
        line.split() for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if line.split()
    ]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{path}: no readable picture ({error}). Unpack the data set again.") from None
