"""Teach a site each step of a data set under --minutes, and score it on the test patients."""

import shutil
import time
from pathlib import Path

import numpy as np
from common import STEPS, medcss, parser, print_table, tasks
from scipy import ndimage, spatial, stats

from medcss import Site
from medcss.io.dataset import read_dataset

arguments = parser(__doc__)
arguments.add_argument("set", choices=[*STEPS, "glioma", "cortex", "fetal_head"])
arguments.add_argument("--method", default="branch")
arguments.add_argument("--minutes", type=float, default=3)
arguments.add_argument("--seed", type=int, default=0)
arguments.add_argument("--steps", nargs="+", type=int, help="only these")
arguments.add_argument("--config", type=Path)
options = arguments.parse_args()


def farthest_piece_mm(found: np.ndarray, truth: np.ndarray, spacing: np.ndarray) -> float:
    pieces, count = ndimage.label(found, np.ones((3, 3, 3)))
    apart = set(range(1, count + 1)) - set(np.unique(pieces[truth]))
    if not apart or not truth.any():
        return 0.0
    organ = spatial.KDTree(np.argwhere(truth) * spacing)
    return max(organ.query(np.argwhere(pieces == piece) * spacing)[0].min() for piece in apart)


def loaded(site: Path, test: Path) -> tuple[float, float]:
    """The median seconds that a scan takes once the models are loaded, and the farthest stray piece of any mask."""
    predictor, times, farthest = Site.open(site).predictor(), [], 0.0
    for case in read_dataset(test).cases:
        image, started = case.load_image(), time.monotonic()
        masks = predictor.segment(image).masks
        times.append(time.monotonic() - started)
        for name, truth in case.load_labels(image, list(masks)).masks.items():
            farthest = max(farthest, farthest_piece_mm(masks[name].full(), truth.full(), image.spacing))
    return float(np.median(times)), farthest


steps, test = tasks(options.data, options.work, options.set)
name = f"{options.set}{''.join(map(str, options.steps or ()))}-{options.method}-{options.minutes:g}-seed{options.seed}"
shutil.rmtree(site := options.work / (f"{name}-{options.config.stem}" if options.config else name), ignore_errors=True)
medcss("init", site, "--method", options.method, *(["--config", options.config] if options.config else []))
budget = "--minutes", options.minutes, "--seed", options.seed, "--json"
adds = [
    medcss("add", site, labelled, *(["--structures", names] if names else []), *budget)
    for number, (labelled, names) in enumerate(steps)
    if not options.steps or number in options.steps
]
scores = medcss("evaluate", site, test, "--json").json
history = list(scores["dice_after_step"].values())
first = {name: next(row[name] for row in history if name in row) for name in history[-1]}

print(f"{site.name}: iterations {[add.json['iterations'] for add in adds]}\n")
print_table(
    ("structure", "Dice when learned", "Dice at the end", "one empty", "HD95"),
    (
        (name, f"{first[name]:.3f}", f"{s['dice']:.3f}", s["one_empty"], s["hd95_mm"] and round(s["hd95_mm"], 1))
        for name, s in scores["structures"].items()
    ),
)
dice, confidence = np.array([(c["dice"], c["confidence"]) for c in scores["cases"] if c["dice"] is not None]).T
seconds, farthest = loaded(site, test)
row = {
    "data": options.set,
    "minutes a step": f"{options.minutes:g}",
    "mean Dice": f"{scores['mean_dice']:.3f}",
    "95% interval": " to ".join(f"{end:.3f}" for end in scores["mean_dice_interval"] or ()),
    "largest loss": f"{max(first[name] - history[-1][name] for name in first):.3f}",
    "confidence: Spearman": f"{stats.spearmanr(confidence, dice).statistic:.2f}",
    "mean error": f"{np.abs(confidence - dice).mean():.3f}",
    "farthest piece (mm)": f"{farthest:.0f}",
    "seconds a scan": f"{seconds:.2f}",
    "longest add (s)": f"{max(add.seconds for add in adds):.0f}",
    "peak (GiB)": f"{max(add.peak_gib for add in adds):.1f}",
}
print_table(list(row), [list(row.values())])
