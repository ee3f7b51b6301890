"""Teach a site each step of a data set under --minutes, and score it on the test patients."""

from pathlib import Path

from common import STEPS, medcss, parser, print_table

arguments = parser(__doc__)
arguments.add_argument("set", choices=STEPS)
arguments.add_argument("--method", default="branch")
arguments.add_argument("--minutes", type=float, default=3)
arguments.add_argument("--steps", nargs="+", type=int, help="only these")
arguments.add_argument("--config", type=Path)
options = arguments.parse_args()

steps = {n: names for n, names in enumerate(STEPS[options.set]) if not options.steps or n in options.steps}
name = f"{options.set}{''.join(map(str, options.steps or ()))}-{options.method}-{options.minutes:g}"
data, site = options.data / options.set, options.work / (f"{name}-{options.config.stem}" if options.config else name)
medcss("init", site, "--method", options.method, *(["--config", options.config] if options.config else []))
adds = [
    medcss("add", site, data / f"step{n}.json", "--structures", names, "--minutes", options.minutes, "--json")
    for n, names in steps.items()
]
scores = medcss("evaluate", site, data / "test.json", "--json").json
history = list(scores["dice_after_step"].values())
first = {name: next(row[name] for row in history if name in row) for name in history[-1]}

print(f"{site.name}: iterations {[add.json['iterations'] for add in adds]}\n")
print_table(
    ("structure", "Dice when learned", "Dice at the end", "HD95 (mm)", "surface Dice"),
    (
        (
            name,
            f"{first[name]:.3f}",
            f"{s['dice']:.3f}",
            s["hd95_mm"] and round(s["hd95_mm"], 1),
            f"{s['surface_dice']:.3f}",
        )
        for name, s in scores["structures"].items()
    ),
)
loss = max(first[name] - history[-1][name] for name in first)
cost = (f"{max(add.seconds for add in adds):.0f}", f"{max(add.peak_gib for add in adds):.1f}")
print_table(
    ("data", "method", "minutes a step", "mean Dice", "largest loss", "longest add (s)", "peak (GiB)"),
    [(options.set, options.method, f"{options.minutes:g}", f"{scores['mean_dice']:.3f}", f"{loss:.3f}", *cost)],
)
