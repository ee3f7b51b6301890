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

STEPS = (("liver",), ("right_kidney", "left_kidney"))
PATIENTS = 12
ITERATIONS = 200
TEST_PATIENTS = 4


@dataclass(frozen=True)
class Demo:
    dice_after_step: Mapping[int, Mapping[str, float]]
    dice_from_bundle: Mapping[str, float]
    audit_passed: bool
    files: tuple[Path, ...]
    """Those worth a look."""


def run_demo(folder: Path, *, progress: Progress = silent) -> Demo:
    """Learn two steps from different patients, predict, export, import at a second site, and audit."""
    folder = _unused(folder)
    site = Site.create(folder / "site")
    test = write_cohort(folder / "scans" / "test.json", range(TEST_PATIENTS))
    table = {}
    for number, structures in enumerate(STEPS):
        first = TEST_PATIENTS + number * PATIENTS
        cohort = write_cohort(folder / "scans" / f"step{number}.json", range(first, first + PATIENTS))
        site.add(cohort, structures, iterations=ITERATIONS, progress=progress)
        table[number] = site.evaluate(test, progress=progress).dice_after_step[number]
    picture = site.predict(test, folder / "masks", overlay=True, progress=progress).cases[0].files[-1]
    site.export(bundle := folder / "site.medcss")
    receiver = Site.create(folder / "second-site")
    receiver.import_bundles([bundle])
    received = receiver.evaluate(test, progress=progress).dice_after_step[len(STEPS) - 1]
    write_report(audit := site.audit(), report := folder / "audit.html")
    rows = ((name, *(round(row[name], 4) if name in row else "" for row in table.values())) for name in received)
    write_csv(scores := folder / "dice.csv", ("structure", *(f"after step {number}" for number in table)), rows)
    return Demo(table, received, audit.passed, (picture, scores, report))


def _unused(folder: Path) -> Path:
    """`folder` if it is new or empty. Otherwise a new folder inside it, so that nothing is overwritten."""
    if not folder.exists() or not any(folder.iterdir()):
        return folder
    return next(run for n in itertools.count(2) if not (run := folder / f"run-{n}").exists())
