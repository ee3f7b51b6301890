"""The `moments` method: one pass over each scan for its sums, and a reader from their solution."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from medcss.data.grid import Patch, grow, relative, sizes
from medcss.data.plan import View
from medcss.data.scan import Scan
from medcss.engine.backbone import Backbone
from medcss.engine.inference import Reader, Stages, chunks, window_of
from medcss.io.names import fold
from medcss.memory.moments import Moments
from medcss.models.deeplab import resize
from medcss.models.random_features import LEVELS, SIZE, gram

NEAR_CELLS, AROUND_CELLS = 2, 6
NEAR_SAMPLES, AROUND_SAMPLES, FAR_SAMPLES = 4000, 1200, 1200
"""Samples a scan: in or near the structures, in a shell around that, and anywhere on the body. They are not weighted
back, which is what balances a structure against its background."""
NEAR_SLICES, FAR_SLICES = 24, 8
SHARPNESS = 6.0
"""How quickly a probability rises, as a score passes its threshold."""
ROWS_AT_ONCE = 1024


@torch.no_grad()
def scan_moments(scan: Scan, names: Sequence[str], view: View, backbone: Backbone) -> Moments:
    """They depend on the scan alone, so merging cohorts equals pooling their patients."""
    features, device = backbone.random_features(view), backbone.hardware.device
    points = _sample(scan, names, view)
    levels, targets = [], []
    for slices in chunks(np.unique(points[:, 0]).tolist(), scan, view.zoom):
        if not (window := window_of(scan, slices, view.zoom)):
            continue
        images = scan.inputs(slices, window).to(device)
        maps = features.maps(_on_cells(images, view), backbone.encode(images, view))
        labels = _on_cells(torch.stack([scan.labels(names, index, window) for index in slices]), view)
        local = points[np.isin(points[:, 0], slices)] - [0, window[0].start, window[1].start]
        local = np.column_stack([np.searchsorted(slices, local[:, 0]), local[:, 1:] * view.zoom // 2])
        cells = torch.from_numpy(local[((local >= 0) & (local < labels[:, 0].shape)).all(1)])
        values = labels.movedim(1, -1)[*cells.T]
        if (valid := values[:, -1] < 0.5).any():
            levels.append(features.at(maps, cells[valid].to(device)))
            targets.append(values[valid, :-1].to(device))
    phi = torch.cat(levels) if levels else torch.zeros(1, SIZE, device=device)
    y = torch.cat(targets) if targets else torch.zeros(1, len(names), device=device)
    sums = Moments.of(names, gram(phi).cpu().numpy(), (y.T @ phi.float()).T.cpu().numpy())
    return Moments(sums.structures, sums.gram.astype(np.float32) / LEVELS**2, sums.targets / LEVELS)


def moments_reader(moments: Moments, view: View, backbone: Backbone, *, sparse_search: bool) -> Reader:
    features = backbone.random_features(view)
    weights, thresholds = moments.solve()
    relative_weights = torch.from_numpy(weights / LEVELS / thresholds).to(backbone.hardware.device, torch.float32)

    def read(images: torch.Tensor, stages: Stages) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            maps = features.maps(_on_cells(images, view), stages)
            scores = images.new_zeros(*maps[0].shape[:3], len(moments.structures))

            def fill(wanted: torch.Tensor) -> None:
                for points in wanted.nonzero().split(ROWS_AT_ONCE) if wanted.any() else ():
                    scores[*points.T] = features.at(maps, points).float() @ relative_weights

            # Every other row and column first, and then the cells between those that show something.
            lattice = torch.zeros_like(scores[..., 0], dtype=torch.bool)
            lattice[:, :: 1 + sparse_search, :: 1 + sparse_search] = True
            fill(lattice)
            fill((functional.max_pool2d(scores.amax(-1), 3, 1, 1) > 0.5) & ~lattice)
            return (SHARPNESS * (resize(scores.movedim(-1, 1), images.shape[2:]) - 1)).sigmoid()

    return Reader(moments.structures, read, sparse_search)


def _on_cells(maps: torch.Tensor, view: View) -> torch.Tensor:
    return maps if view.zoom == 2 else functional.avg_pool2d(maps, 2)


def _sample(scan: Scan, names: Sequence[str], view: View) -> np.ndarray:
    """(sample, 3) voxel indices, on few enough slices that the encoder's pass is short."""
    # Groups of one step must not share samples: subtracting their sums would leave the few patients who differ.
    random = np.random.RandomState(zlib.crc32("\n".join(sorted(map(fold, names))).encode()))
    samples = []
    for name in sorted(names, key=fold):
        if (target := scan.targets[name]).values.numel():
            samples += _around(target, scan, view, random, share=max(1 / len(names), 0.25))
    filled = np.flatnonzero(scan.body_rows.any(1))
    for index in random.permutation(filled)[:FAR_SLICES]:
        rows, columns = (np.flatnonzero(lines[index]) for lines in (scan.body_rows, scan.body_columns))
        count = FAR_SAMPLES // FAR_SLICES
        samples.append(np.column_stack([[index] * count, random.choice(rows, count), random.choice(columns, count)]))
    return np.concatenate(samples) if samples else np.zeros((0, 3), int)


def _around(target: Patch, scan: Scan, view: View, random: np.random.RandomState, share: float) -> list[np.ndarray]:
    cell = np.array([1, 2 // view.zoom, 2 // view.zoom])
    box = grow(target.box, tuple(AROUND_CELLS * cell), scan.grid.shape)
    inside = np.zeros(sizes(box), bool)
    inside[relative(target.box, box)] = (target.values > target.values.max() / 2).numpy()
    near, around = (ndimage.maximum_filter(inside, 2 * reach * cell + 1) for reach in (NEAR_CELLS, AROUND_CELLS))
    slices = random.permutation(np.flatnonzero(around.any((1, 2))))[:NEAR_SLICES]
    samples = []
    for zone, count in ((near[slices], NEAR_SAMPLES), (around[slices] & ~near[slices], AROUND_SAMPLES)):
        points = np.argwhere(zone)
        points = points[random.permutation(len(points))[: int(share * count)]]
        points[:, 0] = slices[points[:, 0]]
        samples.append(points + [side.start for side in box])
    return samples
