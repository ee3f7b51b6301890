"""The plot of a score over the steps, and the sheet of predictions on photographs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from medcss.io.atomic import atomic_path
from medcss.protocols.layouts import VOID
from medcss.protocols.results import Results

ACROSS = 3
HUE_STEP = 0.618
"""The golden ratio keeps any run of classes well apart on the colour wheel."""
LEGEND_ENTRIES = 40
LINES = {"all": "#222222", "old": "#1f77b4", "new": "#e07b00"}


def draw_curve(results: Results, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for group, colour in LINES.items():
        scores = [getattr(getattr(step, results.metric), group) for step in results.steps]
        axes.plot(np.array(scores, float), "o-", color=colour, label=f"{group} classes", clip_on=False)
    axes.set(xticks=range(len(results.steps)), xlabel="step", ylim=(0, 100), ylabel=f"{results.metric_name} (%)")
    axes.set_title(f"{results.title} on {results.task}", wrap=True, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    _save(figure, path)


def draw_photos(rows: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]], names: Sequence[str], path: Path) -> None:
    """Each (image, truth, prediction) as a pair of tiles."""
    values = np.arange(VOID + 1)
    colours = hsv_to_rgb(
        np.column_stack([values * HUE_STEP % 1, 1 - 0.45 * (values % 2), 1 - 0.35 * (values % 3 == 0)])
    )
    colours[0], colours[VOID] = 0, 1
    height = -(-len(rows) // ACROSS)
    figure = Figure(figsize=(4.6 * ACROSS, 2.1 * height + 0.8), layout="constrained")
    for index, (image, *labels) in enumerate(rows):
        for side, (title, label) in enumerate(zip(("truth", "prediction"), labels, strict=True)):
            axes = figure.add_subplot(height, 2 * ACROSS, 2 * index + side + 1)
            axes.imshow(0.4 * image.mean(2, keepdims=True) / 255 + 0.6 * colours[label])
            axes.set_title(title, fontsize=9)
            axes.set_axis_off()
    areas = np.bincount(np.concatenate([label.ravel() for _, *labels in rows for label in labels]))[1 : len(names)]
    largest = sorted(1 + index for index in np.argsort(-areas)[:LEGEND_ENTRIES] if areas[index])
    handles = [Patch(color=colours[value], label=names[value]) for value in largest]
    figure.legend(handles=handles, loc="outside lower center", ncols=10, frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_path(path) as draft:
        figure.savefig(draft, format="png", dpi=110)
