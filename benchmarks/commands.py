"""Start-up against `import torch`, and the other commands through the command line and the API, small and large.

It uses the hippocampus and head_neck `branch` sites that accuracy.py leaves in the same work folder. Small input is the
hippocampus test set, and large input is one generated 512 x 512 x 300 CT.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from common import medcss, parser, print_table, run, seconds
from torso import taught_site, write_cohort

from medcss import Site
from medcss.io.check import check
from medcss.io.convert import convert

options = parser(__doc__).parse_args()
small, three_steps = (max(options.work.glob(f"{name}-branch-*")) for name in ("hippocampus", "head_neck"))


def start_up() -> None:
    torch = min(run(sys.executable, "-c", "import torch").seconds for _ in range(3))
    commands = (["--help"], ["status", three_steps], ["audit", three_steps])
    times = {command[0]: min(medcss(*command).seconds for _ in range(3)) for command in commands}
    rows = ((f"`{name}`", f"{s:.2f}", f"{s / torch:.2f}") for name, s in times.items())
    print_table(("command", "seconds", "of `import torch`"), rows)


def timed(original: Path, data: Path, scan: Path, *, api: bool) -> dict[str, float]:
    """The API is timed in a process that has already imported everything."""
    with tempfile.TemporaryDirectory() as folder:
        site, other, bundle, masks, copy = (Path(folder, n) for n in ("a", "b", "a.medcss", "masks", "a.nii.gz"))
        shutil.copytree(original, site)
        (site / "policy.toml").write_text("min_patients = 2")  # The generated cohort is no larger.
        commands = {
            "init": ([other], lambda: Site.create(other)),
            "check": ([data], lambda: check(data)),
            "convert": ([scan, "-o", copy], lambda: convert(scan, copy)),
            "predict": ([site, data, "-o", masks], lambda: Site.open(site).predict(data, masks)),
            "evaluate": ([site, data], lambda: Site.open(site).evaluate(data)),
            "export": ([site, "-o", bundle], lambda: Site.open(site).export(bundle)),
            "import": ([other, bundle], lambda: Site.open(other).import_bundles([bundle])),
            "remove": ([site, "--step", 0, "--yes"], lambda: Site.open(site).remove(0)),
        }
        return {
            name: seconds(call) if api else medcss(name, *words).seconds for name, (words, call) in commands.items()
        }


start_up()
torso, crops = options.work / "torso", options.data / "hippocampus"
inputs = [
    (small, crops / "test.json", crops / "imagesTr/hippocampus_001.nii.gz"),
    (taught_site(torso), write_cohort(torso / "test.json", [0]), torso / "generated/image0.nii.gz"),
]
timed(*inputs[0], api=True)
columns = [timed(*given, api=api) for given in inputs for api in (False, True)]
rows = ((f"`{name}`", *(f"{column[name]:.2f}" for column in columns)) for name in columns[0])
print_table(("command", "small, CLI", "small, API", "large, CLI", "large, API"), rows)
