"""Working through many cases, of which some may be bad."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from medcss.errors import DataError, SiteError, out_of_memory_as
from medcss.io.ahead import Item, read_ahead
from medcss.io.names import listed
from medcss.io.volume import Volume
from medcss.progress import Progress
from medcss.store.folder import Store

if TYPE_CHECKING:
    from medcss.inference.ensemble import CasePrediction

log = logging.getLogger(__name__)


def each_image(
    items: Sequence[Item], load: Callable[[Item], Volume], activity: str, progress: Progress
) -> Iterator[tuple[Item, Future[Volume]]]:
    for done, loading in enumerate(read_ahead(items, load)):
        progress(activity, done / len(items))
        yield loading


def within_memory(case: str) -> AbstractContextManager[None]:
    """Make running out of memory the fault of this one case."""
    return out_of_memory_as(DataError(f"{case}: too large for the free memory. Crop it, or use a larger machine."))


def require_steps(store: Store) -> None:
    if not store.values:
        raise SiteError(f"{store.path}: has learned no structure yet. Teach it one with `medcss add`.")


def remark(case: str, prediction: "CasePrediction", image: Volume) -> None:
    """Tell of every empty mask, and of every piece that was dropped."""
    reasons = dict.fromkeys(prediction.skipped.values())
    for reason in reasons:
        names = listed(name for name in prediction.skipped if prediction.skipped[name] == reason)
        if len(prediction.skipped) == len(prediction.structures):
            raise DataError(f"{case}: no step can read it. The one for {names} cannot, since {reason}.")
        log.warning("%s: the step for %s was skipped, since %s", case, names, reason)
    if prediction.unlike:
        log.warning("%s: unlike the scans of every step, or holds none of their structures; its masks are empty", case)
        return
    if prediction.silenced:
        log.warning(
            "%s: left empty, since nothing in it is like what was learned: %s", case, listed(prediction.silenced)
        )
    explained = {*prediction.skipped, *prediction.silenced}
    if empty := [
        name for name, found in prediction.structures.items() if not found.mask.voxels and name not in explained
    ]:
        log.warning("%s: not found, so left empty: %s", case, listed(empty))
    per_ml, unit = image.voxel_size / image.voxel_ml, image.size_unit
    if dropped := [f"{name} ({len(ml)}, {sum(ml) * per_ml:.2f} {unit})" for name, ml in prediction.dropped_ml.items()]:
        log.warning("%s: stray pieces were dropped: %s", case, listed(dropped))
