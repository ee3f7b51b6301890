"""The `moments` method: one pass over each scan for its sums, and a reader from their solution."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from medcss.data.plan import View
from medcss.data.points import sample_points, surroundings
from medcss.data.scan import LEAST_KNOWN, Scan
from medcss.engine.backbone import Backbone
from medcss.engine.inference import Reader, Stages
from medcss.engine.windows import chunks, narrowed, window_of
from medcss.memory.moments import TARGETS, Moments
from medcss.models.random_features import LEVELS, SIZE, gram
from medcss.models.resizing import resize

THRESHOLD = 0.58
"""A structure's border, as a share of its own mean score."""
SURELY_NEAR = 0.85
"""Below this score for its surroundings, a structure's score is turned down. One linear model cannot ask for the right
look and the right place at once, but the product of two can."""
SHARPNESS = 10.0
"""How quickly a probability rises, as a score passes the threshold."""
ROWS_AT_ONCE = 1024


@torch.no_grad()
def scan_moments(scan: Scan, names: Sequence[str], view: View, backbone: Backbone) -> Moments:
    """They depend on the scan alone, so merging cohorts equals pooling their patients."""
    features, device = backbone.random_features(view), backbone.hardware.device
    points = sample_points(scan, names, view)
    patches = [p for name in names for p in (scan.targets[name], surroundings(scan.targets[name], scan, view))]
    skipped = [scan.skipped.get(name) for name in names]
    # The structures share their samples, so a slice that any of them was drawn on counts for all.
    undrawn = [patch for patch in skipped if patch] if all(skipped) else []
    scan = replace(scan, targets={str(column): patch for column, patch in enumerate([*patches, *undrawn])})
    levels, targets = [], []
    for slices in chunks(np.unique(points[:, 0]).tolist(), scan.shape[1:], view.zoom):
        if not (body := window_of(scan, slices, view.zoom)):
            continue
        here = points[np.isin(points[:, 0], slices)]
        window = narrowed(body, here[:, 1:], backbone.encoder.reach_cells, view.zoom)
        images = scan.inputs(slices, window).to(device)
        maps = features.maps(_on_cells(images, view), backbone.encode(images, view))
        labels = _on_cells(torch.stack([scan.labels([*scan.targets], index, window) for index in slices]), view)
        local = here - [0, window[0].start, window[1].start]
        local = np.column_stack([np.searchsorted(slices, local[:, 0]), local[:, 1:] * view.zoom // 2])
        cells = torch.from_numpy(local[((local >= 0) & (local < labels[:, 0].shape)).all(1)])
        values = labels.movedim(1, -1)[*cells.T]
        unknown = values[:, -1].maximum(values[:, len(patches) : -1].amin(1)) if undrawn else values[:, -1]
        if (valid := unknown < 1 - LEAST_KNOWN).any():
            levels.append(features.at(maps, cells[valid].to(device)))
            targets.append(values[valid, : len(patches)].to(device))
    phi = torch.cat(levels) if levels else torch.zeros(1, SIZE, device=device)
    y = torch.cat(targets) if targets else torch.zeros(1, len(patches), device=device)
    sums = Moments.of(names, gram(phi).cpu().numpy(), (y.T @ phi.float()).T.cpu().numpy())
    return Moments(sums.structures, sums.gram.astype(np.float32) / LEVELS**2, sums.targets / LEVELS)


def moments_reader(moments: Moments, view: View, backbone: Backbone, stride: int) -> Reader:
    features = backbone.random_features(view)
    solution = np.pad(moments.solve(), ((0, SIZE - len(moments.targets)), (0, 0)))  # A leading block of G will do.
    weights = torch.from_numpy(solution / LEVELS).to(backbone.hardware.device, torch.float32)

    def read(images: torch.Tensor, stages: Stages) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            maps = features.maps(_on_cells(images, view), stages)
            scores = images.new_zeros(*maps.shape, len(moments.structures))

            def fill(wanted: torch.Tensor) -> None:
                for points in wanted.nonzero().split(ROWS_AT_ONCE) if wanted.any() else ():
                    inside, near = (features.at(maps, points).float() @ weights).unflatten(1, (-1, TARGETS)).unbind(2)
                    scores[*points.T] = inside * (near / SURELY_NEAR).clamp(0, 1)

            # Every other row and column first, and then the cells between those that show something.
            lattice = torch.zeros_like(scores[..., 0], dtype=torch.bool)
            lattice[:, :: min(stride, 2), :: min(stride, 2)] = True
            fill(lattice)
            fill((functional.max_pool2d(scores.amax(-1), 3, 1, 1) > THRESHOLD / 2) & ~lattice)
            return (SHARPNESS * (resize(scores.movedim(-1, 1), images.shape[2:]) - THRESHOLD)).sigmoid()

    return Reader(moments.structures, read, stride, context_cells=backbone.encoder.reach_cells)


def _on_cells(maps: torch.Tensor, view: View) -> torch.Tensor:
    return maps if view.zoom == 2 else functional.avg_pool2d(maps, 2)
