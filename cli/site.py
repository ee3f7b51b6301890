"""The main job: make a site, teach it, and use it."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import medcss
from medcss.errors import DataError, LabelMixUpError

from .console import AsJson, Overwrite, SitePath, Yes, confirm, print_json, print_table, progress_bar, say
from .data import Data, Structures

if TYPE_CHECKING:
    from medcss.site.status import Status

app = typer.Typer()


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to put it all.")] = Path("demo"),
) -> None:
    """Tell the whole story on generated scans, ending in pictures and an audit report."""
    from medcss.site.demo import run_demo

    with progress_bar() as progress:
        done = run_demo(folder, progress=progress)
    print_dice("Dice on unseen patients, after each step: nothing is forgotten", done.dice_after_step)
    received = ", ".join(f"{name} {dice:.3f}" for name, dice in done.dice_from_bundle.items())
    say(f"A second site, given only the bundle (no scans, no weights), scores: {received}.")
    say(f"The audit {'passed: no pixels stored' if done.audit_passed else 'FAILED'}.")
    say("Look at:\n" + "\n".join(f"  {file}" for file in done.files))
    raise typer.Exit(0 if done.audit_passed else 1)


@app.command()
def init(
    site: SitePath,
    method: Annotated[
        str | None, typer.Option(metavar="M", help="branch (the default), moments, star or pmcd.")
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="TOML settings, laid over the preset.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make an empty site."""
    status = medcss.Site.create(site, method=method, config=config).status()
    if as_json:
        return print_json(status)
    return say(f"Made the {status.method} site {site}. Teach it with: medcss add {site} DATA --structures NAME")


@app.command()
def add(
    site: SitePath,
    data: Data,
    structures: Structures = None,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="Finish within this time.")] = None,
    iterations: Annotated[int | None, typer.Option(metavar="N", help="Train this long, repeatably.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides the held-out patients and the training.")] = 0,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Learn structures from labelled scans, as a new step."""
    opened = medcss.Site.open(site)
    learn = partial(opened.add, data, structures, minutes=minutes, iterations=iterations, seed=seed)
    try:
        with progress_bar() as progress:
            step = learn(trust_labels=yes, progress=progress)
    except LabelMixUpError as error:
        confirm(f"{error} Learn these labels as they are?", yes=False)
        with progress_bar() as progress:
            step = learn(trust_labels=True, progress=progress)
    if step is None:
        return
    if as_json:
        print_json(step)
        return
    names = ", ".join(step.structures)
    say(f"Step {step.number}: learned {names} from {step.patients} patients in {step.seconds:.0f} s ({step.device}).")
    if step.dice:
        rows = [(name, _number(step.dice_before.get(name), 3), _number(dice, 3)) for name, dice in step.dice.items()]
        print_table(f"The site's Dice on {step.held_out} held out", ("structure", "before", "after"), rows)
    if step.agreement:
        print_dice("Agreement with the old model (not accuracy)", {step.number: step.agreement})


@app.command()
def predict(
    site: SitePath,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A scan, a folder of scans, or a datalist.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")],
    format: Annotated[
        Literal["nifti", "nrrd", "seg", "rtstruct"], typer.Option(help="How masks are written.")
    ] = "nifti",
    separate: Annotated[bool, typer.Option("--separate", help="One NIfTI file for each structure.")] = False,
    overlay: Annotated[bool, typer.Option("--overlay", help="Also draw a picture of each case.")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Segment scans. Those whose results are up to date are skipped."""
    with progress_bar() as progress:
        done = medcss.Site.open(site).predict(
            source, output, format=format, separate=separate, overlay=overlay, overwrite=overwrite, progress=progress
        )
    if as_json:
        print_json(done)
    elif done.cases:
        rows = [(case.name, *(_number(case.volumes_ml.get(name), 1) for name in done.labels)) for case in done.cases]
        print_table("Volumes (ml)", ("case", *done.labels), rows)
        skipped = sum(case.up_to_date for case in done.cases)
        also = f" Skipped {skipped} that were up to date." if skipped else ""
        say(f"Wrote {len(done.cases) - skipped} case(s) to {output}.{also}")
    _raise_failures(done.failures)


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
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Score the site on labelled scans: Dice, HD95 and surface Dice."""
    with progress_bar() as progress:
        done = medcss.Site.open(site).evaluate(
            data, structures, tolerance_mm=tolerance, csv=output, overwrite=overwrite, progress=progress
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
        say(f"Mean Dice: {_number(done.mean_dice, 3)}", style="bold")
        say("One of mask and label empty: both kinds of Dice are 0, with no HD95. Both empty: left out.")
    _raise_failures(done.failures)


@app.command()
def status(site: SitePath, as_json: AsJson = False) -> None:
    """Show the steps, the structures, and their scores step by step."""
    report = medcss.Site.open(site).status()
    if as_json:
        print_json(report)
    elif report.steps:
        _print_status(report)
    else:
        say(f"{site}: a {report.method} site with no steps yet.")


def _print_status(report: "Status") -> None:
    steps = [(s.number, s.method, s.origin, ", ".join(s.structures), s.patients, s.held_out) for s in report.steps]
    print_table(f"Steps of {report.path}", ("step", "method", "origin", "structures", "patients", "held out"), steps)
    print_table("Structures", ("structure", "value"), report.structures.items())
    print_dice("Dice on each step's held-out patients", {step.number: step.dice for step in report.steps})
    print_dice("Agreement with the old model (not accuracy)", {step.number: step.agreement for step in report.steps})
    print_dice(f"Dice after each step, evaluated on {report.evaluated_patients} patients", report.dice_after_step)


def print_dice(title: str, by_step: Mapping[int, Mapping[str, float]]) -> None:
    """Structures down and steps across, since there are more structures than steps."""
    if names := dict.fromkeys(name for row in by_step.values() for name in row):
        rows = [(name, *(_number(row.get(name), 3) for row in by_step.values())) for name in names]
        print_table(title, ("structure", *(f"step {number}" for number in by_step)), rows)


def _scores(dice: float | None, hd95_mm: float | None, surface_dice: float | None) -> Iterable[str]:
    return _number(dice, 3), _number(hd95_mm, 1), _number(surface_dice, 3)


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _raise_failures(failures: Mapping[str, str]) -> None:
    if failures:
        raise DataError("\n  ".join([f"{len(failures)} case(s) have no result:", *failures.values()]))
