"""Segmenting scans."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import medcss

from .console import AsJson, Overwrite, SitePath, number, print_json, print_table, progress_bar, raise_failures, say

if TYPE_CHECKING:
    pass

app = typer.Typer()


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
        rows = [(case.name, *(number(case.volumes_ml.get(name), 1) for name in done.labels)) for case in done.cases]
        print_table("Volumes (ml)", ("case", *done.labels), rows)
        skipped = sum(case.up_to_date for case in done.cases)
        also = f" Skipped {skipped} that were up to date." if skipped else ""
        say(f"Wrote {len(done.cases) - skipped} case(s) to {output}.{also}")
    raise_failures(done.failures)
