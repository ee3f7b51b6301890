"""The VOC and ADE20K experiments: one training set, split into steps by class."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from medcss.protocols.closed_form import ClosedForm
from medcss.protocols.layouts import CLASS_COUNTS, VOID, Photo, class_names, read_photos
from medcss.protocols.pictures import draw_photos
from medcss.protocols.results import Overlap
from medcss.protocols.settings import Experiment
from medcss.protocols.splits import class_groups, keep_images, step_images
from medcss.protocols.study import ProtocolStep, Report, Study, Tensors, fingerprint
from medcss.protocols.trained import Trained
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
        for photo in self.validation:
            photo.classes()  # A wrong label shows now, and not after hours of training.
        self.photos: list[list[Photo]] = []
        self.steps, kept = [], list[int]()
        for new in self.groups:
            own = step_images(contents, new, disjoint=disjoint)
            chosen = sorted({*own, *kept})
            if experiment.method == "star-m":
                holders = [[index for index in chosen if value in contents[index]] for value in range(1, new.stop)]
                kept = keep_images(holders, experiment.kept_images, experiment.seed)
            self.photos.append([training[index] for index in chosen])
            kept_bytes = sum(path.stat().st_size for path in _files([training[index] for index in kept]))
            files = _files([*self.photos[-1], *self.validation])
            self.steps.append(ProtocolStep(self.names[new.start : new.stop], len(own), fingerprint(files), kept_bytes))

    @cached_property
    def learner(self) -> Trained | ClosedForm:
        if self.experiment.method == "moments":
            return ClosedForm(self.experiment, self.groups)
        return Trained(self.experiment, self.groups, overlapped=not self.disjoint)

    def learn(self, step: int, report: Report) -> None:
        self.learner.learn(step, self.photos[step], report)

    def state(self) -> Tensors:
        return self.learner.state()

    def restore(self, step: int, state: Tensors) -> None:
        self.learner.restore(step, state)

    def score(self, step: int) -> dict[str, Overlap]:
        ranks, classes = Ranks.current(), self.groups[step].stop
        counts = torch.zeros(classes, classes, dtype=torch.long)
        for photo in ranks.share(self.validation):
            image, truth = self._view(photo)
            truth[(truth >= classes) & (truth != VOID)] = 0 if self.dataset == "voc" else VOID
            counts += confusion(truth, self.learner.predict(photo, image).cpu(), classes)
        return overlaps(ranks.sum(counts), self.names)

    def draw(self, path: Path) -> None:
        rows = []
        for photo in self.validation[:: max(1, len(self.validation) // SHOWN)][:SHOWN]:
            image, truth = self._view(photo)
            rows.append((np.array(image), truth.numpy(), self.learner.predict(photo, image).cpu().numpy()))
        draw_photos(rows, self.names, path)

    def _view(self, photo: Photo) -> tuple[Image.Image, torch.Tensor]:
        """What is scored."""
        image, label = photo.read()
        if self.experiment.photos.centre_crop:
            square = (self.experiment.photos.test_side,) * 2
            image = ImageOps.fit(image, square, Image.Resampling.BILINEAR)
            label = ImageOps.fit(label, square, Image.Resampling.NEAREST)
        return image, torch.from_numpy(np.array(label)).long()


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
