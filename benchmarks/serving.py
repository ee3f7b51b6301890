"""What a request to `medcss serve` costs, against `Predictor` on the same scan in memory. It needs Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import print_table, seconds
from monailabel.client import MONAILabelClient

from medcss import Site
from medcss.io.formats.scan import FileScan


def cpu_seconds(process: subprocess.Popen) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(site: Path, scan: Path, server: subprocess.Popen, client: MONAILabelClient, repeats: int) -> list[str]:
    predictor, image = Site.open(site).predictor(), FileScan((scan,)).load()
    session = client.create_session(str(scan))["session_id"]
    actions = {
        "own": (lambda: predictor.segment(image), time.process_time),
        "held": (
            lambda: client.infer("medcss", "", {"result_extension": ".nrrd"}, session_id=session),
            lambda: cpu_seconds(server),
        ),
        "sent": (lambda: client.infer("medcss", "", {}, file=str(scan)), lambda: cpu_seconds(server)),
    }
    wall, cpu = {name: [] for name in actions}, {name: [] for name in actions}
    for _ in range(1 + repeats):  # The first round warms up.
        for name, (action, clock) in actions.items():
            before = clock()
            wall[name].append(seconds(action))
            cpu[name].append(clock() - before)
    own_wall, own_cpu = median(wall["own"][1:]), sum(cpu["own"][1:])
    ratios = [f"{median(wall[n][1:]) / own_wall:.2f} ({sum(cpu[n][1:]) / own_cpu:.2f})" for n in ("held", "sent")]
    return [" x ".join(map(str, image.shape)), f"{own_wall:.2f} ({own_cpu / repeats:.2f})", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    command = [Path(sys.executable).with_name("medcss"), "serve", arguments.site, "--port", "0"]
    with tempfile.TemporaryDirectory() as masks, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = MONAILabelClient(server.stdout.readline().split()[-1], masks)
            rows = [measure(arguments.site, scan, server, client, arguments.repeats) for scan in arguments.scans]
        finally:
            server.terminate()
    print_table(("Scan", "Predictor, s (CPU s)", "Ratio, scan held (CPU)", "Ratio, scan sent along (CPU)"), rows)


if __name__ == "__main__":
    main()
