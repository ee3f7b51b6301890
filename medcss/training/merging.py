"""Merging a decoder with what became of it on a new cohort, without the old cohort's scans.

After RegMean (Jin et al., 2023). A convolution is linear, so the mean products of its inputs, its Gram matrix, say all
that least squares needs of a cohort. The merged kernel answers as the old one did on the old cohort's inputs, and as
the new one does on the new cohort's. Where only one cohort has such inputs, its kernel stands unchanged.

Unlike RegMean's, the products are weighted by how much the masks depend on each cell. Otherwise air would decide.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from medcss.methods.batch import Batch
from medcss.models.device import Hardware
from medcss.models.network import Network, Weights

GRAM = "gram."
"""Starts the name under which a convolution's Gram matrix, as its upper triangle, is kept among the weights."""
GRAM_BATCHES, ITERATIONS_A_GRAM_BATCH = 12, 20
"""Gram matrices are taken from so many batches, or from fewer after a short run."""
CELLS = 2048
"""Drawn from each batch, for each convolution."""
LEAST_SHARE = 0.12
"""In a merge, a new cohort counts by its patients, but no less than this: corrections are chosen for being hard."""
RIDGE = 0.1
"""As a share of the mean diagonal. Along inputs that neither cohort has, it gives the plain mean of the kernels."""


def input_grams(network: Network, batches: Iterable[Batch], hardware: Hardware) -> Weights:
    """For each trained convolution, the mean product of its inputs. The network must be in evaluation mode."""
    sums: dict[str, torch.Tensor] = {}
    random = torch.Generator(hardware.device).manual_seed(0)

    def accumulate(name: str, conv: nn.Conv2d, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        chances = gradient.float().square().sum(1)
        drawn = torch.multinomial(chances.flatten() + 1e-30, CELLS, replacement=True, generator=random)
        cells = _receptive_fields(conv, inputs, torch.unravel_index(drawn, chances.shape)).float()
        sums[name] = sums.get(name, 0) + cells.T @ cells

    def watch(name: str, conv: nn.Conv2d, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        output.register_hook(partial(accumulate, name, conv, inputs[0].detach()))

    trained = {n: m for n, m in network.named_modules() if isinstance(m, nn.Conv2d) and not n.startswith("encoder.")}
    hooks = [conv.register_forward_hook(partial(watch, name)) for name, conv in trained.items()]
    count = 0
    for batch in batches:
        with hardware.autocast():
            logits = network(batch.images).coarse
        # A draw from the Fisher information of the outputs: it is large where the network is in doubt.
        doubt = (logits.detach().sigmoid() * (-logits.detach()).sigmoid()).sqrt()
        signs = torch.randn(logits.shape, generator=random, device=logits.device).sign()
        torch.autograd.grad((logits * doubt * signs).sum(), [conv.weight for conv in trained.values()])
        count += CELLS
    for hook in hooks:
        hook.remove()
    return {GRAM + name: (total / count).cpu().numpy()[np.triu_indices(len(total))] for name, total in sums.items()}


def merge(old: Weights, new: Weights, share: float) -> Weights:
    """Both hold their Gram matrices. `share` is the new cohort's, from 0 to 1."""
    merged = blend(old, new, share)
    for name in (name for name in new if name.startswith(GRAM)):
        kernel = name.removeprefix(GRAM) + ".weight"
        change = (new[kernel] - old[kernel]).reshape(len(new[kernel]), -1).T
        both, own = (_symmetric(upper, len(change)) for upper in (merged[name], share * new[name]))
        ridge = (RIDGE * both.diagonal().mean() + 1e-12) * np.eye(len(both))
        kept = np.linalg.solve(both + ridge, (own + share * ridge) @ change)
        merged[kernel] = (old[kernel] + kept.T.reshape(old[kernel].shape)).astype(np.float32)
    return merged


def drift(old: Weights, new: Weights) -> float:
    """How far the convolutions' outputs move on the inputs behind `old`'s Gram matrices, as a share of their size.

    It is the root mean square over the convolutions, and needs no scan of the old cohorts.
    """
    shares = []
    for name, upper in grams_in(old).items():
        kernel = name.removeprefix(GRAM) + ".weight"
        before, after = (weights[kernel].reshape(len(old[kernel]), -1) for weights in (old, new))
        gram = _symmetric(upper, before.shape[1])
        moved, size = (float((rows @ gram * rows).sum()) for rows in (after - before, before))
        shares.append(moved / max(size, 1e-12))
    return float(np.sqrt(np.mean(shares)))


def blend(old: Weights, new: Weights, share: float) -> Weights:
    """The weighted mean of each array. `share` is that of `new`."""
    return {
        name: (1 - share) * old[name] + share * array if array.dtype.kind == "f" else array
        for name, array in new.items()
    }


def grams_in(weights: Mapping[str, np.ndarray]) -> Weights:
    return {name: array for name, array in weights.items() if name.startswith(GRAM)}


def _receptive_fields(conv: nn.Conv2d, inputs: torch.Tensor, cells: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """(cell, channel · kernel row · kernel column) for output cells. Unfolding the whole map would take far longer."""
    (side, _), (stride, _), (rate, _) = conv.kernel_size, conv.stride, conv.dilation
    padded = functional.pad(inputs, (int(conv.padding[0]),) * 4).movedim(1, -1)
    patch, row, column = (index[:, None, None] for index in cells)
    offsets = rate * torch.arange(side, device=inputs.device)
    return padded[patch, stride * row + offsets[:, None], stride * column + offsets].movedim(-1, 1).flatten(1)


def _symmetric(upper: np.ndarray, size: int) -> np.ndarray:
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper
    return matrix + np.triu(matrix, 1).T
