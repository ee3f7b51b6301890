"""Making a site, and teaching it."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import medcss
from medcss.errors import LabelMixUpError

from .console import AsJson, SitePath, Yes, confirm, number, print_dice, print_json, print_table, progress_bar, say
from .data import Reviewed, Structures

if TYPE_CHECKING:
    from medcss.site.status import Status, StepSummary

app = typer.Typer()

BARS = "▁▂▃▄▅▆▇█"


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to put it all.")] = Path("demo"),
) -> None:
    """Tell the whole story on generated scans: teach, predict, correct the worst, teach again, and audit."""
    from medcss.site.demo import run_demo

    with progress_bar() as progress:
        done = run_demo(folder, progress=progress)
    say("Step 0 learned the liver, and step 1 both kidneys from other patients. No liver that they saw had a cyst.")
    rows = [(case, number(value, 3), "corrected" * (case in done.corrected)) for case, value in done.confidence.items()]
    print_table("Livers in new scans, worst first", ("case", "confidence", ""), rows)
    say(f"Step 2 taught the liver again from those {len(done.corrected)} corrections alone, with no old scan.")
    print_dice("Dice on unseen patients, half of them with a cyst, after each step", done.dice_after_step)
    received = ", ".join(f"{name} {dice:.3f}" for name, dice in done.dice_from_bundle.items())
    say(f"A second site, given only the bundle of steps 0 and 1 (no scans, no weights), scores: {received}.")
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
    data: Annotated[Path | None, typer.Argument(metavar="[DATA]", help="Labelled scans, in any layout.")] = None,
    structures: Structures = None,
    unlabelled: Annotated[
        Path | None,
        typer.Option(metavar="INPUT", help="Scans without labels. Alone, it fits a decoder to what bundles taught."),
    ] = None,
    reviewed: Reviewed = False,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="Finish within this time.")] = None,
    iterations: Annotated[int | None, typer.Option(metavar="N", help="Train this long, repeatably.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides the held-out patients and the training.")] = 0,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Learn new structures, or improve known ones, as a new step."""
    opened = medcss.Site.open(site)
    learn = partial(
        opened.add,
        data,
        structures,
        unlabelled=unlabelled,
        reviewed=reviewed,
        minutes=minutes,
        iterations=iterations,
        seed=seed,
    )
    try:
        with progress_bar() as progress:
            step = learn(trust_labels=yes, progress=progress)
    except LabelMixUpError as error:
        confirm(f"{error} Learn these labels as they are?", yes=False)
        with progress_bar() as progress:
            step = learn(trust_labels=True, progress=progress)
    if step and as_json:
        print_json(step)
    elif step:
        _print_step(step)


def _print_step(step: "StepSummary") -> None:
    new = [name for name in step.structures if name not in step.improved]
    improved = [name for name in step.improved if name not in step.absent]
    verbs = (("learned", new), ("improved", improved), ("learned the absence of", step.absent))
    done = " and ".join(f"{verb} {', '.join(names)}" for verb, names in verbs if names)
    counts = (("", step.patients), ("unlabelled ", step.unlabelled))
    patients = " and ".join(f"{count} {kind}patient{'s' * (count > 1)}" for kind, count in counts if count)
    say(f"Step {step.number}: {done} from {patients} in {step.seconds:.0f} s ({step.device}).")
    for curve in (curve for curve in step.losses if len(curve) > 1 and max(curve) > 0):
        bars = "".join(BARS[max(round((len(BARS) - 1) * loss / max(curve)), 0)] for loss in curve)
        say(f"Loss: {curve[0]:.3f} {bars} {curve[-1]:.3f}")
    if step.absent:
        say(f"Check with `evaluate` that scans with {', '.join(step.absent)} are still segmented well.")
    if not step.held_out and (new or improved):
        say("Not validated: no labelled patient could be held out, which takes at least 5. Score it with `evaluate`.")
    if step.dice:
        rows = [(name, number(step.dice_before.get(name), 3), number(dice, 3)) for name, dice in step.dice.items()]
        print_table(
            f"The site's Dice on {step.held_out} held out, who then joined the step",
            ("structure", "before", "after"),
            rows,
        )
    if step.agreement:
        print_dice("Agreement with the old model (not accuracy)", {step.number: step.agreement})


@app.command()
def rename(
    site: SitePath,
    old: Annotated[str, typer.Argument(metavar="OLD", help="The structure's name now.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its new name.")],
    as_json: AsJson = False,
) -> None:
    """Rename a structure. Its output value and its masks stay."""
    report = medcss.Site.open(site).rename(old, new)
    if as_json:
        return print_json(report)
    return say(
        f"Renamed {old} to {new}. If your data or config.toml still say {old}, make that an alias in the config."
    )


@app.command()
def remove(
    site: SitePath,
    step: Annotated[int | None, typer.Option(metavar="N", help="The step's number. The first is 0.")] = None,
    structure: Annotated[str | None, typer.Option(metavar="NAME", help="A structure, from all steps.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Erase a step and all that derives from it, or remove a structure."""

    def ask(also: str) -> None:
        if also or sys.stdin.isatty():  # a script needs no consent for what it names itself
            confirm(f"Erase {structure or f'step {step}'}{also and ', and ' + also} for good?", yes=yes)

    removal = medcss.Site.open(site).remove(step, structure=structure, confirm=ask)
    if as_json:
        print_json(removal)
        return
    for recipient in removal.exported_to:
        say(f"A copy was exported to {recipient}, and is not erased by this.", style="yellow")
    sentences = {
        "Erased step {}.": removal.steps,
        "Step {} lost a decoder, and goes on segmenting from its statistics.": removal.decoders,
        "The site no longer segments {}.": removal.structures,
        "Step {} keeps its other structures, and so what it learned from the same patients.": removal.shared_with,
    }
    say(" ".join(text.format(", ".join(map(str, items))) for text, items in sentences.items() if items))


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
    def structures(step: "StepSummary") -> str:
        return ", ".join(name + " (absent)" * (name in step.absent) for name in step.structures)

    steps = [(s.number, s.method, s.origin, structures(s), s.patients, s.held_out, s.unlabelled) for s in report.steps]
    print_table(
        f"Steps of {report.path}",
        ("step", "method", "origin", "structures", "patients", "held out", "unlabelled"),
        steps,
    )
    print_table("Structures", ("structure", "value"), report.structures.items())
    print_dice("Dice on each step's held-out patients", {step.number: step.dice for step in report.steps})
    print_dice("Agreement with the old model (not accuracy)", {step.number: step.agreement for step in report.steps})
    print_dice(f"Dice after each step, evaluated on {report.evaluated_patients} patients", report.dice_after_step)
