"""Peak memory of `add` on a cohort that outgrows the cache: many generated 512 x 512 x 300 CTs."""

import shutil

from common import medcss, parser, print_table
from torso import write_cohort

arguments = parser(__doc__)
arguments.add_argument("--cases", type=int, default=80)
options = arguments.parse_args()
work = options.work / "torso"
cohort = write_cohort(work / "many.json", [n % 3 for n in range(options.cases)])
shutil.rmtree(site := work / "large-cohort", ignore_errors=True)
medcss("init", site)
added = medcss("add", site, cohort, "--structures", "spinal_cord", "--iterations", 200, "--json")
view = added.json["plan"]["view"]
row = options.cases, f"{view['pixel_mm']} x {view['slice_mm']}", f"{added.seconds:.0f}", f"{added.peak_gib:.1f}"
print_table(("cases", "plan (mm)", "seconds", "peak (GiB)"), [row])
