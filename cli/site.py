"""Making a site, and teaching it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import medcss
from medcss.errors import LabelMixUpError

from .console import AsJson, SitePath, Yes, confirm, number, print_dice, print_json, print_table, progress_bar, say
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
        rows = [(name, number(step.dice_before.get(name), 3), number(dice, 3)) for name, dice in step.dice.items()]
        print_table(f"The site's Dice on {step.held_out} held out", ("structure", "before", "after"), rows)
    if step.agreement:
        print_dice("Agreement with the old model (not accuracy)", {step.number: step.agreement})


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
