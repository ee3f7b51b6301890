"""What the benchmarks share: the data sets' steps, and timed runs of the command line."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

STEPS = {
    "head_neck": ("brainstem,spinal_cord", "mandible", "right_parotid,left_parotid"),
    "hippocampus": ("anterior", "posterior"),
    "abdomen_mr": ("liver", "right_kidney,left_kidney,spleen"),
}
HOSPITALS = {hospital: f"glioma/hospital_{hospital}.json" for hospital in "abc"}


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_gib: float

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def run(*command: object) -> Run:
    """The wall-clock time and peak memory of a whole process. It needs Linux."""
    started = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return Run(output, time.monotonic() - started, usage.ru_maxrss / 2**20)


def medcss(*arguments: object) -> Run:
    return run(Path(sys.executable).with_name("medcss"), *arguments)


def seconds(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return time.monotonic() - started


def parser(description: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the folder that holds the data sets")
    arguments.add_argument("work", type=Path, help="a folder for the sites, which the benchmarks share")
    return arguments


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def cases_of(*datalists: Path) -> list[dict]:
    """Their training cases, with absolute paths."""
    return [
        case | {part: str((datalist.parent / case[part]).absolute()) for part in ("image", "label")}
        for datalist in datalists
        for case in json.loads(datalist.read_text())["training"]
    ]


def write_datalist(file: Path, like: Path, cases: Sequence[dict], **more: object) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(json.loads(like.read_text()) | {"training": list(cases)} | more))
    return file


def tasks(data: Path, work: Path, name: str) -> tuple[list[tuple[Path, str | None]], Path]:
    """A data set's steps, each as its labelled scans and its structures, and its test set."""
    if name == "fetal_head":
        return [(data / name / "train", None)], data / name / "test"
    if name == "glioma":
        lists = [data / file for file in HOSPITALS.values()]
        steps = [(write_datalist(work / "glioma.json", lists[0], cases_of(*lists)), "tumour")]
    else:
        steps = [(data / name / f"step{n}.json", names) for n, names in enumerate(STEPS.get(name, [None]))]
    return steps, data / name / "test.json"
