"""What a site's statistics can do alone: segment from a bundle, teach a decoder, and merge with other hospitals'."""

import shutil
from pathlib import Path

from common import HOSPITALS, parser, print_table, seconds, tasks

from medcss import Site
from medcss.io.dataset import find_scans

arguments = parser(__doc__)
arguments.add_argument("set", choices=("glioma", "hippocampus", "head_neck", "abdomen_mr", "hospitals"))
arguments.add_argument("--site", type=Path, help="the sender, which accuracy.py left; not for `hospitals`")
arguments.add_argument("--minutes", type=float, default=0, help="for each decoder that is trained; 0 distils none")
options = arguments.parse_args()
steps, test = tasks(options.data, options.work, "glioma" if options.set == "hospitals" else options.set)
shutil.rmtree(work := options.work / f"exchange-{options.set}", ignore_errors=True)


def bundle_of(site: Site) -> Path:
    """Small cohorts may leave here, since these data are public."""
    (site.store.path / "policy.toml").write_text("min_patients = 1")
    return site.export(work / f"{site.store.path.name}.medcss").file


def receiving(name: str, *bundles: Path) -> Site:
    (site := Site.create(work / name)).import_bundles(bundles)
    return site


def row(name: str, site: Site) -> tuple[str, ...]:
    images, predictor = [case.load_image() for case in find_scans(test)[:4]], site.predictor()
    spent = seconds(lambda: list(map(predictor.segment, images))) / len(images)
    return name, f"{site.evaluate(test, history=False).mean_dice:.3f}", f"{spent:.2f}"


if options.set == "hospitals":
    sites = {key: Site.create(work / key) for key in HOSPITALS}
    for key, site in sites.items():
        site.add(options.data / HOSPITALS[key], minutes=options.minutes or 1)
    bundles = {key: bundle_of(site) for key, site in sites.items()}
    rows = [row("all three bundles", receiving("all", *bundles.values()))]
    for key, site in sites.items():
        rows.append(row(f"{key}'s decoder", site))
        site.import_bundles([bundle for other, bundle in bundles.items() if other != key])
        rows.append(row(f"{key}'s decoder and the other bundles", site))
else:
    sender = Site.open(shutil.copytree(options.site, work / "sender"))
    receiver = receiving("receiver", bundle_of(sender))
    rows = [row("sender", sender), row("bundle alone", receiver)]
    if options.minutes:
        receiver.add(unlabelled=steps[0][0], minutes=options.minutes)
        rows.append(row("after --unlabelled, on the first step's scans", receiver))
print(f"{options.set}\n")
print_table(("site", "Dice", "seconds a scan"), rows)
