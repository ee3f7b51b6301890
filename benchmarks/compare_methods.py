"""Run several methods on one protocol, and print a Markdown table of them.

    python benchmarks/compare_methods.py voc ROOT --protocol 15-5 -o runs/voc finetune star star:no-ocfm joint

Runs share their first steps, and finished ones are not trained again, so the list can grow from call to call.
"""

import argparse
import sys
from pathlib import Path

from medcss.protocols import table
from medcss.protocols.benchmark import Benchmark

EVERY = ("finetune", "lwf", "mib", "plop", "ssul", "dkd", "pmcd", "star", "star-m", "branch", "moments", "joint")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("root", type=Path)
    parser.add_argument("methods", nargs="*", default=EVERY, metavar="METHOD[:ABLATION]")
    parser.add_argument("--protocol", required=True)
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--iterations", type=int)
    given = parser.parse_intermixed_args()
    runs = []
    for name in given.methods:
        method, _, ablation = name.partition(":")
        options = {"config": given.config, "iterations": given.iterations, "ablation": ablation or None}
        job = Benchmark(given.dataset, given.root, given.protocol, method=method, **options)
        runs.append(job.run(given.output / name.replace(":", "_")))
        print(*table.rows(runs[-1:])[1], sep="\t", file=sys.stderr, flush=True)
    print(f"{runs[0].task}; {runs[0].hardware}\n\n{table.markdown(table.rows(runs))}")


if __name__ == "__main__":
    main()
