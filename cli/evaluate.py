"""Scoring masks against labels."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import medcss

from .console import AsJson, Overwrite, SitePath, number, print_json, print_table, progress_bar, raise_failures, say
from .data import ConfigFile, Data, Reviewed, Structures

if TYPE_CHECKING:
    from medcss.site.scoring import Evaluation

app = typer.Typer()

Tolerance = Annotated[float, typer.Option(metavar="MM", help="How far apart surfaces still match.")]
PerCase = Annotated[bool, typer.Option("--per-case", help="Also print each case's scores.")]
Csv = Annotated[
    Path | None, typer.Option("--output", "-o", "--csv", metavar="FILE.csv", help="Write each case's scores.")
]
Report = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Write a page that shows the worst masks against their labels.")
]


@app.command()
def evaluate(
    site: SitePath,
    data: Data,
    structures: Structures = None,
    tolerance: Tolerance = 2.0,
    per_case: PerCase = False,
    output: Csv = None,
    report: Report = None,
    history: Annotated[bool, typer.Option(help="Also score the site as it stood after each earlier step.")] = True,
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
            report=report,
            history=history,
            reviewed=reviewed,
            overwrite=overwrite,
            progress=progress,
        )
    _print_evaluation(done, report, per_case=per_case, as_json=as_json)


@app.command()
def compare(
    masks: Annotated[Path, typer.Argument(metavar="MASKS", help="A folder of any tool's or reader's masks.")],
    data: Data,
    structures: Structures = None,
    values: Annotated[
        str | None, typer.Option(metavar="A=1,B=2", help="What the values in MASKS mean, if no file there says.")
    ] = None,
    config: ConfigFile = None,
    tolerance: Tolerance = 2.0,
    per_case: PerCase = False,
    output: Csv = None,
    report: Report = None,
    reviewed: Reviewed = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Score any tool's or reader's masks, as evaluate scores a site's."""
    with progress_bar() as progress:
        done = medcss.compare(
            masks,
            data,
            structures,
            values=values,
            config=config,
            tolerance_mm=tolerance,
            csv=output,
            report=report,
            reviewed=reviewed,
            overwrite=overwrite,
            progress=progress,
        )
    _print_evaluation(done, report, per_case=per_case, as_json=as_json)


@app.command()
def validate(
    data: Data,
    structures: Structures = None,
    folds: Annotated[int | None, typer.Option(metavar="N", help="5, or one for each patient if fewer.")] = None,
    method: Annotated[str | None, typer.Option(metavar="M", help="As for init.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="TOML settings, as for init.")] = None,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="The time that each fold may learn for.")] = None,
    iterations: Annotated[int | None, typer.Option(metavar="N", help="Train each fold this long, repeatably.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides the folds and the training.")] = 0,
    tolerance: Tolerance = 2.0,
    per_case: PerCase = False,
    output: Csv = None,
    report: Report = None,
    reviewed: Reviewed = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Cross-validate by patient, to see how well a data set is learned. It stores no model."""
    with progress_bar() as progress:
        done = medcss.validate(
            data,
            structures,
            folds=folds,
            method=method,
            config=config,
            minutes=minutes,
            iterations=iterations,
            seed=seed,
            tolerance_mm=tolerance,
            csv=output,
            report=report,
            reviewed=reviewed,
            overwrite=overwrite,
            progress=progress,
        )
    if not as_json:
        say(f"{len(done.folds)} folds. Each case is scored by a model that was trained without its patient.")
    _print_evaluation(done, report, per_case=per_case, as_json=as_json)


def _print_evaluation(done: "Evaluation", report: Path | None, *, per_case: bool, as_json: bool) -> None:
    if as_json:
        print_json(done)
    elif done.cases:
        _print_scores(done, per_case)
        if report:
            say(f"See the worst masks in {report}")
    raise_failures(done.failures)


def _print_scores(done: "Evaluation", per_case: bool) -> None:
    units = done.distance_units
    digits = {"dice": 3, **{f"hd95_{unit}": 1 for unit in units}, "surface_dice": 3}
    tolerance = f"{done.tolerance_mm:g} {' or '.join(units)}"
    headings = ("Dice", *(f"HD95 ({unit})" for unit in units), f"surface Dice ({tolerance})")
    if per_case:
        rows = [(s.case, s.structure, *(number(getattr(s, m), n) for m, n in digits.items())) for s in done.cases]
        print_table("Cases", ("case", "structure", *headings), rows)
    means = [
        (name, s.cases, s.one_empty, *(_mean(getattr(s, m), getattr(s, f"{m}_interval"), n) for m, n in digits.items()))
        for name, s in done.structures.items()
    ]
    print_table("Means over cases", ("structure", "cases", "one empty", *headings), means)
    say(f"Mean Dice: {_mean(done.mean_dice, done.mean_dice_interval, 3)}", style="bold")
    if done.mean_dice_interval:
        say(f"In brackets: 95% bootstrap intervals, from {done.patients} patients.")
    else:
        say("There are too few patients for an interval.")
    say("One of mask and label empty: both kinds of Dice are 0, with no HD95. Both empty: left out.")


def _mean(value: float | None, interval: tuple[float, float] | None, digits: int) -> str:
    span = f" ({number(interval[0], digits)}–{number(interval[1], digits)})" if interval else ""
    return number(value, digits) + span
