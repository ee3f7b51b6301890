"""What a structure looks like to the public encoder, and whether a mask looks like a stored prototype."""

import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch.nn import functional

from medcss.inference.windows import window_of
from medcss.io.hounsfield import hounsfield_channels
from medcss.io.volume import Labels, Mask, Volume
from medcss.memory.prototype import Prototype
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.plan import Preprocessing

SLICES = 6
CELLS = 512
TOLERANCE = 5.0
"""A mask is unlike a prototype if its squared distance passes this many times the variance between patients."""
LEAST_TOLERANCE = 0.35
"""A few patients, or very similar ones, understate how much others may differ."""


class MaskEmbedder:
    """Embeds masks of one scan.

    Its view is fixed. So one patient's embedding does not depend on the other patients, as differential privacy
    requires, and prototypes from different plans can be compared and merged.
    """

    def __init__(self, image: Volume, frozen: FrozenEncoder) -> None:
        first = Volume(image.array[:1], image.affine, image.modality if len(image.array) == 1 else None)
        hounsfield = hounsfield_channels(first)
        self.view = Preprocessing(
            modality="OT", channels=1, hounsfield=hounsfield, slice_axis=2, slice_mm=2.5, pixel_mm=2, zoom=1
        )
        self.scan, self.frozen = PreprocessedCase.of(first, self.view), frozen

    def embed(self, mask: Mask) -> Prototype | None:
        """The encoder's deepest features over the mask, as one patient. None if the mask is off the body."""
        scan = self.scan.with_labels(Labels({"": mask}))
        target = scan.targets[""]
        if not target.values.numel():
            return None
        slices = (target.box[0].start + _quantiles(target.values.float().sum((1, 2)), SLICES)).tolist()
        if not (window := window_of(scan, slices, self.view.zoom)):
            return None
        deepest = self.frozen.encode(scan.inputs(slices, window).to(self.frozen.hardware.device), self.view)[-1]
        shares = torch.stack([scan.labels([""], index, window)[:1] for index in slices])
        shares = functional.adaptive_avg_pool2d(shares, (deepest.shape[2], deepest.shape[3]))
        shares /= shares.sum((2, 3), keepdim=True).clamp_min(1e-9)
        features = deepest.movedim(1, -1).flatten(0, 2).float().cpu()[_quantiles(shares.flatten(), CELLS)]
        return Prototype.of(features.numpy()).as_one_patient()


def is_alike(found: Prototype, cohorts: Sequence[Prototype], slack: float = 1.0) -> bool:
    """To all cohorts together, or to any one, which may be a single corrected scan that is unlike the rest."""
    pooled = reduce(operator.add, cohorts)
    together, *each = (squared_distance(found, stored) for stored in (pooled, *cohorts))
    tolerance = max(TOLERANCE * pooled.patient_variance, LEAST_TOLERANCE * (1 + 1 / pooled.count))
    return together <= slack * tolerance or min(each) <= slack * LEAST_TOLERANCE


def squared_distance(found: Prototype, stored: Prototype) -> float:
    return float(((found.mean - stored.mean) ** 2).sum())


def _quantiles(mass: torch.Tensor, count: int) -> torch.Tensor:
    """`count` indices, spread evenly over the mass."""
    total = mass.double().cumsum(0)
    return torch.searchsorted(total, (torch.arange(count) + 0.5) / count * total[-1])
