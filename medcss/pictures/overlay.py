"""Pictures of structures on a scan, as a radiologist would hang it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.io.guards import notice
from medcss.io.style import Style, colour_of
from medcss.io.volume import Mask, Volume
from medcss.pictures.sections import PLANES, Section, cut

BACKGROUND, INK, FAINT_INK = "#101216", "#e8eaee", "#9aa3b2"
PANEL_INCHES, TILE_INCHES, DPI = 4.2, 2.2, 130
MAX_TILES, TILE_PIXELS = 400, 256
MAX_LABEL_CHARACTERS = 32

Colours = Mapping[str, np.ndarray]


def draw_overlay(
    image: Volume,
    masks: Mapping[str, Mask],
    path: Path,
    *,
    styles: Mapping[str, Style] = {},
    values: Mapping[str, int] | None = None,
    title: str = "",
) -> None:
    """Draw the three planes that show the structures best. With `values`, colours are those of the other formats."""
    sections = [cut(image, masks, plane) for plane in PLANES]
    colours = _colours(list(masks), styles, values)
    labels = {name: f"{_short(name)}  {mask.voxels * image.voxel_ml:,.1f} ml" for name, mask in masks.items()}
    aspects = [section.grey.shape[1] / section.grey.shape[0] for section in sections]
    height = min(PANEL_INCHES, 3.4 * PANEL_INCHES / sum(aspects))
    figure = _figure(max(height * sum(aspects), 9), height + 0.3 + 0.4 * bool(title), colours, labels)
    for axes, section in zip(figure.subplots(1, 3, width_ratios=aspects), sections, strict=True):
        _draw(axes, section, colours, section.plane.name)
    if title:
        figure.suptitle(_short(title, 90), color=INK, fontsize=13, parse_math=False)
    _save(figure, path)


@dataclass
class Sheet:
    """One axial tile for each case of a data set, to spot a wrong label at a glance."""

    path: Path
    structures: Sequence[str]
    styles: Mapping[str, Style]
    tiles: dict[str, Section] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.path.suffix.lower() != ".png":
            raise DataError(f"{self.path}: the sheet is a PNG. End the name with .png.")

    def add(self, name: str, image: Volume, masks: Mapping[str, Mask]) -> None:
        if len(self.tiles) < MAX_TILES:
            self.tiles[name] = cut(image, masks, PLANES[0], pixels=TILE_PIXELS, square=True)

    def save(self) -> None:
        if len(self.tiles) == MAX_TILES:
            notice(f"{self.path}: shows the first {MAX_TILES} cases")
        columns = max(4, math.ceil(math.sqrt(1.6 * len(self.tiles))))
        rows = max(1, math.ceil(len(self.tiles) / columns))
        colours = _colours(self.structures, self.styles, None)
        labels = {name: _short(name) for name in self.structures}
        figure = _figure(columns * TILE_INCHES, rows * (TILE_INCHES + 0.2), colours, labels)
        for number, (name, section) in enumerate(self.tiles.items(), start=1):
            _draw(figure.add_subplot(rows, columns, number), section, colours, _short(name, 26))
        _save(figure, self.path)


def _colours(names: Sequence[str], styles: Mapping[str, Style], values: Mapping[str, int] | None) -> Colours:
    values = values or {name: value for value, name in enumerate(names, start=1)}
    return {name: np.array(colour_of(styles.get(name), values[name])) / 255 for name in names}


def _short(text: str, limit: int = MAX_LABEL_CHARACTERS) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _figure(width: float, height: float, colours: Colours, labels: Mapping[str, str]) -> Figure:
    """A dark figure of that many inches, and below it the legend."""
    longest = max(map(len, labels.values()), default=0)
    columns = max(1, min(len(labels), int(width / (0.085 * longest + 0.7))))
    height += 0.1 + 0.25 * math.ceil(len(labels) / columns)
    figure = Figure(figsize=(width, height), dpi=DPI, facecolor=BACKGROUND, layout="constrained")
    if labels:
        keys = [Patch(color=tuple(colours[name])) for name in labels]
        legend = figure.legend(keys, [""] * len(keys), loc="outside lower center", ncols=columns, frameon=False)
        for text, label in zip(legend.get_texts(), labels.values(), strict=True):
            text.set(text=label, color=INK, parse_math=False)
    return figure


def _draw(axes: Axes, section: Section, colours: Colours, title: str) -> None:
    picture = np.repeat(section.grey[..., None], 3, axis=2)
    for name, inside in section.masks.items():
        picture[inside] += 0.22 * (colours[name] - picture[inside])
        axes.contour(inside, [0.5], colors=[colours[name]], linewidths=1.1)
    axes.imshow(picture, origin="upper")
    axes.set_axis_off()
    axes.set_title(title, color=FAINT_INK, fontsize=9, pad=4, parse_math=False)
    places = ((0.02, 0.5, "left", "center"), (0.98, 0.5, "right", "center"), (0.5, 0.98, "center", "top"))
    for letter, (x, y, across, down) in zip(
        section.plane.sides, (*places, (0.5, 0.02, "center", "bottom")), strict=True
    ):
        outline = [withStroke(linewidth=2, foreground="black")]
        axes.text(x, y, letter, transform=axes.transAxes, ha=across, va=down, color=INK, path_effects=outline)


def _save(figure: Figure, path: Path) -> None:
    with atomic_path(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a script that the font lacks shows as boxes
        figure.savefig(draft, format="png")
