"""The cases of one `add`: checked, planned, split, and read for whichever kind of step is fitted to them."""

import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from medcss.config import Config
from medcss.errors import DataError
from medcss.evaluation.mixups import refuse_mixups
from medcss.evaluation.split import hold_out
from medcss.evaluation.validator import Scores, Validator
from medcss.io.ahead import read_ahead
from medcss.io.check import check_dataset
from medcss.io.dataset import Case, Dataset
from medcss.io.names import mirrored
from medcss.io.volume import Labels, Volume
from medcss.preprocessing.case import PreprocessedCase
from medcss.preprocessing.fingerprint import Fingerprint, has_fixed_place, is_single, log_volume
from medcss.preprocessing.intensity import mismatch
from medcss.preprocessing.interpolation import interpolate_labels
from medcss.preprocessing.plan import Plan, Preprocessing
from medcss.preprocessing.planner import moments_plan
from medcss.progress import Progress, silent
from medcss.steps.loading import load_ensemble
from medcss.steps.models import ModelCache
from medcss.steps.step import Step
from medcss.store.schema import DecoderRecord, StepRecord, Structure
from medcss.training.budget import TrainingBudget
from medcss.training.statistics import outside_the_body


@dataclass(frozen=True, eq=False)
class Request:
    """What one `add` asks for."""

    config: Config
    dataset: Dataset
    earlier: Sequence[Step]
    budget: TrainingBudget
    seed: int = 0
    progress: Progress = silent
    checkpoint: Path | None = None
    check_labels: bool = False
    """Whether to refuse labels that match another of the site's structures better than their own."""
    unlabelled: Sequence[Case] = ()
    """Further scans, for self-training."""
    model_labelled: bool = False
    """Whether the site itself drew the data set's labels. The step then has no statistics, and no scores."""
    erasable: Collection[str] = ()
    """The known structures that may be absent from every scan."""


@dataclass(frozen=True, eq=False)
class LoadedCase:
    case: Case
    image: Volume
    labels: Labels
    held_out: bool
    seconds: float
    """What reading it took."""
    _preprocessed: dict[Preprocessing, PreprocessedCase] = field(default_factory=dict)

    def on(self, view: Preprocessing) -> PreprocessedCase:
        if view not in self._preprocessed:
            self._preprocessed[view] = PreprocessedCase.of(self.image, view).with_labels(self.labels)
        return self._preprocessed[view]

    def show_to(self, validator: Validator) -> None:
        own = self.on(validator.plan.view).only(validator.names)
        validator.add(self.case, own, self.seconds, held_out=self.held_out)


class Cohort:
    def __init__(self, request: Request) -> None:
        self.request, self.config = request, request.config
        self.models = ModelCache(self.config)
        dataset, erasable = request.dataset, request.erasable
        checked = self._check()
        # Structures that were not asked for by name may be empty everywhere, as many of TotalSegmentator's are.
        self.names = tuple(n for n in dataset.structures if any(n in found.shapes for found in checked.values()))
        self.absent = {
            name: dataset.annotating(name)
            for name in dataset.structures
            if name not in self.names and name in erasable and dataset.states_absence(name)
        }
        """The known structures that no case has, each with the cases that say so. All else here is of the others."""
        self.fingerprints = {case: found for case, found in checked.items() if case.annotated.intersection(self.names)}
        self.request = replace(request, dataset=replace(dataset, cases=tuple(self.fingerprints), structures=self.names))
        self.patients: dict[str, set[str]] = {}
        """Each patient's labelled structures."""
        for case, fingerprint in self.fingerprints.items():
            self.patients.setdefault(case.patient, set()).update(fingerprint.shapes)
        self.held_out = hold_out(
            self.patients, 0 if request.model_labelled else self.config.training.held_out, request.seed
        )
        self._on_body: dict[str, set[str]] = {name: set() for name in self.names}
        """The patients in whom each structure is labelled, and on the body."""

    @property
    def knowing(self) -> list[Step]:
        """The earlier steps that know one of these structures. No other step has a part in their masks."""
        return [step for step in self.request.earlier if set(self.names) & set(step.record.names)]

    def behind(self, decoder: DecoderRecord) -> list[Step]:
        """The earlier steps that have a part in predicting what this decoder is taught."""
        names = set(decoder.taught)
        return [s for s in self.request.earlier if s.record.id in decoder.sources or names & set(s.record.names)]

    def moments_plan(self) -> Plan:
        return moments_plan(
            list(self.fingerprints.values()), self.names, self.config.plan, self.models.hardware.device.type
        )

    def read(self, view: Preprocessing) -> Iterator[LoadedCase]:
        """Each case once. Its preprocessing by `view` is done ahead."""
        request, unseen = self.request, set(self.names)
        self._refuse_mixups()
        for case, reading in read_ahead(request.unlabelled, Case.load_image):
            request.budget.require()
            self.require_readable(case, reading.result(), view)
        for done, (case, loading) in enumerate(read_ahead(request.dataset.cases, lambda case: self.load(case, view))):
            request.progress("Reading", done / len(request.dataset.cases))
            request.budget.require()
            loaded = loading.result()
            shown = set(filter(loaded.on(view).shows, self.names))
            for name in shown:
                self._on_body[name].add(case.patient)
            if not loaded.held_out:
                unseen -= shown
            yield loaded
        if unseen:
            raise outside_the_body(min(unseen))

    def load(self, case: Case, view: Preprocessing) -> LoadedCase:
        started, image = time.monotonic(), case.load_image()
        self.require_readable(case, image, view)
        labels = interpolate_labels(case.load_labels(image, self.names), image.spacing)
        loaded = LoadedCase(case, image, labels, case.patient in self.held_out, seconds=0)
        loaded.on(view)
        return replace(loaded, seconds=time.monotonic() - started)

    def record(self, plan: Plan, encoder_hash: str, **measured: object) -> StepRecord:
        """The step's record, once the cases are read. `measured` are further fields of it."""
        fingerprints, labelled = list(self.fingerprints.values()), not self.request.model_labelled
        structures = tuple(
            Structure(
                name=name,
                patients=labelled * len(patients),
                single=is_single(fingerprints, name),
                fixed_place=has_fixed_place(fingerprints, name),
                log_volume=log_volume(fingerprints, name),
                appearance=self.request.dataset.appearances.get(name),
            )
            for name, patients in self._on_body.items()
        )
        cases = {*self.request.dataset.cases, *self.request.unlabelled}.union(*self.absent.values())
        record = StepRecord(
            id=secrets.token_hex(16),
            method=self.config.method,
            structures=structures,
            plan=plan,
            model=self.config.model,
            encoder_hash=encoder_hash,
            patients=labelled * len(self.patients),
            unlabelled=len({case.patient for case in self.request.unlabelled}) if labelled else len(self.patients),
            held_out=len(self.held_out),
            scan_bytes=int(float(f"{sum(case.size_bytes for case in cases):.2g}")),
            seed=self.request.seed,
            iterations=0,
            seconds=0,
            device=str(self.models.hardware),
        )
        return record.model_copy(update=measured)

    def finished(self, record: StepRecord, scores: Scores) -> StepRecord:
        kept = {field: values for field, values in scores.items() if field in StepRecord.model_fields}
        return record.model_copy(update=kept | {"seconds": round(self.request.budget.elapsed, 1)})

    def require_readable(self, case: Case, image: Volume, view: Preprocessing) -> None:
        if reason := mismatch(view, image):
            shared = self.config.kind.trains_encoder and self.request.earlier
            remedy = "A branch site can learn from several kinds of scan." if shared else "Leave the scan out."
            raise DataError(f"{case.name}: the step cannot read it, since {reason}. {remedy}")

    def _check(self) -> dict[Case, Fingerprint]:
        request, fingerprints = self.request, {}

        def visit(case: Case, image: Volume, labels: Labels) -> None:
            fingerprints[case] = replace(Fingerprint.of(image, labels), patient=case.patient)
            request.progress("Checking", len(fingerprints) / len(request.dataset.cases))
            request.budget.require()

        check_dataset(request.dataset, visit=visit, erasable=request.erasable).raise_problems()
        return fingerprints

    def _refuse_mixups(self) -> None:
        earlier = self.request.earlier
        known = list(dict.fromkeys(name for step in earlier for name in step.record.names))
        related = any(name == other or mirrored(name, other) for name in self.names for other in known)
        if self.request.check_labels and related:
            self.request.progress("Comparing with the site", 0)
            refuse_mixups(load_ensemble(self.config, earlier, self.models), known, self.fingerprints)
