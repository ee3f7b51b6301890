"""What a method learns from photographs: networks, the closed form, or both, and how their scores become labels."""

from collections.abc import Callable, Sequence

import torch
from PIL import Image

from medcss.models.resizing import resize
from medcss.protocols.closed_form import ClosedForm
from medcss.protocols.edges import follow_edges
from medcss.protocols.features import CELL, FeatureCache, PhotoEncoder, standardise
from medcss.protocols.layouts import Photo
from medcss.protocols.loader import Crops, FeatureCrops
from medcss.protocols.settings import Experiment
from medcss.protocols.study import Report, Tensors
from medcss.protocols.trained import Trained

CONTENDING = 0.15
"""A class that is nowhere this close to winning is dropped before the scores are refined."""
AGREEMENT, SHARPNESS = 0.3, 10.0
"""A decoder's mask fades out, this quickly, as the closed form's mean score on it falls below AGREEMENT."""
SPECK = 20
"""A mask counts as this many points larger, with a score of 0 there, so that specks fade out too."""


def ensemble(probabilities: torch.Tensor, solved: torch.Tensor, share: float) -> torch.Tensor:
    """The weighted mean of the decoders' (1, class, H, W) probabilities and the closed form's scores.

    A decoder draws the better borders. But it has seen only its own step's images, so one that knows sheep takes every
    cow for one. The closed form has seen all steps, and a mask that it does not bear out is dropped. `solved` and the
    result begin with the background.
    """
    solved = resize(solved, probabilities.shape[2:])
    area = probabilities.sum((2, 3), keepdim=True)
    agreement = (solved[:, 1:] * probabilities).sum((2, 3), keepdim=True) / (area + SPECK)
    kept = probabilities * torch.sigmoid(SHARPNESS * (agreement - AGREEMENT))
    background = 1 - kept.amax(1, keepdim=True)
    return torch.lerp(torch.cat([background, kept], dim=1), solved, share)


class PhotoLearner:
    """A step learns what its kind stores at a site: `branch` a decoder and the moments, `moments` only those.

    `view` gives the part of a validation photograph that is scored.
    """

    def __init__(
        self,
        experiment: Experiment,
        groups: Sequence[range],
        view: Callable[[Photo], tuple[Image.Image, Image.Image]],
        *,
        overlapped: bool,
    ) -> None:
        self.experiment, self.groups, stores = experiment, groups, experiment.kind.stores
        self.encoder = PhotoEncoder(experiment) if experiment.frozen_encoder else None
        self.validation = FeatureCache(self.encoder, experiment.photos.cache_gib, view) if self.encoder else None
        self.trained = Trained(experiment, groups, self.encoder, overlapped=overlapped) if "weights" in stores else None
        self.closed_form = (
            ClosedForm(experiment, groups, self.encoder) if self.encoder and "moments" in stores else None
        )
        self.parts = [part for part in (self.trained, self.closed_form) if part]

    def learn(self, step: int, photos: Sequence[Photo], report: Report) -> None:
        """The features of a step's photographs are dropped when it ends."""
        settings, seed = self.experiment.photos, (self.experiment.seed, step)
        cache = FeatureCache(self.encoder, settings.cache_gib if self.trained else 0) if self.encoder else None
        if self.closed_form and cache:
            self.closed_form.learn(step, photos, cache, lambda done: report(done / len(self.parts)))
        if self.trained:
            new = self.groups[step]
            crops = FeatureCrops(photos, settings, seed, cache, new) if cache else Crops(photos, settings, seed)
            self.trained.learn(step, crops, lambda done: report(1 - (1 - done) / len(self.parts)))

    def predict(self, photo: Photo, image: Image.Image) -> torch.Tensor:
        """The (H, W) label values of `image`, which is the view of `photo`."""
        inputs = self.validation[photo].cells if self.validation else self._pixels(image)
        scores = self._scores(inputs)
        classes = ((scores - scores.amax(1, keepdim=True)).amax((0, 2, 3)) > -CONTENDING).nonzero()[:, 0]
        scores = scores[:, classes]
        if self.closed_form:
            rows, columns = (n * CELL // 2 for n in inputs.shape[:2])
            guide = standardise(image.resize((columns, rows), Image.Resampling.BILINEAR))[None].to(scores.device)
            scores = follow_edges(resize(scores, (rows, columns)), guide, self.experiment.closed_form.edge_rounds)
        return classes[resize(scores, image.size[::-1])[0].max(0).indices]

    def state(self) -> Tensors:
        return {name: tensor for part in self.parts for name, tensor in part.state().items()}

    def restore(self, step: int, state: Tensors) -> None:
        for part in self.parts:
            part.restore(step, state)

    def _scores(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.trained and self.closed_form:
            share = self.experiment.closed_form.share
            return ensemble(self.trained.scores(inputs)[:, 1:], self.closed_form.scores(inputs), share)
        return self.parts[0].scores(inputs)

    def _pixels(self, image: Image.Image) -> torch.Tensor:
        scale = self.experiment.photos.test_side / min(image.size)
        size = round(scale * image.width), round(scale * image.height)
        return standardise(image.resize(size, Image.Resampling.BILINEAR)).movedim(0, -1)
