"""`demo`: the whole story, on generated scans."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from medcss.io.outputs.write import write_csv
from medcss.phantom import write_cohort
from medcss.privacy.report import write_report
from medcss.progress import Progress, silent
from medcss.site.site import Site

STEPS = ((("liver",), range(20, 31), 100), (("right_kidney", "left_kidney"), range(40, 51), 140))
"""Each step's structures, patients and iterations. None of these patients has a cyst."""
TEST, NEW = range(4), range(10, 16)
CYSTS = (1, 3, 11, 14)
CORRECTED, CORRECTING_ITERATIONS = 2, 100


@dataclass(frozen=True)
class Demo:
    dice_after_step: Mapping[int, Mapping[str, float]]
    confidence: Mapping[str, float]
    """Of the liver in each new scan, before the correction, worst first."""
    corrected: tuple[str, ...]
    dice_from_bundle: Mapping[str, float]
    audit_passed: bool
    files: tuple[Path, ...]
    """Those worth a look."""


def run_demo(folder: Path, *, progress: Progress = silent) -> Demo:
    """Learn two steps and hand them to a second site. Then predict, correct the worst, teach again, and audit."""
    folder = _unused(folder)
    site, scans = Site.create(folder / "site"), folder / "scans"
    test = write_cohort(scans / "test.json", TEST, cysts=CYSTS)
    for number, (structures, patients, iterations) in enumerate(STEPS):
        site.add(
            write_cohort(scans / f"step{number}.json", patients), structures, iterations=iterations, progress=progress
        )

    site.export(bundle := folder / "site.medcss")
    receiver = Site.create(folder / "second-site")
    receiver.import_bundles([bundle])
    [received] = receiver.evaluate(test, history=False, progress=progress).dice_after_step.values()

    new = write_cohort(scans / "new.json", NEW, cysts=CYSTS)
    prediction = site.predict(new, folder / "masks", structures="liver", report=True, progress=progress)
    livers = {case.name: case.confidence["liver"] for case in prediction.cases}
    seeds, worst = dict(zip(livers, NEW, strict=True)), prediction.worst_first[:CORRECTED]
    # The phantom's true labels stand in for a person's corrections.
    corrections = write_cohort(scans / "corrected.json", (seeds[name] for name in worst), cysts=CYSTS)
    site.add(corrections, "liver", iterations=CORRECTING_ITERATIONS, progress=progress)

    table = site.evaluate(test, report=folder / "scores.html", progress=progress).dice_after_step
    rows = ((name, *(round(row[name], 4) if name in row else "" for row in table.values())) for name in received)
    write_csv(folder / "dice.csv", ("structure", *(f"after step {number}" for number in table)), rows)
    write_report(audit := site.audit(), folder / "audit.html")
    files = tuple(folder / name for name in ("masks/report.html", "scores.html", "dice.csv", "audit.html"))
    return Demo(table, {name: livers[name] for name in prediction.worst_first}, worst, received, audit.passed, files)


def _unused(folder: Path) -> Path:
    """`folder` if it is new or empty. Otherwise a new folder inside it, so that nothing is overwritten."""
    if not folder.exists() or not any(folder.iterdir()):
        return folder
    return next(run for n in itertools.count(2) if not (run := folder / f"run-{n}").exists())
