"""The loop of use: cohorts in turn, corrections, labels on few slices, and unlabelled scans."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from common import HOSPITALS, cases_of, parser, print_table, seconds, tasks, write_datalist
from few_labels import IGNORE, every_nth_slice, redrawn, scribbles

from medcss import Site
from medcss.io.dataset import find_scans

arguments = parser(__doc__)
arguments.add_argument("part", choices=("turns", "ten_steps", "corrections", "sparse", "unlabelled"))
arguments.add_argument("set", choices=("glioma", "hippocampus", "head_neck", "abdomen_mr"))
arguments.add_argument("--minutes", type=float, default=1, help="for each add")
arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
arguments.add_argument("--unlabelled-minutes", type=float, default=10)
arguments.add_argument(
    "--sites", help="those that accuracy.py left, with {} for the seed: `corrections` and `turns` need not train them"
)
options = arguments.parse_args()
steps, test = tasks(options.data, options.work, options.set)
datalist, names = steps[-1]
everyone = cases_of(datalist)

Figures = Iterator[tuple[str, float]]


def dice(site: Site, data: Path = test) -> float:
    return site.evaluate(data, names, history=False).mean_dice


def prediction_seconds(site: Site) -> float:
    images, predictor = [case.load_image() for case in find_scans(test)[:6]], site.predictor()
    return min(seconds(lambda: list(map(predictor.segment, images))) for _ in range(2))


@dataclass(frozen=True)
class Trial:
    seed: int

    @property
    def work(self) -> Path:
        return options.work / f"{options.part}-{options.set}-seed{self.seed}"

    def turns(self) -> Figures:
        if options.set == "glioma":
            lots, orders = {key: cases_of(options.data / file) for key, file in HOSPITALS.items()}, ("abc", "cba")
        else:
            lots, orders = {str(n + 1): self.patients(5, 5 * n) for n in range(4)}, ("1234",)
        yield "at once", dice(self.at_once([case for lot in lots.values() for case in lot], len(lots)))
        for order in orders:
            history = self.taught(order, *map(lots.get, order)).evaluate(test, names).dice_after_step
            for count, row in enumerate(history.values(), 1):
                yield f"after {', '.join(order[:count])}", float(np.mean(list(row.values())))

    def ten_steps(self) -> Figures:
        """Nine steps of two patients and few iterations follow the first."""
        site = self.taught("site", self.patients(12))
        before = prediction_seconds(site)
        for start in range(12, 30, 2):
            site.add(self.listed("lot", self.patients(2, start)), names, iterations=30, seed=self.seed)
        yield "time to predict, against one step", prediction_seconds(site) / before

    def corrections(self) -> Figures:
        """The two worst test scans are corrected, and the others stay test scans."""
        site, cases = self.at_once(everyone, 3), cases_of(test)
        order = [cases[number] for number in np.argsort([dice(site, self.listed("one", [case])) for case in cases])]
        groups = {"the two worst": self.listed("worst", order[:2]), "the others": self.listed("rest", order[2:])}
        yield from ((f"{name}, before", dice(site, own)) for name, own in groups.items())
        yield "seconds", seconds(lambda: site.add(groups["the two worst"], names, seed=self.seed))
        yield from ((f"{name}, after", dice(site, own)) for name, own in groups.items())

    def sparse(self) -> Figures:
        every = 3 if options.set == "abdomen_mr" else 5
        yield "full labels", dice(self.taught("full", everyone))
        for name, draw in {
            f"1 slice in {every}": partial(every_nth_slice, every=every),
            "scribbles": scribbles,
        }.items():
            yield name, dice(self.taught(name, redrawn(everyone, draw, self.work / "labels", self.seed)))

    def unlabelled(self) -> Figures:
        few = self.patients(3)
        scans = self.listed("unlabelled", [case for case in everyone if case not in few])
        yield "3 labelled", dice(self.taught("few", few))
        yield "the rest unlabelled", dice(self.taught("self", few, minutes=options.unlabelled_minutes, scans=scans))

    def at_once(self, cases: list[dict], lots: int) -> Site:
        if options.sites:
            return Site.open(shutil.copytree(options.sites.format(self.seed), self.work / "at-once"))
        return self.taught("at-once", cases, minutes=options.minutes * lots)

    def taught(self, name: str, *lots: list[dict], minutes: float = options.minutes, scans: Path | None = None) -> Site:
        site = Site.create(self.work / name)
        for lot in lots:
            site.add(self.listed("lot", lot), names, unlabelled=scans, minutes=minutes, seed=self.seed)
        return site

    def listed(self, name: str, cases: list[dict]) -> Path:
        labels = json.loads(datalist.read_text())["labels"] | {str(IGNORE): "ignore"}
        return write_datalist(self.work / f"{name}.json", datalist, cases, labels=labels)

    def patients(self, count: int, start: int = 0) -> list[dict]:
        """The cases of so many patients."""
        order = list(dict.fromkeys(case.get("patient", case["image"]) for case in everyone))
        chosen = np.random.default_rng(self.seed).permutation(order)[start : start + count]
        return [case for case in everyone if case.get("patient", case["image"]) in chosen]


figures: dict[str, list[float]] = {}
for trial in map(Trial, options.seeds):
    shutil.rmtree(trial.work, ignore_errors=True)
    for label, value in getattr(trial, options.part)():
        figures.setdefault(label, []).append(value)
print_table(
    (f"{options.part}, {options.set}", "mean", *(f"seed {seed}" for seed in options.seeds)),
    ((label, *(f"{value:.3f}" for value in (np.mean(values), *values))) for label, values in figures.items()),
)
