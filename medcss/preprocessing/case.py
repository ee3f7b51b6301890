"""A case on a step's grid: cropped to the body, resampled and normalised. It lives in memory only."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import torch

from medcss.errors import DataError
from medcss.io.boxes import Box, bounding_box, grow, intersect, relative, sizes, whole
from medcss.io.volume import Labels, Mask, Volume
from medcss.preprocessing.grid import Axes, CroppedArray, Grid, world_axes
from medcss.preprocessing.intensity import AIR_HU, channels_for, find_body, normalise
from medcss.preprocessing.outline import Outline, plane_axes
from medcss.preprocessing.plan import Preprocessing

CONTEXT = (-6, -4, -2, -1, 0, 1, 2, 4, 6)
"""The neighbouring slices that a network sees as channels."""
POSITIONS = 2
"""After them come two channels of position: how far right, and how far forward, of the body's middle. A view with
`height` has a third."""
POSITION_MM = 100.0
MARGIN_PIXELS = 4
MAX_VOXELS = 1 << 29
LEAST_KNOWN = 0.1
"""A voxel counts as labelled from this share on. Resampling spreads a drawn slice over thicker ones."""


def input_channels(view: Preprocessing) -> int:
    return view.channels * len(CONTEXT) + POSITIONS + view.height


def own_slice_channels(view: Preprocessing) -> tuple[int, ...]:
    """The inputs that show the slice itself, and none of its neighbours."""
    return tuple(CONTEXT.index(0) + len(CONTEXT) * channel for channel in range(view.channels))


def colour_channels(view: Preprocessing) -> tuple[int, ...]:
    """The three inputs that stand in for the encoder's red, green and blue."""
    own = own_slice_channels(view)
    if view.channels == 1:
        return (own[0] - 1, own[0], own[0] + 1)
    return tuple(own[colour % view.channels] for colour in range(3))


@dataclass(frozen=True, eq=False)
class PreprocessedCase:
    grid: Grid
    image: torch.Tensor
    """(channel, slice, row, column), in half precision."""
    outside: torch.Tensor
    """Each channel's value beyond the crop."""
    positions: tuple[torch.Tensor, ...]
    outline: Outline
    targets: Mapping[str, CroppedArray] = field(default_factory=dict)
    """The share of each voxel that a structure fills. A structure that is not here is unknown, not absent."""
    ignored: CroppedArray | None = None
    skipped: Mapping[str, CroppedArray] = field(default_factory=dict)
    """The share of each voxel on which nobody drew a structure. Its target there is only interpolated."""
    is_turned: bool = False
    """If so, its rows are the original slices, and the body goes on beyond them: inputs repeat the first and the
    last there, and labels are ignored."""

    @classmethod
    def of(cls, image: Volume, view: Preprocessing) -> Self:
        image = channels_for(view, image)
        axes = Axes.of(image, view.slice_axis)
        bodies = [find_body(axes.apply(c), hounsfield=n in view.hounsfield) for n, c in enumerate(image.array)]
        tissue = reduce(np.logical_or, bodies)
        margins = tuple(math.ceil(MARGIN_PIXELS * view.pixel_mm / image.spacing[a]) for a in axes.order)
        crop = grow(bounding_box(tissue), margins, tissue.shape)
        grid = Grid.of(image, axes, crop, view)
        if math.prod(grid.shape) > MAX_VOXELS:
            raise DataError(f"at {view.pixel_mm} mm the scan would have {grid.shape} voxels. Check its spacing.")
        body = torch.from_numpy(grid.forward_nearest(tissue[crop]))
        channels = torch.empty(view.channels, *grid.shape, dtype=torch.float16)
        for n, channel in enumerate(image.array):
            if n in view.hounsfield:  # Its scale is fixed, so the whole scan need never be held in floats.
                for slab in grid.forward_in_slabs(channel, floor=AIR_HU):
                    channels[n][slab.box] = normalise(slab.values, body, hounsfield=True)
            else:
                channels[n] = normalise(grid.forward(whole(image.shape), channel).values, body, hounsfield=False)
        positions = _positions(body, grid.spacing, view.slice_axis)
        if view.height:
            positions += (_height(body, grid.spacing, view.slice_axis),)
        return cls(grid, channels, channels.amin((1, 2, 3)), positions, Outline.of(body.numpy()))

    def with_labels(self, labels: Labels) -> Self:
        def enter(mask: Mask) -> CroppedArray:
            patch = self.grid.forward(mask.box, mask.inside)
            return CroppedArray(patch.box, patch.values.half())

        return replace(
            self,
            targets={name: enter(mask) for name, mask in labels.masks.items()},
            ignored=enter(labels.ignored) if labels.ignored else None,
            skipped={name: self.grid.forward_slices(s.axis, s.unlabelled) for name, s in labels.skipped.items()},
        )

    def only(self, names: Sequence[str]) -> Self:
        """With the labels of these structures alone."""
        targets, skipped = ({n: own[n] for n in names if n in own} for own in (self.targets, self.skipped))
        return replace(self, targets=targets, skipped=skipped)

    def turned(self, plane: int) -> Self:
        """The same voxels, sliced across another axis. `grid` still describes the scan before it was turned."""
        return self._planes[plane]

    @cached_property
    def _planes(self) -> tuple[Self, ...]:
        """Training asks for one with every patch, and turning many structures would take longer than cutting it."""
        return tuple(map(self._turn, range(3)))

    def _turn(self, plane: int) -> Self:
        axes = plane_axes(plane)
        return replace(
            self,
            image=self.image.movedim(1 + plane, 1),
            positions=tuple(position.permute(axes) for position in self.positions),
            outline=self.outline.turned(plane),
            targets={name: target.permuted(axes) for name, target in self.targets.items()},
            ignored=self.ignored and self.ignored.permuted(axes),
            skipped={name: skipped.permuted(axes) for name, skipped in self.skipped.items()},
            is_turned=plane > 0,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.image.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.image.nbytes + sum(patch.values.nbytes for patch in self.targets.values())

    @property
    def is_scribbled(self) -> bool:
        """Whether most of what lies in the structures' boxes is ignored."""
        if self.ignored is None:
            return False
        boxes = [target.box for target in self.targets.values() if target.values.numel()]
        ignored = sum(float(self.ignored.cropped(box).values.sum(dtype=torch.float32)) for box in boxes)
        return ignored > sum(math.prod(sizes(box)) for box in boxes) / 2

    def shows(self, name: str) -> bool:
        """Whether a structure is labelled, and on the body."""
        if name not in self.targets or not self.targets[name].values.numel():
            return False
        target = self.targets[name]
        slices, rows, columns = target.box
        on_body = self.outline.rows[slices, rows, None] & self.outline.columns[slices, None, columns]
        return bool((on_body & (target.values.numpy() > 0)).any())

    def inputs(self, slices: Sequence[int], window: Box) -> torch.Tensor:
        """(slice, input channel, row, column). The window may reach beyond the scan."""
        inputs = np.empty(
            (len(slices), len(self.image) * len(CONTEXT) + len(self.positions), *sizes(window)), np.float16
        )
        for index, target in zip(slices, inputs, strict=True):
            self.copy_inputs(index, window, CONTEXT, target)
        return torch.from_numpy(inputs).float()

    def labels(self, names: Sequence[str], index: int, window: Box) -> torch.Tensor:
        """(structure + 1, row, column) for one slice. The last channel marks the ignored voxels."""
        labels = np.empty((len(names) + 1, *sizes(window)), np.float16)
        self.copy_labels(names, index, window, labels)
        return torch.from_numpy(labels).float()

    # These two run for every patch. On arrays this small, NumPy's calls are several times as quick as torch's.

    def copy_inputs(self, index: int, window: Box, offsets: Sequence[int], target: np.ndarray) -> None:
        shared = intersect(window, whole(self.shape[1:]))
        inside = relative(shared, window)
        context = [min(max(index + offset, 0), self.shape[0] - 1) for offset in offsets]
        for n, (channel, outside) in enumerate(zip(self.image.numpy(), self.outside.numpy(), strict=True)):
            slices = target[n * len(offsets) : (n + 1) * len(offsets)]
            slices[:] = outside
            slices[:, *inside] = channel[context, *shared]
        places = target[-len(self.positions) :]
        places[:] = 0
        for position, part in zip(self.positions, places, strict=True):
            part[inside] = position.numpy()[index][shared]
        if self.is_turned:
            first, last = inside[0].start, inside[0].stop - 1
            target[:, :first], target[:, last:] = target[:, first, None], target[:, last, None]

    def copy_labels(self, names: Sequence[str], index: int, window: Box, target: np.ndarray) -> None:
        copy_sections([*map(self.targets.get, names), self.ignored], index, window, target)
        if self.is_turned:
            target[-1, : max(-window[0].start, 0)] = target[-1, self.shape[1] - window[0].start :] = 1


def copy_sections(patches: Sequence[CroppedArray | None], index: int, window: Box, target: np.ndarray) -> None:
    """Fill each layer of `target` with one patch's values in a window of slice `index`."""
    box = (slice(index, index + 1), *window)
    target[:] = 0
    for patch, layer in zip(patches, target[:, None], strict=True):
        if patch is None or not patch.box[0].start <= index < patch.box[0].stop:
            continue
        if all(sizes(shared := intersect(box, patch.box))):
            layer[relative(shared, box)] = patch.values.numpy()[relative(shared, patch.box)]


def _positions(body: torch.Tensor, spacing: tuple[float, ...], slice_axis: int) -> tuple[torch.Tensor, ...]:
    """Offsets from the body's centroid at each height, which do not depend on how far up or down the scan reaches."""
    right, front, _ = (world_axes(slice_axis).index(axis) for axis in range(3))
    positions = []
    for along, across in ((right, front), (front, right)):
        shape = [-1 if axis == along else 1 for axis in range(3)]
        mm = (torch.arange(body.shape[along]) * spacing[along]).view(shape)
        mass = _mass(body, (across,))
        middle = (mass * mm).sum(along, keepdim=True) / mass.sum(along, keepdim=True)
        positions.append(((mm - middle) / POSITION_MM).half().expand(body.shape))
    return tuple(positions)


def _height(body: torch.Tensor, spacing: tuple[float, ...], slice_axis: int) -> torch.Tensor:
    """The offset from the whole body's centroid. It means the same in two scans only if both enclose the body."""
    up = world_axes(slice_axis).index(2)
    mass = _mass(body, tuple({0, 1, 2} - {up}))
    mm = (torch.arange(body.shape[up]) * spacing[up]).view(mass.shape)
    return ((mm - (mass * mm).sum() / mass.sum()) / POSITION_MM).half().expand(body.shape)


def _mass(body: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """The voxels along some axes. It is contiguous, so that not even rounding depends on the file's order of axes."""
    return torch.from_numpy(np.count_nonzero(body.numpy(), axis=axes, keepdims=True)).contiguous() + 1e-3
