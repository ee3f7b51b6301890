"""`add`: learn a step, and store it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from medcss.errors import ConfigError, DataError, SiteError
from medcss.io.channel_names import ChannelSets
from medcss.io.dataset import Case, Dataset, find_scans, read_dataset
from medcss.io.names import Selection, listed
from medcss.kinds import DECODER
from medcss.privacy.screening import screen_names
from medcss.progress import Progress
from medcss.site.batches import require_steps
from medcss.site.renaming import known_structure
from medcss.store.folder import Store, StoredStep
from medcss.store.index import CHECKPOINT
from medcss.store.schema import MAX_NAME_LENGTH
from medcss.training.budget import TrainingBudget, require_seed


def add_step(
    store: Store,
    data: Path | Dataset | None,
    structures: str | Sequence[str] | None,
    budget: TrainingBudget,
    seed: int,
    progress: Progress,
    trust_labels: bool,
    *,
    unlabelled: Path | None = None,
    reviewed: bool = False,
) -> StoredStep | None:
    require_seed(seed)
    if unlabelled and store.config.kind != DECODER:
        raise ConfigError(f"--unlabelled: a {store.config.method} site cannot learn from these. Use a branch site.")
    channels = [store.config.dicom.channels] if store.config.dicom.channels else store.channel_sets or None
    if isinstance(data, Path):
        styles, known = store.config.structures, list(store.values)
        dataset = read_dataset(data, structures, styles=styles, known=known, reviewed=reviewed, channels=channels)
    else:
        dataset = data or _to_distil(store, structures, unlabelled)
    scans = _unlabelled_scans(unlabelled, dataset, channels) if unlabelled else []
    _refuse_conflicts(store, dataset)

    from medcss.steps.fitting import Request, fit_step
    from medcss.training.distributed import Ranks

    with store.writing() if Ranks.current().first else nullcontext():
        _refuse_conflicts(store, dataset)  # Another process may have added a step since the site was opened.
        steps, checkpoint = store.usable_steps, store.path / CHECKPOINT
        request = Request(
            store.config,
            dataset,
            steps,
            budget,
            seed=seed,
            progress=progress,
            checkpoint=checkpoint,
            check_labels=not trust_labels,
            unlabelled=scans,
            erasable=store.erasable,
        )
        learned = fit_step(request)
        if learned is None:
            return None
        step = store.add_step(learned.record, learned.statistics(), learned.trained)
        checkpoint.unlink(missing_ok=True)
        return step


def _to_distil(store: Store, structures: str | Sequence[str] | None, unlabelled: Path | None) -> Dataset:
    """No cases, and the structures that a decoder may be fitted to."""
    if unlabelled is None:
        raise ConfigError("there is nothing to learn from. Name a data set, or scans with --unlabelled.")
    require_steps(store)
    wanted = [known_structure(store, name) for name in Selection.parse(structures).names]
    return Dataset((), tuple(wanted or store.values))


def _unlabelled_scans(where: Path, dataset: Dataset, channels: ChannelSets | None) -> list[Case]:
    """Without those that are also among the labelled ones."""
    if channels is None:  # The labelled cases have decided which series are joined.
        channels = [dataset.cases[0].load_image().channel_names]
    cases = find_scans(where, channels=[names for names in channels if names])
    labelled = {file.resolve() for case in dataset.cases for file in case.scan.files}
    if scans := [case for case in cases if labelled.isdisjoint(file.resolve() for file in case.scan.files)]:
        return scans
    raise DataError(f"{where}: all of its scans are among the labelled ones. Give other scans, or leave it out.")


def _refuse_conflicts(store: Store, dataset: Dataset) -> None:
    screen_names(dataset.structures, "the data set")
    method, trains_encoder = store.config.method, store.config.kind.trains_encoder
    for step in store.steps:
        if step.record.method != method and (step.record.kind.trains_encoder or trains_encoder):
            raise SiteError(
                f"{store.path}: its config.toml says {method}, but step {step.number} is {step.record.method}. Put the"
                " method back, or start another site with `medcss init --method`."
            )
    if trains_encoder and (known := [name for name in dataset.structures if name in store.values]):
        raise DataError(
            f"'{known[0]}' is already learned, and a {method} site learns each structure once. The site has:"
            f" {listed(store.values)}. Name only new ones with --structures."
        )
    if long := [name for name in dataset.structures if len(name) > MAX_NAME_LENGTH]:
        raise DataError(f"'{long[0][:40]}…' is longer than {MAX_NAME_LENGTH} characters. Give it a shorter alias.")
