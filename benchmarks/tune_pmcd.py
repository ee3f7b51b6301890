"""Compare the readings of PMCD's prototype loss on head-and-neck CT, at the sites' preset. No test patient is read.

    python benchmarks/tune_pmcd.py DATA WORK

Two steps are learned, and the third step's patients are held back and scored.
"""

import json

import tomli_w
from common import STEPS, parser, print_table

from medcss.protocols.benchmark import Benchmark

HELD_BACK = 10
READINGS = {
    "anchors": {"prototype_weight": 0.1, "prototype_update": "iteration", "old_pixel_mean": False},
    "static": {"prototype_weight": 0.1, "prototype_update": "never", "old_pixel_mean": False},
    "printed": {"prototype_weight": 0.5, "prototype_update": "phase", "old_pixel_mean": True},
}

arguments = parser(__doc__)
arguments.add_argument("--iterations", type=int, default=300)
options = arguments.parse_args()
source, work = (options.data / "head_neck").resolve(), options.work / "pmcd"
work.mkdir(parents=True, exist_ok=True)
for given, name, count in (("step0", "step0", None), ("step1", "step1", None), ("step2", "test", HELD_BACK)):
    datalist = json.loads((source / f"{given}.json").read_text())
    cases = [case | {key: str(source / case[key]) for key in ("image", "label")} for case in datalist["training"]]
    (work / f"{name}.json").write_text(json.dumps(datalist | {"training": cases[:count]}))


def row(reading: str) -> tuple[str, ...]:
    (config := work / f"{reading}.toml").write_text(tomli_w.dumps({"pmcd": READINGS[reading]}))
    protocol = "/".join(STEPS["head_neck"][:2])
    job = Benchmark("medical", work, protocol, method="pmcd", config=config, iterations=options.iterations)
    results = job.run(work / reading)
    return reading, *(f"{x:.1f}" for x in (results.dice.old, results.dice.new, results.dice.all, results.forgetting))


print_table(("reading", "Dice old", "Dice new", "Dice all", "forgetting"), map(row, READINGS))
