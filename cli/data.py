"""Looking at data before it is learned: `check` and `convert`."""

from collections.abc import Iterable, Sequence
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

    styles, channels = _settings(config)
    report = check(
        data, structures, styles=styles, sheet=overlay, reviewed=reviewed, overwrite=overwrite, channels=channels
    )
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

    styles, _ = _settings(config)
    done = convert(source, output, labels=labels, structures=structures, case=case, styles=styles, overwrite=overwrite)
    if as_json:
        print_json(done)
        return
    size = f"each {_by(done.spacing_mm)} mm" if done.spacing_mm else "of unknown size"
    say(f"{done.case}: {done.modality or 'scan'} of {_by(done.shape)} voxels, {size}")
    if done.labels:
        say("Labels: " + ", ".join(f"{name}={value}" for name, value in done.labels.items()))
    say("Wrote " + " and ".join(map(str, done.files)))


def _settings(config: Path | None) -> tuple[dict[str, "Style"], Sequence[str]]:
    """A config's styles, and the DICOM series that it joins as channels."""
    if config is None:
        return {}, ()
    from medcss.config import load_config

    loaded = load_config(file=config)
    return loaded.structures, loaded.dicom.channels


def _by(numbers: Iterable[float]) -> str:
    return " x ".join(f"{round(number, 2):g}" for number in numbers)


def _print_check(report: "CheckReport") -> None:
    def row(case: "CaseFacts") -> tuple[object, ...]:
        channels = ", ".join(case.channel_names) or case.channels
        scan = (case.modality or "-", channels, _by(case.shape), _by(case.spacing_mm or ()) or "unknown")
        return case.name, case.patient, *scan, f"{len(case.sizes)} of {len(report.structures)}"

    print_table(
        f"Cases: {len(report.cases)}. Patients: {report.patients}.",
        ("case", "patient", "modality", "channels", "voxels", "spacing (mm)", "structures"),
        map(row, report.cases),
    )
    units = {structure.size_unit for structure in report.structures}
    unit = " or ".join(sorted(units)).replace("mm2", "mm²")
    print_table(
        "Structures",
        ("structure", "annotated in", "empty in", f"median ({unit})", f"range ({unit})"),
        (
            (s.name, s.annotated, s.empty, f"{s.median:.1f}", f"{s.smallest:.1f} to {s.largest:.1f}")
            for s in report.structures
        ),
    )
