"""Segmenting scans."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import medcss
from medcss.errors import ConfigError

from .console import (
    AsJson,
    Overwrite,
    SitePath,
    err,
    number,
    print_json,
    print_table,
    progress_bar,
    raise_failures,
    say,
)

if TYPE_CHECKING:
    from medcss.site.predicted import PredictedCase, Prediction

app = typer.Typer()

MAX_ROWS = 60
"""Beyond so many, each case shows only its least confident structures."""


@app.command()
def predict(
    site: SitePath,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A scan, a folder of scans, or a datalist.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")],
    structures: Annotated[str | None, typer.Option(metavar="A,B", help="Only these.")] = None,
    format: Annotated[
        Literal["auto", "nifti", "nrrd", "png", "seg", "rtstruct"],
        typer.Option(help="How masks are written. auto is NIfTI, or a picture for a picture."),
    ] = "auto",
    separate: Annotated[bool, typer.Option("--separate", help="One file for each structure.")] = False,
    append: Annotated[
        bool, typer.Option("--append", help="Write the scan's structure set again, with these beside its own.")
    ] = False,
    overlay: Annotated[bool, typer.Option("--overlay", help="Also draw a picture of each case.")] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Also write DIR/report.html: the cases worst first, with pictures.")
    ] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write each structure's probability map.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on, and segment each scan that arrives in INPUT.")] = False,
    settle: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="With --watch, a series is complete after so long (15) with no new file."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Segment scans, and list them worst first. Those whose results are up to date are skipped."""
    if settle is not None and not watch:
        raise ConfigError("--settle is how long --watch waits. Add --watch, or leave it out.")
    opened = medcss.Site.open(site)
    options: dict[str, Any] = {
        "structures": structures,
        "format": format,
        "separate": separate,
        "append": append,
        "overlay": overlay,
        "report": report,
        "probabilities": probabilities,
        "overwrite": overwrite,
    }
    if watch:
        from medcss.site.site import SETTLE_SECONDS

        settle = SETTLE_SECONDS if settle is None else settle
        results = opened.watch(source, output, settle_seconds=settle, **options)
        say(f"Watching {source}. A series is complete after {settle:g} s with no new file. Ctrl-C stops.", console=err)
        with suppress(KeyboardInterrupt):
            _print_arrivals(results, as_json)
        return
    with progress_bar() as progress:
        done = opened.predict(source, output, progress=progress, **options)
    if as_json:
        print_json(done)
    elif done.cases:
        _print_cases(done)
    raise_failures(done.failures)


def _print_cases(done: "Prediction") -> None:
    by_name, each = {case.name: case for case in done.cases}, max(1, MAX_ROWS // len(done.cases))
    rows = (row for name in done.worst_first for row in _rows(by_name[name], each))
    print_table("Worst first", ("case", "mean", "structure", "confidence", "size", "note"), rows)
    if any(len(case.sizes) > each for case in done.cases):
        say(f"Each case shows its {each} least confident structure(s). All are in {done.folder / 'volumes.csv'}.")
    skipped = sum(case.up_to_date for case in done.cases)
    also = f" Skipped {skipped} that were up to date." if skipped else ""
    say(f"Wrote {len(done.cases) - skipped} case(s) to {done.folder}.{also}")
    if done.report:
        say(f"Review them in {done.report}")


def _rows(case: "PredictedCase", count: int) -> Iterator[tuple[str, ...]]:
    title = case.name if case.frame is None else f"{case.name}, frame {case.frame}"
    for name in case.structures[:count]:
        confidence = number(case.confidence.get(name), 3)
        yield title, number(case.mean_confidence, 3), name, confidence, case.size(name), case.note(name)


def _print_arrivals(results: Iterable["Prediction"], as_json: bool) -> None:
    for done in results:
        if as_json:
            print_json(done, indent=None)
        for case in () if as_json else done.cases:
            notes = "".join(f". {name}: {case.note(name)}" for name in case.structures[:3] if case.note(name))
            say(f"{case.name}: confidence {number(case.mean_confidence, 3)}{notes}")
        for reason in done.failures.values():
            say(f"error: {reason}", style="red", console=err)
