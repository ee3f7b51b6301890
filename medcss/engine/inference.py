"""From a scan to each structure's probabilities, slices at a time, skipping air and slices far from any structure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from medcss.data.grid import Patch
from medcss.data.plan import Plan
from medcss.data.scan import MARGIN_PIXELS, Scan, colour_channels, input_channels
from medcss.io.boxes import Box, bounding_box, grow, hull, intersect, relative, shifted, sizes, whole
from medcss.models.device import Hardware
from medcss.models.network import Inputs

STRIDE = 4
"""A sparse search reads every slice of this stride first, and then the gaps beside those that show something."""
CHUNK_CELLS = 1 << 15
FAINT = 0.1
"""A probability below this is no sign of a structure."""

Stages = list[torch.Tensor]


@dataclass(frozen=True, eq=False)
class Reader:
    """What turns slices, and the encoder's features of them, into (slice, structure, row, column) probabilities."""

    names: Sequence[str]
    read: Callable[[torch.Tensor, Stages], torch.Tensor]
    sparse_search: bool


def network_inputs(plan: Plan) -> Inputs:
    return Inputs(input_channels(plan.view), colour_channels(plan.view), plan.view.zoom, plan.patch)


def chunks(slices: Sequence[int], scan: Scan, zoom: int) -> list[list[int]]:
    """As many slices at a time as keep their features in the processor's cache."""
    _, rows, columns = scan.grid.shape
    size = int(np.clip(CHUNK_CELLS * 4 / (rows * columns * zoom**2), 1, 12))
    return [list(slices[start : start + size]) for start in range(0, len(slices), size)]


def window_of(scan: Scan, slices: Sequence[int], zoom: int) -> Box | None:
    """The tissue in these slices, padded to what the encoder halves evenly."""
    body = scan.body(slices)
    if not all(sizes(body)):
        return None
    multiple, window = 16 // zoom, []
    for axis in grow(body, (MARGIN_PIXELS,) * 2, scan.grid.shape[1:]):
        extra = -(axis.stop - axis.start) % multiple
        window.append(slice(axis.start - extra // 2, axis.stop + extra - extra // 2))
    return tuple(window)


@torch.no_grad()
def read_scan(
    scan: Scan, zoom: int, encode: Callable[[torch.Tensor], Stages], readers: Sequence[Reader], hardware: Hardware
) -> list[dict[str, Patch]]:
    """Each reader's probabilities. They share the encoder's passes.

    Which slices are encoded together depends on the scan alone, so not even rounding tells one reader of another.
    """
    depth = scan.grid.shape[0]
    found: dict[Reader, dict[str, list[Patch]]] = {reader: {name: [] for name in reader.names} for reader in readers}
    hits = {reader: np.full(depth, not reader.sparse_search) for reader in readers}

    def visit(slices: list[int], wanting: Sequence[Reader]) -> None:
        if not wanting or not (window := window_of(scan, slices, zoom)):
            return
        images = scan.inputs(slices, window).to(hardware.device)
        with hardware.autocast():
            stages = encode(images)
            for reader in wanting:
                probabilities = reader.read(images, stages).cpu()
                for n, k in (probabilities.amax((2, 3)) > FAINT).nonzero().tolist():
                    found[reader][reader.names[k]].append(_trim(probabilities[n, k], slices[n], window, scan))
                    if slices[n] % STRIDE == 0:
                        hits[reader][max(0, slices[n] - STRIDE) : slices[n] + STRIDE] = True

    for slices in chunks(range(0, depth, STRIDE), scan, zoom):
        visit(slices, readers)
    for slices in chunks([z for z in range(depth) if z % STRIDE], scan, zoom):
        visit(slices, [reader for reader in readers if hits[reader][slices].any()])
    return [{name: join(pieces) for name, pieces in found[reader].items()} for reader in readers]


def join(patches: Sequence[Patch], weights: Sequence[float] | None = None) -> Patch:
    """The weighted sum of patches."""
    box = hull([patch.box for patch in patches])
    values = torch.zeros(sizes(box))
    for patch, weight in zip(patches, weights or [1] * len(patches), strict=True):
        if patch.values.numel():
            values[relative(patch.box, box)].add_(patch.values, alpha=weight)
    return Patch(box, values)


def _trim(probability: torch.Tensor, index: int, window: Box, scan: Scan) -> Patch:
    inner = grow(bounding_box((probability > FAINT).numpy()), (1, 1), sizes(window))
    box = intersect(shifted(inner, window), whole(scan.grid.shape[1:]))
    return Patch((slice(index, index + 1), *box), probability[None, *relative(box, window)].half())
