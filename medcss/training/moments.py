"""One pass over a scan, for its share of the moments."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from medcss.inference.windows import chunks, narrowed, window_of
from medcss.memory.moments import Moments
from medcss.models.frozen_encoder import FrozenEncoder
from medcss.models.random_features import LEVELS, SIZE, gram, on_cells
from medcss.preprocessing.case import LEAST_KNOWN, PreprocessedCase
from medcss.preprocessing.plan import Preprocessing
from medcss.training.points import sample_points, surroundings


@torch.no_grad()
def scan_moments(scan: PreprocessedCase, names: Sequence[str], view: Preprocessing, frozen: FrozenEncoder) -> Moments:
    """They depend on the scan alone, so merging cohorts equals pooling their patients."""
    features, device = frozen.random_features(view), frozen.hardware.device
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
        window = narrowed(body, here[:, 1:], frozen.encoder.reach_cells, view.zoom)
        images = scan.inputs(slices, window).to(device)
        maps = features.maps(on_cells(images, view), frozen.encode(images, view))
        labels = on_cells(torch.stack([scan.labels([*scan.targets], index, window) for index in slices]), view)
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
