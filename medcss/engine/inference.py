"""From a scan to each structure's probabilities: a search of some whole slices, then a close look around each sign."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from medcss.data.grid import Patch
from medcss.data.outline import plane_axes
from medcss.data.plan import FEWEST_SLICES, STRIDES, Plan
from medcss.data.scan import Scan, colour_channels, input_channels
from medcss.engine.windows import chunks, padded, window_of, windows_around
from medcss.io.boxes import Box, bounding_box, grow, hull, intersect, relative, shifted, sizes, whole
from medcss.models.device import Hardware
from medcss.models.network import Inputs

FAINT = 0.1
"""A probability below this is no sign of a structure."""
DOUBT_SLICES = 2
"""The other planes are read this far beyond what the first one found."""

Stages = list[torch.Tensor]
Pieces = dict[str, list[Patch]]
"""For each structure, its probabilities in each slice that shows a sign of it."""


@dataclass(frozen=True, eq=False)
class Reader:
    """What turns slices, and the encoder's features of them, into (slice, structure, row, column) probabilities."""

    names: Sequence[str]
    read: Callable[[torch.Tensor, Stages], torch.Tensor]
    stride: int
    """It searches one slice in so many."""
    planes: int = 1
    context_cells: int = 16
    """What a close look takes in around a sign. A network has learned from patches, and needs little."""


@dataclass(frozen=True, eq=False)
class Evidence:
    """One structure's pieces in each plane. They are joined on demand, since a stray piece makes their box large."""

    planes: Sequence[Sequence[Patch]]

    def probability(self) -> Patch:
        """The mean of the planes. Where two windows of one plane overlap, the surer counts."""
        total = Patch(box := hull([piece.box for piece in itertools.chain(*self.planes)]), torch.zeros(sizes(box)))
        for pieces in self.planes:
            plane = torch.zeros(sizes(box), dtype=torch.float16)
            for piece in (piece for piece in pieces if piece.values.numel()):
                plane[relative(piece.box, box)].clamp_min_(piece.values)
            total.values.add_(plane, alpha=1 / len(self.planes))
        return total


def network_inputs(plan: Plan) -> Inputs:
    return Inputs(input_channels(plan.view), colour_channels(plan.view), plan.view.zoom, plan.patch)


@dataclass(frozen=True, eq=False)
class Pass:
    """One scan, before the readers that share an encoder."""

    scan: Scan
    zoom: int
    encode: Callable[[torch.Tensor], Stages]
    hardware: Hardware

    @torch.no_grad()
    def read(self, readers: Sequence[Reader]) -> list[dict[str, Evidence]]:
        return [self._complete(reader, signs) for reader, signs in self._search(readers).items()]

    def _search(self, readers: Sequence[Reader]) -> dict[Reader, Pieces]:
        """Which slices are encoded together depends on the scan alone, so not even rounding tells of other readers."""
        signs: dict[Reader, Pieces] = {reader: {name: [] for name in reader.names} for reader in readers}
        done: set[int] = set()
        for stride in sorted(STRIDES, reverse=True):
            wanting = [reader for reader in readers if reader.stride <= stride]
            further = sorted(self._searched(stride) - done)
            for slices in chunks(further if wanting else [], self.scan.shape[1:], self.zoom):
                if window := window_of(self.scan, slices, self.zoom):
                    for reader, pieces in zip(wanting, self._look(slices, window, wanting), strict=True):
                        for name in reader.names:
                            signs[reader][name] += pieces[name]
            done.update(further)
        return signs

    def _searched(self, stride: int) -> set[int]:
        """A structure that the scan's edge cuts short may be thinner than the stride, so both ends are among them."""
        return {*range(0, self.scan.shape[0], stride), self.scan.shape[0] - 1}

    def _complete(self, reader: Reader, found: Pieces) -> dict[str, Evidence]:
        """Read the gaps beside the signs, and then the other planes: no slice shows how far a structure goes on."""
        gaps = self._around(reader, self._signs(found), reader.stride - 1, read=self._searched(reader.stride))
        planes = [{name: found[name] + gaps[name] for name in found}]
        if reader.planes == 1 or self.scan.shape[0] < FEWEST_SLICES:
            return {name: Evidence([pieces]) for name, pieces in planes[0].items()}
        signs = self._signs(planes[0])
        for plane in range(1, reader.planes):
            axes, across = plane_axes(plane), replace(self, scan=self.scan.turned(plane))
            turned = across._around(reader, signs.transpose(axes), DOUBT_SLICES, read=set())
            planes.append({name: [p.permuted(np.argsort(axes).tolist()) for p in turned[name]] for name in turned})
        return {name: Evidence([pieces[name] for pieces in planes]) for name in found}

    def _signs(self, found: Pieces) -> np.ndarray:
        signs = np.zeros(self.scan.shape, bool)
        for piece in itertools.chain(*found.values()):
            signs[piece.box] |= (piece.values > FAINT).numpy()
        return signs

    def _around(self, reader: Reader, signs: np.ndarray, reach: int, read: set[int]) -> Pieces:
        """The pieces within `reach` slices of a sign. `read` holds the slices that have been read whole."""
        found: Pieces = {name: [] for name in reader.names}
        for near, close in windows_around(signs, reach, reader.context_cells * 2 // self.zoom):
            for slices in chunks([z for z in near if z not in read], sizes(close), self.zoom):
                if not (body := window_of(self.scan, slices, self.zoom)):
                    continue
                window = padded(close, self.zoom) if math.prod(sizes(close)) < math.prod(sizes(body)) else body
                (pieces,) = self._look(slices, window, [reader])
                if any(_is_cut(piece, window, body) for piece in itertools.chain(*pieces.values())):
                    (pieces,) = self._look(slices, window := body, [reader])
                if window == body:
                    read.update(slices)
                for name in found:
                    found[name] += pieces[name]
        return found

    def _look(self, slices: list[int], window: Box, readers: Sequence[Reader]) -> list[Pieces]:
        images, found = self.scan.inputs(slices, window).to(self.hardware.device), []
        with self.hardware.autocast():
            stages = self.encode(images)
            for reader in readers:
                probabilities = reader.read(images, stages).contiguous().cpu()
                pieces: Pieces = {name: [] for name in reader.names}
                for n, k in (probabilities.amax((2, 3)) > FAINT).nonzero().tolist():
                    pieces[reader.names[k]].append(_trim(probabilities[n, k], slices[n], window, self.scan))
                found.append(pieces)
        return found


def _is_cut(piece: Patch, window: Box, body: Box) -> bool:
    """Whether the structure surely goes on beyond a side of the window, where there is more of the body."""
    sure = shifted(bounding_box(piece.values[0].numpy() > 0.5), piece.box[1:])
    sides = zip(sure, window, body, strict=True)
    return all(sizes(sure)) and any(b.start < w.start == s.start or s.stop == w.stop < b.stop for s, w, b in sides)


def _trim(probability: torch.Tensor, index: int, window: Box, scan: Scan) -> Patch:
    inner = grow(bounding_box((probability > FAINT).numpy()), (1, 1), sizes(window))
    box = intersect(shifted(inner, window), whole(scan.shape[1:]))
    return Patch((slice(index, index + 1), *box), probability[None, *relative(box, window)].half())
