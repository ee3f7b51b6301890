"""`predict` on a generated 512 x 512 x 300 CT: beside nnU-Net's predictor, and with more and more steps."""

import shutil
from pathlib import Path

from common import medcss, parser, print_table
from copies import repeating_the_first_step
from peer import Peer, mean_dice, write_scans
from torso import ORGANS, STEPS, taught_site, write_cohort

arguments = parser(__doc__)
arguments.add_argument("--python", type=Path, help="of the peers' environment; without it, nnU-Net is left out")
arguments.add_argument("--configuration", default="2d", help="nnU-Net's. 2d is by far its quickest")
options = arguments.parse_args()
work = options.work / "torso"
site, test = taught_site(work), write_cohort(work / "test.json", [0])

shutil.rmtree(work / "masks", ignore_errors=True)
ours = medcss("predict", site, test, "-o", work / "masks")
print(f"medcss finds the eight structures with Dice {mean_dice(work / 'masks', test, list(ORGANS)):.3f}\n")
rows = [("medcss", len(STEPS), len(ORGANS), ours.seconds, ours.peak_gib)]
if options.python:
    shutil.rmtree(work / "scans", ignore_errors=True)
    write_scans(test, work / "scans")
    runs = []
    for n, names in enumerate(STEPS):
        peer = Peer("nnU-Net", options.python, work / f"nnunet-{options.configuration}-{n}")
        if not (peer.folder / "training.json").exists():  # Its speed does not depend on how well it has learned.
            peer.train(work / "train.json", names, 0.2, "--configuration", options.configuration, "--batch", 2)
        shutil.rmtree(peer.folder / "masks", ignore_errors=True)
        runs.append(peer.predict(work / "scans", peer.folder / "masks"))
    cost = sum(run.seconds for run in runs), max(run.peak_gib for run in runs)
    rows.append((f"nnU-Net {options.configuration}", len(STEPS), len(ORGANS), *cost))
for count in (1, 10):
    shutil.rmtree(work / "masks")
    timed = medcss("predict", repeating_the_first_step(site, count), test, "-o", work / "masks")
    rows.append(("medcss, the first step", count, count * len(STEPS[0]), timed.seconds, timed.peak_gib))
print_table(
    ("tool", "steps", "structures", "seconds", "peak (GiB)"), ((*r[:3], f"{r[3]:.1f}", f"{r[4]:.1f}") for r in rows)
)
print(f"Each further step adds {(rows[-1][3] / rows[-2][3] - 1) / 9:.0%} of the first one's time.")
