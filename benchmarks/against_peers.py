"""Time to accuracy: the peers learn each step for --minutes, and medcss for a tenth of that.

A peer's finished result stays in WORK, so that an interrupted comparison goes on where it stopped.
"""

import json
import os
import shutil
from pathlib import Path

from common import STEPS, medcss, parser, print_table
from peer import SCRIPTS, Peer, mean_dice, write_scans

# nnU-Net plans for an 8 GB GPU. These smaller patches and batches let a CPU make thousands of updates.
NNUNET_ON_A_CPU = {
    "head_neck": "--gigabytes 1 --batch 2 --patch 48 32 32",
    "hippocampus": "--batch 2 --patch 32 40 32",
    "abdomen_mr": "--configuration 2d --batch 2",
}

arguments = parser(__doc__)
arguments.add_argument("set", choices=STEPS)
arguments.add_argument("--python", type=Path, required=True, help="of the peers' environment")
arguments.add_argument("--peers", nargs="*", choices=SCRIPTS, default=list(SCRIPTS))
arguments.add_argument("--steps", nargs="+", type=int)
arguments.add_argument("--minutes", type=float, default=30)
options = arguments.parse_args()
data, cores = options.data / options.set, len(os.sched_getaffinity(0))
test = data / "test.json"


def by_peer(name: str, datalist: Path, names: list[str], folder: Path) -> dict:
    if not (result := folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        peer = Peer(name, options.python, folder)
        fitted = NNUNET_ON_A_CPU[options.set].split() if name == "nnU-Net" else []
        facts = peer.train(datalist, names, options.minutes, *fitted)
        write_scans(test, folder / "test")
        peer.predict(folder / "test", folder / "masks")
        result.write_text(json.dumps(facts | {"dice": mean_dice(folder / "masks", test, names)}))
    return json.loads(result.read_text()) | {"minutes": options.minutes}


def by_medcss(datalist: Path, names: list[str], folder: Path) -> dict:
    shutil.rmtree(folder, ignore_errors=True)
    site, minutes = folder / "site", options.minutes / 10
    medcss("init", site)
    added = medcss("add", site, datalist, "--structures", ",".join(names), "--minutes", minutes, "--json").json
    medcss("predict", site, test, "-o", folder / "masks")
    return added | {"minutes": minutes, "dice": mean_dice(folder / "masks", test, names)}


rows = []
for step in options.steps or range(len(STEPS[options.set])):
    task = data / f"step{step}.json", STEPS[options.set][step].split(",")
    work = options.work / f"peers-{options.set}-{step}-{options.minutes:g}min-{cores}cores"
    results = {name: by_peer(name, *task, work / name) for name in options.peers}
    results["medcss"] = by_medcss(*task, work / "medcss")
    rows += [(step, name, f"{r['minutes']:g}", r["iterations"], f"{r['dice']:.3f}") for name, r in results.items()]
print(f"{options.set}, on {cores} core(s)\n")
print_table(("step", "tool", "minutes", "iterations", "Dice"), rows)
