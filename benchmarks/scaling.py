"""How costs grow with the job. Each is a ratio to an ordinary job in the same run, and times are CPU seconds."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from common import cases_of, medcss, parser, print_table, write_datalist
from copies import repeating_the_first_step
from scipy import ndimage

from medcss import Site
from medcss.io.dataset import find_scans
from medcss.io.formats import nifti
from medcss.phantom import patient, write_cohort

Row = tuple[str, str, float, float]
"""What is compared with what, the unit, and the costs of the hard job and of the ordinary one."""


def cpu_seconds(action: Callable[[], object]) -> float:
    """With those of its child processes."""
    started = sum(os.times()[:4])
    action()
    return sum(os.times()[:4]) - started


def taught(folder: Path, cohort: Path, names: str | None, method: str, iterations: int | None = None) -> Site:
    """It is made once."""
    site = Site.open(folder) if folder.exists() else Site.create(folder, method=method)
    if not site.store.steps:
        site.add(cohort, names, iterations=iterations)
    return Site.open(folder)


def segmenting_seconds(site: Site, scans: Path) -> float:
    """For the first scan, with the models loaded."""
    predictor, image = site.predictor(), find_scans(scans)[0].load_image()
    _ = predictor.ensemble
    return cpu_seconds(partial(predictor.segment, image))


def write_regions(datalist: Path, patients: int, count: int) -> Path:
    """Phantoms whose bodies are divided into so many regions, each around the same point in all of them."""
    images = [patient(seed)[0] for seed in range(patients)]
    bodies = [image.array[0] > -500 for image in images]
    centres = np.random.default_rng(0).permutation(np.argwhere(np.logical_and.reduce(bodies)))[:count]
    values = np.zeros(images[0].shape, np.int16)
    values[*centres.T] = np.arange(1, count + 1)
    _, nearest = ndimage.distance_transform_edt(values == 0, images[0].spacing, return_indices=True)
    cases = [{part: f"{part}s/{n}.nii.gz" for part in ("image", "label")} for n in range(patients)]
    for case, image, body in zip(cases, images, bodies, strict=True):
        nifti.write(datalist.parent / case["image"], image.array[0], image.affine)
        nifti.write(datalist.parent / case["label"], values[*nearest] * body, image.affine)
    names = dict(enumerate(["background", *(f"region_{n}" for n in range(count))]))
    datalist.write_text(json.dumps({"modality": {"0": "CT"}, "labels": names, "training": cases}))
    return datalist


def partial_labels(data: Path, work: Path) -> Iterator[Row]:
    """The worst case: no two structures are annotated in the same patients."""
    complete = write_regions(work / "complete.json", patients=6, count=15)
    names, cases = [f"region_{n}" for n in range(15)], cases_of(complete)
    for bit, case in enumerate(cases[:4]):
        case["annotated"] = [name for n, name in enumerate(names, start=1) if n >> bit & 1]
    cohorts = write_datalist(work / "partial.json", complete, cases), complete
    for method, iterations in (("branch", 100), ("moments", None)):
        sites = [taught(work / f"{method}-{cohort.stem}", cohort, None, method, iterations) for cohort in cohorts]
        job = f"15 structures, `{method}`: partial labels against complete ones"
        yield job, "seconds to predict", *(segmenting_seconds(site, complete) for site in sites)
        yield job, "MB stored", *(sum(f.stat().st_size for f in s.store.path.rglob("*")) / 1e6 for s in sites)


def many_structures(data: Path, work: Path) -> Iterator[Row]:
    def costs(count: int) -> tuple[float, float]:
        cohort, runs = write_regions(work / str(count) / "cohort.json", patients=1, count=count), []
        shutil.rmtree(site := cohort.with_name("site"), ignore_errors=True)
        Site.create(site)
        return cpu_seconds(lambda: runs.append(medcss("add", site, cohort, "--iterations", 10))), runs[0].peak_gib

    ordinary = costs(10)
    for count in (100, 260):
        for unit, *both in zip(("seconds", "peak GiB"), costs(count), ordinary, strict=True):
            yield f"`add` of one tiny scan: {count} structures against 10", unit, *both


def many_steps(data: Path, work: Path) -> Iterator[Row]:
    site = taught(work / "site", write_cohort(work / "train.json", range(10, 14)), "liver", "branch", 100)
    for seed in range(4):
        image, masks = patient(seed)
        nifti.write(work / "test" / str(seed) / "ct.nii.gz", image.array[0], image.affine)
        for n in range(24):
            path = work / "test" / str(seed) / "segmentations" / f"liver_{n}.nii.gz"
            nifti.write(path, masks["liver"].astype(np.uint8), image.affine)
    sites = [repeating_the_first_step(site.store.path, count) for count in (24, 1)]
    seconds = [cpu_seconds(partial(medcss, "evaluate", folder, work / "test")) for folder in sites]
    yield "`evaluate` of 4 scans: after 24 steps against one", "seconds", *seconds
    site.evaluate(work / "train.json")  # The first call of each kernel is slow.
    seconds = [cpu_seconds(partial(Site.open(folder).evaluate, work / "test")) for folder in sites]
    yield "The same, without the process's start", "seconds", *seconds


def foreign_anatomy(data: Path, work: Path) -> Iterator[Row]:
    seconds = []
    for name, structure in (("hippocampus", "anterior"), ("abdomen_mr", "liver")):
        source = data / name / "step0.json"
        cohort = write_datalist(work / f"{name}.json", source, cases_of(source)[:8])
        site = taught(work / name, cohort, structure, "branch", 200)
        seconds.append(segmenting_seconds(site, data / "abdomen_mr" / "test.json"))
    yield "An abdominal MR: a step for the hippocampus against one for the liver", "seconds to predict", *seconds


PARTS = {part.__name__: part for part in (partial_labels, many_structures, many_steps, foreign_anatomy)}
arguments = parser(__doc__)
arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
options = arguments.parse_args()
rows = [row for part in options.parts for row in PARTS[part](options.data, options.work / "scaling" / part)]
print_table(
    ("job", "cost", "hard", "ordinary", "ratio"),
    ((job, unit, f"{hard:.2f}", f"{ordinary:.2f}", f"{hard / ordinary:.1f}") for job, unit, hard, ordinary in rows),
)
