"""Slice-wise inference: scan every few slices whole, then refine in windows around what was found."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from medcss.inference.member import Screen
from medcss.inference.postprocessing import join
from medcss.inference.pruning import main_clusters
from medcss.inference.windows import chunks, padded, window_of, windows_around
from medcss.io.boxes import Box, bounding_box, grow, hull, intersect, relative, shifted, sizes, whole
from medcss.models.device import Hardware
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.grid import CroppedArray
from medcss.preprocessing.outline import plane_axes
from medcss.preprocessing.plan import FEWEST_SLICES, STRIDES, Preprocessing

FAINT = 0.1
"""A probability below this makes no candidate."""
DOUBT_SLICES = 2
"""The other planes are predicted this far beyond what the first one found."""
SCREENED_FROM = 1 << 20
"""In a scan of so many cells, a close look may take far longer than asking whether the search saw anything familiar."""

Stages = list[torch.Tensor]
Finish = Callable[[CroppedArray], CroppedArray]
Pieces = dict[str, list[CroppedArray]]
"""For each structure, its probabilities in each slice that has a candidate."""


@dataclass(frozen=True, eq=False)
class SlicePredictor:
    """What turns slices, and the encoder's features of them, into (slice, structure, row, column) probabilities."""

    names: Sequence[str]
    predict: Callable[[torch.Tensor, Stages], torch.Tensor]
    stride: int
    """It searches one slice in so many."""
    planes: int = 1
    organs: bool = False
    """Whether each structure is one piece in a fixed place."""
    context_cells: int = 16
    """The margin of a window around a candidate. A network has learned from patches, and needs little."""
    finish: Mapping[str, Finish] = field(default_factory=dict)
    """With one plane: what becomes of a structure's probabilities once those of all slices are known."""


@dataclass(frozen=True, eq=False)
class PlaneProbabilities:
    """One structure's pieces in each plane. They are joined on demand, since a stray piece makes their box large."""

    planes: Sequence[Sequence[CroppedArray]]
    passed_over: int = 0
    finish: Finish | None = None

    def probability(self) -> CroppedArray:
        """The mean of the planes. Where two windows of one plane overlap, the surer counts."""
        planes = [_maximum(pieces) for pieces in self.planes]
        mean = join(planes, [1 / len(planes)] * len(planes))
        return self.finish(mean) if self.finish else mean


@dataclass(frozen=True)
class SliceInferer:
    """Runs predictors that share an encoder, which then sees each scanned slice once."""

    view: Preprocessing
    encode: Callable[[torch.Tensor, Preprocessing], Stages]
    hardware: Hardware

    def __call__(
        self, case: PreprocessedCase, models: Sequence[SlicePredictor], screen: Screen | None = None
    ) -> list[dict[str, PlaneProbabilities]]:
        search = SliceSearch(case, self.view.zoom, lambda images: self.encode(images, self.view), self.hardware)
        return search.predict(models, screen)


@dataclass(frozen=True, eq=False)
class SliceSearch:
    """The inference on one case."""

    case: PreprocessedCase
    zoom: int
    encode: Callable[[torch.Tensor], Stages]
    hardware: Hardware

    @torch.no_grad()
    def predict(
        self, predictors: Sequence[SlicePredictor], screen: Screen | None = None
    ) -> list[dict[str, PlaneProbabilities]]:
        """Each predictor's probabilities. In a large scan, organs pass the `screen` before they get a close look."""
        large = math.prod(self.case.shape) * self.zoom**2 / 4 >= SCREENED_FROM
        return [
            self._screened(predictor, found, screen)
            if screen and large and predictor.organs
            else self._complete(predictor, found)
            for predictor, found in self._search(predictors).items()
        ]

    def _screened(self, predictor: SlicePredictor, found: Pieces, screen: Screen) -> dict[str, PlaneProbabilities]:
        """The strays of a familiar organ get no close look. If all that the search saw is foreign, nothing does."""
        stride = predictor.stride
        located = [name for name in found if screen(predictor, name, self._rough(found[name], stride, located=True))]
        if not located:
            rough = {name: self._rough(found[name], stride, located=False) for name in found}
            if {screen(predictor, name, rough[name]) for name in rough} - {None} == {False}:
                return rough
        return self._complete(predictor, found, located)

    def _rough(self, pieces: Sequence[CroppedArray], stride: int, *, located: bool) -> PlaneProbabilities:
        """An organ's main clusters, in which each searched slice stands in for those around it."""
        slabs = []
        for piece in main_clusters(pieces, self.case, stride, FAINT, located=located):
            first = piece.box[0].start - stride // 2
            box = intersect((slice(first, first + stride), *piece.box[1:]), whole(self.case.shape))
            slabs.append(CroppedArray(box, piece.values.expand(sizes(box))))
        return PlaneProbabilities([slabs])

    def _search(self, predictors: Sequence[SlicePredictor]) -> dict[SlicePredictor, Pieces]:
        """Slices are batched by the scan alone, so that not even rounding depends on the other predictors."""
        candidates: dict[SlicePredictor, Pieces] = {
            predictor: {name: [] for name in predictor.names} for predictor in predictors
        }
        done: set[int] = set()
        for stride in sorted(STRIDES, reverse=True):
            wanting = [predictor for predictor in predictors if predictor.stride <= stride]
            further = sorted(self._searched(stride) - done)
            for slices in chunks(further if wanting else [], self.case.shape[1:], self.zoom):
                if window := window_of(self.case, slices, self.zoom):
                    for predictor, pieces in zip(wanting, self._predict_window(slices, window, wanting), strict=True):
                        for name in predictor.names:
                            candidates[predictor][name] += pieces[name]
            done.update(further)
        return candidates

    def _searched(self, stride: int) -> set[int]:
        """A structure that the scan's edge cuts short may be thinner than the stride, so both ends are among them."""
        return {*range(0, self.case.shape[0], stride), self.case.shape[0] - 1}

    def _complete(
        self, predictor: SlicePredictor, found: Pieces, located: Collection[str] = ()
    ) -> dict[str, PlaneProbabilities]:
        """Predict the gaps beside the candidates, then the other planes: no slice shows how far a structure goes."""
        candidates = self._candidates(predictor, found, located)
        gaps = self._around(predictor, candidates, predictor.stride - 1, whole_slices=self._searched(predictor.stride))
        planes = [{name: found[name] + gaps[name] for name in found}]
        if predictor.planes == 1 or self.case.shape[0] < FEWEST_SLICES:
            return {name: PlaneProbabilities([planes[0][name]], finish=predictor.finish.get(name)) for name in found}
        candidates = self._candidates(predictor, planes[0], located)
        for plane in range(1, predictor.planes):
            axes, across = plane_axes(plane), replace(self, case=self.case.turned(plane))
            turned = across._around(predictor, candidates.transpose(axes), DOUBT_SLICES, whole_slices=set())
            planes.append({name: [p.permuted(np.argsort(axes).tolist()) for p in turned[name]] for name in turned})
        passed_over = {
            name: sum(np.count_nonzero((piece.values > 0.5).numpy() & ~candidates[piece.box]) for piece in pieces)
            for name, pieces in planes[0].items()
        }
        # Beyond this area the first plane is outvoted, and its specks would only make the boxes large.
        others = [piece.box for plane in planes[1:] for pieces in plane.values() for piece in pieces]
        area = grow(hull([bounding_box(candidates), *others]), (1, 1, 1), self.case.shape)
        planes[0] = {name: _within(area, pieces) for name, pieces in planes[0].items()}
        return {name: PlaneProbabilities([pieces[name] for pieces in planes], int(passed_over[name])) for name in found}

    def _candidates(self, predictor: SlicePredictor, found: Pieces, located: Collection[str]) -> np.ndarray:
        """The organs that are `located` are surely among their largest clusters."""
        candidates = np.zeros(self.case.shape, bool)
        for name, pieces in found.items():
            if predictor.organs and pieces:
                pieces = main_clusters(pieces, self.case, predictor.stride, FAINT, located=name in located)
            for piece in pieces:
                candidates[piece.box] |= (piece.values > FAINT).numpy()
        return candidates

    def _around(self, predictor: SlicePredictor, candidates: np.ndarray, reach: int, whole_slices: set[int]) -> Pieces:
        """The pieces within `reach` slices of a candidate. `whole_slices` have been predicted whole."""
        found: Pieces = {name: [] for name in predictor.names}
        for near, close in windows_around(candidates, reach, predictor.context_cells * 2 // self.zoom):
            for slices in chunks([z for z in near if z not in whole_slices], sizes(close), self.zoom):
                if not (body := window_of(self.case, slices, self.zoom)):
                    continue
                window = padded(close, self.zoom) if math.prod(sizes(close)) < math.prod(sizes(body)) else body
                (pieces,) = self._predict_window(slices, window, [predictor])
                if any(_is_cut(piece, window, body) for piece in itertools.chain(*pieces.values())):
                    (pieces,) = self._predict_window(slices, window := body, [predictor])
                if window == body:
                    whole_slices.update(slices)
                for name in found:
                    found[name] += pieces[name]
        return found

    def _predict_window(self, slices: list[int], window: Box, predictors: Sequence[SlicePredictor]) -> list[Pieces]:
        images, found = self.case.inputs(slices, window).to(self.hardware.device), []
        with self.hardware.autocast():
            stages = self.encode(images)
            for predictor in predictors:
                probabilities = predictor.predict(images, stages).contiguous().cpu()
                pieces: Pieces = {name: [] for name in predictor.names}
                for n, k in (probabilities.amax((2, 3)) > FAINT).nonzero().tolist():
                    pieces[predictor.names[k]].append(_trim(probabilities[n, k], slices[n], window, self.case))
                found.append(pieces)
        return found


def _is_cut(piece: CroppedArray, window: Box, body: Box) -> bool:
    """Whether the structure surely goes on beyond a side of the window, where there is more of the body."""
    sure = shifted(bounding_box(piece.values[0].numpy() > 0.5), piece.box[1:])
    sides = zip(sure, window, body, strict=True)
    return all(sizes(sure)) and any(b.start < w.start == s.start or s.stop == w.stop < b.stop for s, w, b in sides)


def _trim(probability: torch.Tensor, index: int, window: Box, case: PreprocessedCase) -> CroppedArray:
    inner = grow(bounding_box((probability > FAINT).numpy()), (1, 1), sizes(window))
    box = intersect(shifted(inner, window), whole(case.shape[1:]))
    return CroppedArray((slice(index, index + 1), *box), probability[None, *relative(box, window)].half())


def _within(area: Box, pieces: Sequence[CroppedArray]) -> list[CroppedArray]:
    return [part for part in (piece.cropped(area) for piece in pieces) if part.values.numel()]


def _maximum(pieces: Sequence[CroppedArray]) -> CroppedArray:
    box = hull([piece.box for piece in pieces])
    values = torch.zeros(sizes(box), dtype=torch.float16)
    for piece in (piece for piece in pieces if piece.values.numel()):
        values[relative(piece.box, box)].clamp_min_(piece.values)
    return CroppedArray(box, values)
