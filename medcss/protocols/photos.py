"""The VOC and ADE20K experiments: one training set, split into steps by class."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from medcss.protocols.layouts import CLASS_COUNTS, VOID, Photo, class_names, read_photos
from medcss.protocols.learner import PhotoLearner
from medcss.protocols.pictures import draw_photos
from medcss.protocols.results import Overlap
from medcss.protocols.settings import Experiment
from medcss.protocols.splits import class_groups, keep_images, step_images
from medcss.protocols.study import ProtocolStep, Report, Study, Tensors, fingerprint
from medcss.training.distributed import Ranks

SHOWN = 12


class PhotoStudy(Study):
    def __init__(self, dataset: str, root: Path, protocol: str, experiment: Experiment, *, disjoint: bool) -> None:
        self.dataset, self.experiment, self.disjoint = dataset, experiment, disjoint
        self.groups = class_groups(protocol, CLASS_COUNTS[dataset])
        training, self.validation = read_photos(dataset, root, "training"), read_photos(dataset, root, "validation")
        self.names = class_names(dataset, root)
        self.old = self.names[: self.groups[0].stop]
        if experiment.method == "joint":
            self.groups = [range(1, len(self.names))]
        contents = [photo.classes() for photo in training]
        # Read now, so that a wrong label does not show only after hours of training.
        self.validation_contents = [photo.classes() for photo in self.validation]
        self.photos: list[list[Photo]] = []
        self.steps, kept = [], list[int]()
        for step, new in enumerate(self.groups):
            own = step_images(contents, new, disjoint=disjoint)
            chosen = sorted({*own, *kept})
            if experiment.method == "star-m":
                holders = [[index for index in chosen if value in contents[index]] for value in range(1, new.stop)]
                kept = keep_images(holders, experiment.kept_images, experiment.seed)
            self.photos.append([training[index] for index in chosen])
            kept_bytes = sum(path.stat().st_size for path in _files([training[index] for index in kept]))
            files = _files([*self.photos[-1], *self.validation])
            names, updates = self.names[new.start : new.stop], experiment.updates(step, len(chosen))
            self.steps.append(ProtocolStep(names, len(own), updates, fingerprint(files), kept_bytes))

    @cached_property
    def learner(self) -> PhotoLearner:
        return PhotoLearner(self.experiment, self.groups, self._view, overlapped=not self.disjoint)

    def learn(self, step: int, report: Report) -> None:
        self.learner.learn(step, self.photos[step], report)

    def state(self) -> Tensors:
        return self.learner.state()

    def restore(self, step: int, state: Tensors) -> None:
        self.learner.restore(step, state)

    def score(self, step: int) -> dict[str, Overlap]:
        ranks, classes = Ranks.current(), self.groups[step].stop
        counts = torch.zeros(classes, classes, dtype=torch.long)
        for photo in ranks.share(self.tested(step)):
            image, label = self._view(photo)
            truth = torch.from_numpy(np.array(label)).long()
            truth[(truth >= classes) & (truth != VOID)] = 0 if self.dataset == "voc" else VOID
            counts += confusion(truth, self.learner.predict(photo, image).cpu(), classes)
        return overlaps(ranks.sum(counts), self.names)

    def tested(self, step: int) -> Sequence[Photo]:
        """The validation photographs on which `step` is scored."""
        if not self.experiment.photos.test_seen_only:
            return self.validation
        seen = step_images(self.validation_contents, range(1, self.groups[step].stop), disjoint=False)
        return [self.validation[index] for index in seen]

    def draw(self, path: Path) -> None:
        rows = []
        for photo in self.validation[:: max(1, len(self.validation) // SHOWN)][:SHOWN]:
            image, truth = self._view(photo)
            rows.append((np.array(image), np.array(truth), self.learner.predict(photo, image).cpu().numpy()))
        draw_photos(rows, self.names, path)

    def _view(self, photo: Photo) -> tuple[Image.Image, Image.Image]:
        """The part of the photograph, and of its label, that is scored."""
        image, label = photo.read()
        if self.experiment.photos.centre_crop:
            square = (self.experiment.photos.test_side,) * 2
            image = ImageOps.fit(image, square, Image.Resampling.BILINEAR)
            label = ImageOps.fit(label, square, Image.Resampling.NEAREST)
        return image, label


def confusion(truth: torch.Tensor, found: torch.Tensor, classes: int) -> torch.Tensor:
    """(true class, found class) pixel counts, without the void."""
    pairs = (truth * classes + found).flatten().clamp_max(classes**2)
    return pairs.bincount(minlength=classes**2 + 1)[:-1].view(classes, classes)


def overlaps(counts: torch.Tensor, names: Sequence[str]) -> dict[str, Overlap]:
    """Pooled over all pixels. A class that the truth never shows has no score."""
    rows = zip(names, counts.diagonal().tolist(), counts.sum(1).tolist(), counts.sum(0).tolist(), strict=False)
    return {
        name: Overlap(iou=100 * both / (true + found - both), dice=200 * both / (true + found))
        for name, both, true, found in rows
        if true
    }


def _files(photos: Sequence[Photo]) -> list[Path]:
    return [path for photo in photos for path in (photo.image, photo.label)]
