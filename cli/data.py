"""Looking at data before it is learned: `check` and `convert`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .console import AsJson, Overwrite, print_json, print_table, say

if TYPE_CHECKING:
    from medcss.io.check import CaseFacts, CheckReport
    from medcss.io.style import Style

app = typer.Typer()

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A data set's folder, or one datalist.")]
Structures = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Only these. For label maps without names, give values: liver=1,spleen=2."),
]
Reviewed = Annotated[
    bool,
    typer.Option(
        "--reviewed", help="Also take medcss's own labels: a person has checked these, and found nothing to change."
    ),
]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A config with aliases and colours.")]


@app.command()
def check(
    data: Data,
    structures: Structures = None,
    overlay: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw every case on one sheet.")] = None,
    reviewed: Reviewed = False,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Read a whole data set, and list its cases and every problem in it."""
    from medcss.io.check import check

    report = check(data, structures, styles=_styles(config), sheet=overlay, reviewed=reviewed, overwrite=overwrite)
    if as_json:
        print_json(report)
    elif report.cases:
        _print_check(report)
    report.raise_problems()
    if not as_json:
        say("No problems found.", style="green")


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A scan: a file, or a folder of DICOM files.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.nii.gz", help="The file to write.")],
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Write these labels, on the scan's grid.")] = None,
    structures: Structures = None,
    case: Annotated[str | None, typer.Option(metavar="NAME", help="Which scan, if INPUT holds several.")] = None,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a scan, or its labels, as NIfTI, exactly as medcss reads it."""
    from medcss.io.convert import convert

    done = convert(
        source, output, labels=labels, structures=structures, case=case, styles=_styles(config), overwrite=overwrite
    )
    if as_json:
        print_json(done)
        return
    say(f"{done.case}: {done.modality or 'scan'} of {_by(done.shape)} voxels, each {_by(done.spacing_mm)} mm")
    if done.labels:
        say("Labels: " + ", ".join(f"{name}={value}" for name, value in done.labels.items()))
    say("Wrote " + " and ".join(map(str, done.files)))


def _styles(config: Path | None) -> dict[str, "Style"]:
    if config is None:
        return {}
    from medcss.config import load_config

    return load_config(file=config).structures


def _by(numbers: Iterable[float]) -> str:
    return " x ".join(f"{round(number, 2):g}" for number in numbers)


def _print_check(report: "CheckReport") -> None:
    def row(case: "CaseFacts") -> tuple[object, ...]:
        scan = (case.modality or "-", case.channels, _by(case.shape), _by(case.spacing_mm))
        return case.name, case.patient, *scan, f"{len(case.volumes_ml)} of {len(report.structures)}"

    print_table(
        f"Cases: {len(report.cases)}. Patients: {report.patients}.",
        ("case", "patient", "modality", "channels", "voxels", "spacing (mm)", "structures"),
        map(row, report.cases),
    )
    print_table(
        "Structures",
        ("structure", "annotated in", "empty in", "median (ml)", "range (ml)"),
        (
            (s.name, s.annotated, s.empty, f"{s.median_ml:.1f}", f"{s.smallest_ml:.1f} to {s.largest_ml:.1f}")
            for s in report.structures
        ),
    )
