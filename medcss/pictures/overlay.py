"""Pictures of structures on a scan, as a radiologist would hang it."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path as Outline
from matplotlib.patheffects import withStroke

from medcss.errors import DataError
from medcss.io.atomic import atomic_path
from medcss.io.boxes import hull
from medcss.io.guards import notice
from medcss.io.style import Style, colour_of
from medcss.io.volume import Mask, Volume
from medcss.pictures.sections import Section, SectionCutter

BACKGROUND, INK, FAINT_INK = "#101216", "#e8eaee", "#9aa3b2"
LABEL_COLOUR, MASK_COLOUR = "#ffd23f", "#2fc4f3"
PANEL_INCHES, WIDTH_INCHES, TILE_INCHES, DPI = 4.2, 14.0, 2.2, 130
MAX_TILES, TILE_PIXELS = 400, 256
MAX_LABEL_CHARACTERS = 32
MAX_KEYS = 36
FILL_OPACITY = 0.18


@dataclass(frozen=True)
class Pen:
    """How a structure is drawn, and what the legend says of it."""

    colour: str
    label: str
    filled: bool = True


@dataclass(frozen=True, eq=False)
class Picture:
    """Sections side by side. It holds little, so it can wait to be drawn until it is known to be wanted."""

    sections: Sequence[Section]
    pens: Mapping[str, Pen]
    title: str = ""

    def png(self) -> bytes:
        aspects = [section.size[0] / section.size[1] for section in self.sections]
        height = min(PANEL_INCHES if len(aspects) > 1 else 1.4 * PANEL_INCHES, WIDTH_INCHES / sum(aspects))
        figure = _figure(max(height * sum(aspects), 9), height + 0.3 + 0.4 * bool(self.title), self.pens)
        [row] = figure.subplots(1, len(aspects), width_ratios=aspects, squeeze=False)
        for axes, section in zip(row, self.sections, strict=True):
            _draw(axes, section, self.pens, section.title)
        if self.title:
            figure.suptitle(_short(self.title, 90), color=INK, fontsize=13, parse_math=False)
        return _png(figure)


def draw_overlay(
    image: Volume,
    masks: Mapping[str, Mask],
    path: Path,
    *,
    styles: Mapping[str, Style] = {},
    values: Mapping[str, int] | None = None,
    confidence: Mapping[str, float] = {},
    focus: Mask | None = None,
    title: str = "",
) -> None:
    """Draw the sections that show the structures best, or that show most of `focus`.

    With `values`, colours are those of the other formats. A legend that cannot name all prefers low `confidence`.
    """
    sections = SectionCutter(image, masks, focus).overview()
    names = list(masks)
    if len(names) > MAX_KEYS:
        shown = {name for section in sections for name in section.outlines}
        names.sort(key=lambda name: (name not in shown, confidence.get(name, 1)))
    colours = _colours(list(masks), styles, values)
    pens = {name: Pen(colours[name], f"{_short(name)}  {_size(image, masks[name])}") for name in names}
    _save(Picture(sections, pens, title).png(), path)


def comparison(image: Volume, found: Mask, truth: Mask, unknown: Mask | None = None) -> Picture:
    """A mask against its label, where they differ most. Voxels that are `unknown` do not count as differing."""
    box = hull([found.box, truth.box])
    differing = (found.within(box) != truth.within(box)) & (~unknown.within(box) if unknown else True)
    sections = SectionCutter(image, {"mask": found, "label": truth}, Mask(found.shape, box, differing)).overview()
    pens = {
        "mask": Pen(MASK_COLOUR, f"mask  {_size(image, found)}"),
        "label": Pen(LABEL_COLOUR, f"label  {_size(image, truth)}", filled=False),
    }
    return Picture(sections, pens)


@dataclass
class Sheet:
    """One tile for each case of a data set, to spot a wrong label at a glance."""

    path: Path
    structures: Sequence[str]
    styles: Mapping[str, Style]
    tiles: dict[str, Section] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.path.suffix.lower() != ".png":
            raise DataError(f"{self.path}: the sheet is a PNG. End the name with .png.")

    def add(self, name: str, image: Volume, masks: Mapping[str, Mask]) -> None:
        if len(self.tiles) < MAX_TILES:
            self.tiles[name] = SectionCutter(image, masks).best(TILE_PIXELS)

    def save(self) -> None:
        if len(self.tiles) == MAX_TILES:
            notice(f"{self.path}: shows the first {MAX_TILES} cases")
        columns = max(4, math.ceil(math.sqrt(1.6 * len(self.tiles))))
        rows = max(1, math.ceil(len(self.tiles) / columns))
        colours = _colours(self.structures, self.styles, None)
        pens = {name: Pen(colours[name], _short(name)) for name in self.structures}
        figure = _figure(columns * TILE_INCHES, rows * (TILE_INCHES + 0.2), pens)
        for number, (name, section) in enumerate(self.tiles.items(), start=1):
            _draw(figure.add_subplot(rows, columns, number), section, pens, _short(name, 26))
        _save(_png(figure), self.path)


def _colours(names: Sequence[str], styles: Mapping[str, Style], values: Mapping[str, int] | None) -> dict[str, str]:
    values = values or {name: value for value, name in enumerate(names, start=1)}
    return {name: "#" + bytes(colour_of(styles.get(name), values[name])).hex() for name in names}


def _size(image: Volume, mask: Mask) -> str:
    digits = int(image.size_unit != "pixels")
    return f"{mask.voxels * image.voxel_size:,.{digits}f} {image.size_unit.replace('2', '²')}"


def _short(text: str, limit: int = MAX_LABEL_CHARACTERS) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _figure(width: float, height: float, pens: Mapping[str, Pen]) -> Figure:
    """A dark figure of that many inches, and below it the legend."""
    keys = list(pens.values())
    if len(keys) > MAX_KEYS:
        keys[MAX_KEYS - 1 :] = [Pen(BACKGROUND, f"and {len(keys) - MAX_KEYS + 1} more")]
    longest = max((len(key.label) for key in keys), default=0)
    columns = max(1, min(len(keys), int(width / (0.085 * longest + 0.7))))
    height += 0.1 + 0.25 * math.ceil(len(keys) / columns)
    figure = Figure(figsize=(width, height), dpi=DPI, facecolor=BACKGROUND, layout="constrained")
    if keys:
        handles = [Patch(color=key.colour, fill=key.filled) for key in keys]
        legend = figure.legend(handles, [""] * len(keys), loc="outside lower center", ncols=columns, frameon=False)
        for text, key in zip(legend.get_texts(), keys, strict=True):
            text.set(text=key.label, color=INK, parse_math=False)
    return figure


def _draw(axes: Axes, section: Section, pens: Mapping[str, Pen], title: str) -> None:
    width, height = section.size
    axes.imshow(section.pixels, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0), interpolation="bilinear")
    for name, lines in sorted(section.outlines.items(), key=lambda pair: not pens[pair[0]].filled):
        pen, outline = pens[name], Outline.make_compound_path(*(Outline(line, closed=True) for line in lines))
        fill = (pen.colour, FILL_OPACITY * pen.filled)
        axes.add_artist(PathPatch(outline, edgecolor=pen.colour, facecolor=fill, linewidth=1.1, in_layout=False))
    axes.set_axis_off()
    axes.set_title(title, color=FAINT_INK, fontsize=9, pad=4, parse_math=False)
    across = ((0.02, 0.5, "left", "center"), (0.98, 0.5, "right", "center"))
    down = ((0.5, 0.98, "center", "top"), (0.5, 0.02, "center", "bottom"))
    for letter, (x, y, ha, va) in zip(section.sides, (*across, *down), strict=False):
        halo = [withStroke(linewidth=2, foreground="black")]
        axes.text(x, y, letter, transform=axes.transAxes, ha=ha, va=va, color=INK, path_effects=halo)


def _png(figure: Figure) -> bytes:
    with io.BytesIO() as buffer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a script that the font lacks shows as boxes
        figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
        return buffer.getvalue()


def _save(png: bytes, path: Path) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(png)
