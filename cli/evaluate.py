"""Scoring masks against labels."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import medcss

from .console import (
    AsJson,
    Overwrite,
    SitePath,
    number,
    print_json,
    print_table,
    progress_bar,
    raise_failures,
    say,
)
from .data import Data, Reviewed, Structures

if TYPE_CHECKING:
    pass

app = typer.Typer()


@app.command()
def evaluate(
    site: SitePath,
    data: Data,
    structures: Structures = None,
    tolerance: Annotated[float, typer.Option(metavar="MM", help="How far apart surfaces still match.")] = 2.0,
    per_case: Annotated[bool, typer.Option("--per-case", help="Also print each case's scores.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", "--csv", metavar="FILE.csv", help="Write each case's scores.")
    ] = None,
    reviewed: Reviewed = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Score the site on labelled scans: Dice, HD95 and surface Dice."""
    with progress_bar() as progress:
        done = medcss.Site.open(site).evaluate(
            data,
            structures,
            tolerance_mm=tolerance,
            csv=output,
            reviewed=reviewed,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(done)
    elif done.cases:
        metrics = ("Dice", "HD95 (mm)", f"surface Dice ({tolerance:g} mm)")
        if per_case:
            rows = [(s.case, s.structure, *_scores(s.dice, s.hd95_mm, s.surface_dice)) for s in done.cases]
            print_table("Cases", ("case", "structure", *metrics), rows)
        means = [
            (n, s.cases, s.one_empty, *_scores(s.dice, s.hd95_mm, s.surface_dice)) for n, s in done.structures.items()
        ]
        print_table("Means over cases", ("structure", "cases", "one empty", *metrics), means)
        say(f"Mean Dice: {number(done.mean_dice, 3)}", style="bold")
        say("One of mask and label empty: both kinds of Dice are 0, with no HD95. Both empty: left out.")
    raise_failures(done.failures)


def _scores(dice: float | None, hd95_mm: float | None, surface_dice: float | None) -> Iterable[str]:
    return number(dice, 3), number(hd95_mm, 1), number(surface_dice, 3)
