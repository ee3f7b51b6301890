"""The loop of use: cohorts in turn, corrections, labels on few slices, and unlabelled scans."""

import shutil
import time
from pathlib import Path

import nibabel
import numpy as np
from common import HOSPITALS, cases_of, parser, print_table, seconds, tasks, write_datalist

from medcss import Site
from medcss.io.dataset import find_scans

PARTS = ("turns", "corrections", "sparse", "unlabelled")

arguments = parser(__doc__)
arguments.add_argument("part", choices=PARTS)
arguments.add_argument("set", choices=("glioma", "hippocampus", "head_neck", "abdomen_mr"))
arguments.add_argument("--minutes", type=float, default=1, help="for each add")
arguments.add_argument("--seed", type=int, default=0)
arguments.add_argument("--site", type=Path, help="that accuracy.py left, which `corrections` starts from")
arguments.add_argument("--unlabelled-minutes", type=float, default=10)
options = arguments.parse_args()
steps, test = tasks(options.data, options.work, options.set)
datalist, names = steps[-1]
shutil.rmtree(work := options.work / f"{options.part}-{options.set}", ignore_errors=True)
everyone = cases_of(datalist)


def listed(name: str, cases: list[dict]) -> Path:
    return write_datalist(work / f"{name}.json", datalist, cases)


def taught(name: str, *lots: list[dict], minutes: float = options.minutes, unlabelled: Path | None = None) -> Site:
    site = Site.create(work / name)
    for lot in lots:
        site.add(listed("lot", lot), names, unlabelled=unlabelled, minutes=minutes, seed=options.seed)
    return site


def dice(site: Site, data: Path = test) -> float:
    return site.evaluate(data, names, history=False).mean_dice


def patients(count: int, start: int = 0) -> list[dict]:
    """The cases of so many patients."""
    order = list(dict.fromkeys(case.get("patient", case["image"]) for case in everyone))
    chosen = np.random.default_rng(options.seed).permutation(order)[start : start + count]
    return [case for case in everyone if case.get("patient", case["image"]) in chosen]


def prediction_seconds(site: Site) -> float:
    images, predictor = [case.load_image() for case in find_scans(test)[:6]], site.predictor()
    return min(seconds(lambda: list(map(predictor.segment, images))) for _ in range(2))


def turns() -> None:
    if options.set == "glioma":
        lots, orders = {key: cases_of(options.data / file) for key, file in HOSPITALS.items()}, ("abc", "cba")
    else:
        lots, orders = {str(n): patients(5, 5 * n) for n in range(4)}, ("0123",)
    at_once = taught("at-once", [case for lot in lots.values() for case in lot], minutes=options.minutes * len(lots))
    rows, once = [("at once", f"{dice(at_once):.3f}", "1.00")], prediction_seconds(at_once)
    for order in orders:
        site = taught(order, *map(lots.get, order))
        history = [np.mean(list(row.values())) for row in site.evaluate(test, names).dice_after_step.values()]
        rows.append((order, ", ".join(f"{value:.3f}" for value in history), f"{prediction_seconds(site) / once:.2f}"))
    print_table(("order", "Dice after each step", "time to predict"), rows)


def corrections() -> None:
    """The two worst test scans are corrected, and the others stay test scans."""
    site, cases = Site.open(shutil.copytree(options.site, work / "site")), cases_of(test)
    scores = [dice(site, listed("one", [case])) for case in cases]
    order = [cases[number] for number in np.argsort(scores)]
    groups, before = (listed("worst", order[:2]), listed("rest", order[2:])), np.sort(scores)
    started = time.monotonic()
    site.add(groups[0], names, seed=options.seed)
    spent = time.monotonic() - started
    rows = zip(("the two worst", "the others"), (before[:2].mean(), before[2:].mean()), groups, strict=True)
    print_table(("scans", "before", "after"), ((n, f"{old:.3f}", f"{dice(site, own):.3f}") for n, old, own in rows))
    print(f"The correction took {spent:.0f} s.")


def sparse() -> None:
    every, thinned = 3 if options.set == "abdomen_mr" else 5, []
    work.mkdir(parents=True)
    for number, case in enumerate(everyone):
        label = nibabel.load(case["label"])
        axis = int(np.flatnonzero(nibabel.io_orientation(label.affine)[:, 0] == 2)[0])
        array = np.asarray(label.dataobj).copy()
        np.moveaxis(array, axis, 0)[(np.arange(array.shape[axis]) + number) % every > 0] = 0
        nibabel.Nifti1Image(array, label.affine).to_filename(file := (work / f"{number}.nii.gz").absolute())
        thinned.append(case | {"label": str(file)})
    lots = {"all": everyone, f"one in {every}": thinned}
    print_table(("labelled slices", "Dice"), ((name, f"{dice(taught(name, lot)):.3f}") for name, lot in lots.items()))


def unlabelled() -> None:
    few = patients(3)
    scans = listed("unlabelled", [case for case in everyone if case not in few])
    sites = {
        "3 labelled": taught("few", few),
        "3 labelled, the rest unlabelled": taught("self", few, minutes=options.unlabelled_minutes, unlabelled=scans),
    }
    print_table(("patients", "Dice"), ((name, f"{dice(site):.3f}") for name, site in sites.items()))


print(f"{options.part}, {options.set}, seed {options.seed}\n")
dict(zip(PARTS, (turns, corrections, sparse, unlabelled), strict=True))[options.part]()
