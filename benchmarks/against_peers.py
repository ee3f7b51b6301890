"""Time to accuracy: the peers learn each step for --minutes, and medcss for each of --ours.

A peer's finished result stays in WORK, so that an interrupted comparison goes on where it stopped.
"""

import json
import os
import shutil
from pathlib import Path

import torch
from common import medcss, parser, print_table, tasks
from peer import SCRIPTS, Peer, mean_dice, write_scans

NNUNET = {
    "head_neck": "",
    "hippocampus": "",
    "abdomen_mr": "--configuration 2d",
    "glioma": "--configuration 2d --mirror",
}
# nnU-Net plans for an 8 GB GPU. These smaller patches and batches let a CPU make thousands of updates.
ON_A_CPU = {
    "head_neck": "--gigabytes 1 --batch 2 --patch 48 32 32",
    "hippocampus": "--batch 2 --patch 32 40 32",
    "abdomen_mr": "--batch 2",
    "glioma": "--batch 4",
}

arguments = parser(__doc__)
arguments.add_argument("set", choices=NNUNET)
arguments.add_argument("--python", type=Path, required=True, help="of the peers' environment")
arguments.add_argument("--peers", nargs="*", choices=SCRIPTS, default=list(SCRIPTS))
arguments.add_argument("--steps", nargs="+", type=int)
arguments.add_argument("--minutes", type=float, default=30)
arguments.add_argument("--ours", nargs="*", type=float, default=[3], help="the minutes of each run of medcss")
options = arguments.parse_args()
steps, test = tasks(options.data, options.work, options.set)
on_gpu = torch.cuda.is_available()
hardware = "gpu" if on_gpu else f"{len(os.sched_getaffinity(0))}cores"


def by_peer(name: str, datalist: Path, names: list[str], folder: Path) -> dict:
    if not (result := folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        peer = Peer(name, options.python, folder)
        fitted = NNUNET[options.set].split() + ([] if on_gpu else ON_A_CPU[options.set].split())
        facts = peer.train(datalist, names, options.minutes, *(fitted if name == "nnU-Net" else ()))
        write_scans(test, folder / "test")
        peer.predict(folder / "test", folder / "masks")
        result.write_text(json.dumps(facts | {"dice": mean_dice(folder / "masks", test, names)}))
    return json.loads(result.read_text()) | {"tool": name, "minutes": options.minutes}


def by_medcss(minutes: float, datalist: Path, names: list[str], folder: Path) -> dict:
    shutil.rmtree(folder, ignore_errors=True)
    medcss("init", site := folder / "site")
    added = medcss("add", site, datalist, "--structures", ",".join(names), "--minutes", minutes, "--json").json
    medcss("predict", site, test, "-o", folder / "masks")
    return added | {"tool": "medcss", "minutes": minutes, "dice": mean_dice(folder / "masks", test, names)}


rows = []
for step in options.steps or range(len(steps)):
    task = steps[step][0], steps[step][1].split(",")
    work = options.work / f"peers-{options.set}-{step}-{options.minutes:g}min-{hardware}"
    results = [by_peer(name, *task, work / name) for name in options.peers]
    results += [by_medcss(minutes, *task, work / f"medcss-{minutes:g}") for minutes in options.ours]
    rows += [(step, r["tool"], f"{r['minutes']:g}", r["iterations"], f"{r['dice']:.3f}") for r in results]
print(f"{options.set}, on {hardware}\n")
print_table(("step", "tool", "minutes", "iterations", "Dice"), rows)
