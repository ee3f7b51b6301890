"""Augmentation for lesions, of which a few patients show only a few places and contrasts.

Both transforms take stacks of a plan's input channels, its targets, and any further layers of labels.
"""

import numpy as np
import torch
from monai.transforms import Randomizable, Transform

from medcss.methods.batch import sent
from medcss.models.resizing import box_mean
from medcss.preprocessing.case import CONTEXT, input_channels
from medcss.preprocessing.plan import Preprocessing

RING = 5
"""The side, in pixels, of the windows that grow a lesion into the ring around it, and that feather its border."""
PASTED = 0.3
LIKE_TISSUE = 0.6
"""A lesion is pasted only where each channel's mean is this close to its ring's, and so not into air or bone."""
RECONTRASTED = 0.5
CONTRASTS = (0.4, 1.3)
"""The range of a lesion's contrast to its ring, as a share of the true one."""
OTHER_CONTRAST = 0.2
"""The deviation of a further shift, in channels that have no absolute scale."""
FADING_SLICES = 4.0


class OnLesions(Randomizable, Transform):
    def __init__(self, view: Preprocessing, structures: int) -> None:
        self.view, self.inputs, self.structures = view, input_channels(view), structures

    def _image(self, patches: torch.Tensor) -> torch.Tensor:
        """A view as (patch, channel, neighbouring slice, row, column)."""
        return patches[:, : self.view.channels * len(CONTEXT)].unflatten(1, (self.view.channels, -1))

    def _lesion_and_ring(self, patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        lesion = patches[:, self.inputs : self.inputs + self.structures].amax(1, keepdim=True)
        grown = (RING * box_mean(lesion, RING)).clamp_max(1)
        return lesion, (grown - lesion).clamp_min(0)

    def _means(self, patches: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """(patch, channel), in each patch's own slice."""
        own = self._image(patches)[:, :, CONTEXT.index(0)]
        return (own * weights).sum((2, 3)) / weights.sum((2, 3)).clamp_min(1e-6)


class RandLesionPaste(OnLesions):
    """Paste another patch's lesion, with its ring and its labels, where the tissue is most like that ring."""

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        count, (lesion, ring) = len(patches), self._lesion_and_ring(patches)
        opacity = box_mean(lesion + ring, RING)
        own = self._image(patches)[:, :, CONTEXT.index(0)]
        covered = torch.einsum("pcyx,dyx->pdc", own, opacity[:, 0]) / opacity.sum((2, 3)).clamp_min(1e-6)
        unlike = (covered - self._means(patches, ring)).abs().amax(2)
        barred = torch.eye(count, dtype=torch.bool, device=patches.device) | (lesion.amax((1, 2, 3)) < 0.5)
        unlike, donors = unlike.masked_fill(barred, torch.inf).min(1)
        chosen = sent(np.flatnonzero(self.R.uniform(size=count) < PASTED), patches.device).long()
        sources, opacity = patches[donors[chosen]], opacity[donors] * (unlike < LIKE_TISSUE)[:, None, None, None]
        positions = slice(self.view.channels * len(CONTEXT), self.inputs)
        sources[:, positions] = patches[chosen, positions]
        patches[chosen] = patches[chosen].lerp_(sources, opacity[chosen])
        return patches


class RandLesionContrast(OnLesions):
    """Make a lesion fainter or clearer against its ring, in each channel on its own."""

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        shape, (lesion, ring) = (len(patches), self.view.channels), self._lesion_and_ring(patches)
        contrast = self._means(patches, lesion) - self._means(patches, ring)
        other = self.R.normal(0, OTHER_CONTRAST, shape)
        other[:, list(self.view.hounsfield)] = 0
        shift = contrast * sent(self.R.uniform(*CONTRASTS, shape) - 1, patches.device) + sent(other, patches.device)
        shift *= sent(self.R.uniform(size=(len(patches), 1)) < RECONTRASTED, patches.device)
        # The lesion's outline is known only in the patch's own slice.
        fading = (-sent(np.abs(CONTEXT), patches.device) / FADING_SLICES).exp()
        self._image(patches).addcmul_((shift[:, :, None] * fading)[..., None, None], lesion[:, None])
        return patches
