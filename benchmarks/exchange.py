"""What statistics alone can do: segment from a bundle, merge, and keep a step silent on other anatomy.

It uses the `branch` sites that accuracy.py leaves in the same work folder.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from common import STEPS, medcss, parser, print_table

from medcss import Site


def bundle(data: Path, sender: Site, scratch: Path) -> None:
    sender.export(scratch / "sent.medcss")
    receiver = Site.create(scratch / "receiver")
    receiver.import_bundles([scratch / "sent.medcss"])
    sent, received = (site.evaluate(data / "test.json") for site in (sender, receiver))
    pairs = {name: (score.dice, received.structures[name].dice) for name, score in sent.structures.items()}
    pairs["mean"] = sent.mean_dice, received.mean_dice
    rows = ((name, f"{a:.3f}", f"{b:.3f}", f"{b / a:.1%}") for name, (a, b) in pairs.items())
    print_table(("structure", "sender", "bundle alone", "share"), rows)
    print(f"Largest statistics of a step: {max(len(s.read('statistics')) for s in sender.store.steps) / 1e6:.2f} MB\n")


def merging(data: Path, scratch: Path) -> None:
    listing = json.loads((data / "step1.json").read_text())
    cases = [case | {part: str(data / case[part]) for part in ("image", "label")} for case in listing["training"]]
    medcss("init", scratch / "pooled", "--method", "moments")
    timed = medcss("add", scratch / "pooled", data / "step1.json", "--structures", "mandible")
    print(f"A moments step on {len(cases)} patients: {timed.seconds:.1f} s")
    merged = Site.create(scratch / "merged", method="moments")
    for part in (cases[:16], cases[16:]):
        (scratch / "part.json").write_text(json.dumps(listing | {"training": part}))
        merged.add(scratch / "part.json", "mandible")
    first, second, whole = (
        s.statistics().moments[0] for s in (*merged.store.steps, *Site.open(scratch / "pooled").store.steps)
    )
    error = np.abs((first + second).gram - whole.gram).max() / whole.gram.max()
    print(f"Merged against pooled: largest difference in G is {error:.1e} of its largest entry\n")


def silence(data: Path, sites: dict[str, Site], scratch: Path) -> None:
    """Steps are independent of their site, so copying them into one equals adding them there."""
    both = Site.create(scratch / "both")
    for step in (step for site in sites.values() for step in site.store.steps):
        both.store.add_step(step.record, step.statistics(), step.weights())
    rows = []
    for (name, site), other in zip(sites.items(), reversed(sites), strict=True):
        own = list(site.status().structures)
        alone, together = (s.evaluate(data / name / "test.json", own).mean_dice for s in (site, both))
        cases = both.predict(data / other / "test.json", scratch / other).cases
        drawn = max(sum(case.volumes_ml[structure] for structure in own) for case in cases)
        rows.append((name, f"{alone:.4f}", f"{together:.4f}", f"{drawn:.2f}"))
    print_table(("steps", "Dice alone", "Dice in one site", "most drawn on a scan of the other (ml)"), rows)


options = parser(__doc__).parse_args()
taught = {name: Site.open(max(options.work.glob(f"{name}-branch-*"))) for name in STEPS}
with tempfile.TemporaryDirectory() as folder:
    bundle(options.data / "head_neck", taught.pop("head_neck"), Path(folder))
    merging(options.data.absolute() / "head_neck", Path(folder))
    silence(options.data, taught, Path(folder))
