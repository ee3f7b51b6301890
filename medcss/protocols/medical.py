"""Experiments on scans: each step is a datalist of its own, learned exactly as a site would learn it."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch

from medcss.errors import ConfigError, DataError
from medcss.evaluation.metrics import dice
from medcss.io.check import check_dataset
from medcss.io.dataset import Case, Dataset, read_dataset
from medcss.memory.statistics import Statistics
from medcss.pictures.overlay import Sheet
from medcss.protocols.results import Overlap
from medcss.protocols.settings import Experiment
from medcss.protocols.splits import keep_images
from medcss.protocols.study import MEMORY, ProtocolStep, Report, Study, Tensors, as_statistics, as_tensor, fingerprint
from medcss.steps.fitting import Request, fit_step
from medcss.steps.loading import load_ensemble
from medcss.steps.step import FittedStep
from medcss.store.schema import StepRecord
from medcss.training.budget import TrainingBudget
from medcss.training.distributed import Ranks

SHOWN = 12
ITERATIONS_AN_EPOCH = 100


class MedicalStudy(Study):
    def __init__(self, root: Path, protocol: str, experiment: Experiment) -> None:
        self.experiment, self.learned = experiment, list[FittedStep]()
        self.cohorts, self.test = _read(root, protocol, experiment)
        self.old = self.cohorts[0].structures
        lengths = [experiment.schedule.length(step, ITERATIONS_AN_EPOCH) for step in range(len(self.cohorts))]
        if experiment.method == "joint":
            everyone = tuple(case for cohort in self.cohorts for case in cohort.cases)
            self.cohorts, lengths = [Dataset(everyone, self.test.structures)], [sum(lengths)]
        self.steps, kept = [], list[Case]()
        for index, cohort in enumerate(self.cohorts):
            self.cohorts[index] = Dataset(cases := (*cohort.cases, *kept), cohort.structures)
            if experiment.method == "star-m":
                holders = [range(len(cohort.cases)), range(len(cohort.cases), len(cases))]
                kept = [cases[n] for n in keep_images(holders, experiment.kept_images, experiment.seed)]
            files = fingerprint(path for case in (*cases, *self.test.cases) for path in case.files)
            updates = lengths[index] if "weights" in experiment.kind.stores else 0
            kept_bytes = sum(case.size_bytes for case in kept)
            self.steps.append(ProtocolStep(cohort.structures, len(cohort.cases), updates, files, kept_bytes))

    def learn(self, step: int, report: Report) -> None:
        if step == 0:
            check_dataset(self.test).raise_problems()
        request = Request(
            self.experiment,
            self.cohorts[step],
            self.learned,
            TrainingBudget(iterations=self.steps[step].updates or None),
            seed=self.experiment.seed,
            progress=lambda activity, share: report(share),
        )
        learned = fit_step(request)
        if learned and learned.record.kind.trains_encoder:
            self.learned = [FittedStep(earlier.record, Statistics(), {}) for earlier in self.learned]  # now superseded
        self.learned += [learned] if learned else []

    def state(self) -> Tensors:
        state = {}
        for index, step in enumerate(self.learned):
            state[f"record/{index}"] = torch.tensor(list(step.record.model_dump_json().encode()), dtype=torch.uint8)
            state[f"{MEMORY}{index}"] = as_tensor(step.statistics())
            state |= {f"{index}/{name}": torch.from_numpy(array) for name, array in step.weights().items()}
        return state

    def restore(self, step: int, state: Tensors) -> None:
        self.learned = [
            FittedStep(
                StepRecord.model_validate_json(state[f"record/{index}"].numpy().tobytes()),
                as_statistics(state[f"{MEMORY}{index}"]),
                {
                    name.removeprefix(f"{index}/"): t.numpy()
                    for name, t in state.items()
                    if name.startswith(f"{index}/")
                },
            )
            for index in range(step + 1)
        ]

    def score(self, step: int) -> dict[str, Overlap]:
        """In 3-D on each scan's own grid, and then averaged over the scans."""
        ranks, ensemble = Ranks.current(), load_ensemble(self.experiment, self.learned)
        names = [name for earlier in self.steps[: step + 1] for name in earlier.classes]
        own = []
        for case in ranks.share(self.test.cases):
            image = case.load_image()
            found, labels = ensemble.predict(image).structures, case.load_labels(image, names)
            own += [
                (name, dice(found[name].mask, mask, labels.unknown(name)))
                for name, mask in labels.masks.items()
                if mask.voxels
            ]
        scores = defaultdict(list)
        for name, value in itertools.chain(*ranks.gather(own)):
            scores[name].append(value or 0.0)
        return {
            name: Overlap(iou=100 * fmean(d / (2 - d) for d in scores[name]), dice=100 * fmean(scores[name]))
            for name in names
            if scores[name]
        }

    def draw(self, path: Path) -> None:
        ensemble = load_ensemble(self.experiment, self.learned)
        sheet = Sheet(path, self.test.structures, self.experiment.structures)
        for case in self.test.cases[:SHOWN]:
            findings = ensemble.predict(image := case.load_image()).structures
            sheet.add(case.name, image, {name: finding.mask for name, finding in findings.items()})
        sheet.save()


def _read(root: Path, protocol: str, experiment: Experiment) -> tuple[list[Dataset], Dataset]:
    """Each step's cohort, and the test set."""
    count = next(n for n in itertools.count() if not (root / f"step{n}.json").is_file())
    if not count or not (root / "test.json").is_file():
        raise DataError(f"{root}: expected the datalists step0.json, step1.json and so on, and test.json. Check ROOT.")
    groups = protocol.split("/")
    if len(groups) > count or not all(group.strip(", ") for group in groups):
        raise ConfigError(
            f"--protocol: expected the structures of up to {count} steps, with / between the steps, as in"
            " liver/left_kidney,right_kidney."
        )
    cohorts: list[Dataset] = []
    names: Sequence[str] = ()
    for index, group in enumerate(groups):
        cohorts.append(read_dataset(root / f"step{index}.json", group, styles=experiment.structures, known=names))
        if twice := set(names).intersection(cohorts[-1].structures):
            raise ConfigError(f"--protocol: '{min(twice)}' is in two steps. Name each structure once.")
        names = (*names, *cohorts[-1].structures)
    return cohorts, read_dataset(root / "test.json", names, styles=experiment.structures, known=names)
