"""`add`: learn a step, and store it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from medcss.errors import ConfigError, DataError, SiteError
from medcss.io.dataset import Dataset, read_dataset
from medcss.io.names import listed
from medcss.privacy.screening import screen_names
from medcss.progress import Progress
from medcss.store.folder import Store, StoredStep
from medcss.store.index import CHECKPOINT
from medcss.store.schema import MAX_NAME_LENGTH
from medcss.training.budget import TrainingBudget


def add_step(
    store: Store,
    data: Path | Dataset,
    structures: str | Sequence[str] | None,
    budget: TrainingBudget,
    seed: int,
    progress: Progress,
    trust_labels: bool,
) -> StoredStep | None:
    if not 0 <= seed < 1 << 32:
        raise ConfigError(f"--seed: {seed} is out of range. Give a number from 0 to 4294967295.")
    known = list(store.values)
    dataset = (
        data
        if isinstance(data, Dataset)
        else read_dataset(data, structures, styles=store.config.structures, known=known)
    )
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
        )
        learned = fit_step(request)
        if learned is None:
            return None
        step = store.add_step(learned.record, learned.statistics(), learned.weights())
        checkpoint.unlink(missing_ok=True)
        return step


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
