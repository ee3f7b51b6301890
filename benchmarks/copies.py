"""Sites of many steps, for the price of training one."""

import secrets
import shutil
from pathlib import Path

from medcss import Site
from medcss.memory.statistics import Statistics


def repeating_the_first_step(site: Path, count: int) -> Path:
    """Copy n calls its structures NAME_n. They are its own, so it costs what another such step would."""
    shutil.rmtree(folder := site.with_name(f"{count}-steps"), ignore_errors=True)
    store, first = Site.create(folder).store, Site.open(site).store.steps[0]
    for n in range(count):
        rename = lambda name, n=n: f"{name}_{n}"  # noqa: E731
        record = first.record.renamed(rename).model_copy(update={"id": secrets.token_hex(16)})
        store.add_step(record, Statistics(first.statistics().prototypes).renamed(rename), first.weights())
    return folder
