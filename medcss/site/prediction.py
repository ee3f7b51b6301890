"""`predict`: segment scans, and write the results where the user says."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from medcss.errors import DataError, OutputError
from medcss.io.dataset import Case, files_behind, find_scans
from medcss.io.outputs import write
from medcss.io.outputs.folder import OutputFolder
from medcss.io.outputs.predictions import KIND, Job, PredictionFolder
from medcss.io.volume import Segmentation, Volume
from medcss.progress import Progress
from medcss.site.batches import each_image, within_memory
from medcss.site.predictor import Predictor
from medcss.store.ledger import digest_of


@dataclass(frozen=True)
class PredictedCase:
    name: str
    files: tuple[Path, ...]
    volumes_ml: Mapping[str, float]
    """Of each structure that was looked for."""
    skipped: Mapping[str, str]
    """Structures whose step does not take this kind of scan, and why."""
    silenced: tuple[str, ...]
    """Structures that were left empty, because what was seen is unlike their prototypes."""
    unlike: bool
    """Whether no step recognised anything in the scan."""
    source: Path | None = None
    """The scan's file, or its DICOM folder."""
    up_to_date: bool = False
    """Whether an earlier run had left this very result, so that the scan was not segmented again."""


REPORT = TypeAdapter(PredictedCase)


@dataclass(frozen=True)
class Prediction:
    folder: Path
    labels: Mapping[str, int]
    cases: tuple[PredictedCase, ...]
    failures: Mapping[str, str]
    """The cases that have no result, and why."""


def predict(
    predictor: Predictor,
    source: Path,
    folder: Path,
    *,
    format: write.Format,
    separate: bool,
    overlay: bool,
    overwrite: bool,
    progress: Progress,
) -> Prediction:
    run = Run(predictor, OutputFolder(folder, overwrite=overwrite), format, separate, overlay)
    cases = run.folder.without_own_masks(find_scans(source))
    run.outputs.protect(files_behind(source, cases))
    for case in cases:
        run.files_of(case)  # It refuses a format that does not suit the case.
    jobs = [Job(case, run.step_ids, run.settings) for case in cases]
    with run.folder.receiving(jobs):
        pending = run.sort_out(jobs, progress)
        for job, loading in each_image(pending, _load, "Predicting", progress):
            run.predict(job, loading)
    done = tuple(run.done[job] for job in jobs if job in run.done)
    return Prediction(folder, run.values, done, run.failures)


def _load(job: Job) -> Volume:
    _ = job.origin  # The files are hashed before they are read.
    return job.case.load_image()


class Run:
    """Cases through the site, as it stood at the start, and into one folder."""

    def __init__(
        self, predictor: Predictor, outputs: OutputFolder, format: write.Format, separate: bool, overlay: bool
    ) -> None:
        self.predictor, self.config, self.values = predictor, predictor.config, predictor.values
        self.outputs, self.format, self.separate, self.overlay = outputs, format, separate, overlay
        self.folder = PredictionFolder(outputs, self.values, self.files_of)
        self.step_ids = tuple(step.record.id for step in predictor.steps)
        self.settings = digest_of([version("medcss"), self.config.model_dump(mode="json"), self.values])
        self.done: dict[Job, PredictedCase] = {}
        self.failures: dict[str, str] = {}

    def files_of(self, case: Case) -> list[Path]:
        masks = write.output_paths(case, self.values, self.outputs.path, format=self.format, separate=self.separate)
        return [*masks, self._picture(case)] if self.overlay else masks

    def sort_out(self, jobs: Sequence[Job], progress: Progress) -> list[Job]:
        """The jobs that are neither up to date nor refused. One that would replace an input stops them all."""
        outdated = []
        for number, job in enumerate(jobs):
            progress("Checking", number / len(jobs))
            with self._failing(job):
                if not self._reuse(job):
                    outdated.append((job, self.files_of(self.folder.named(job))))
        self.outputs.require_no_input(file for _, files in outdated for file in files)
        pending = []
        for job, files in outdated:
            with self._failing(job):
                self.outputs.require_free(files, KIND)
                pending.append(job)
        return pending

    def predict(self, job: Job, loading: Future[Volume]) -> None:
        _, name = self.predictor.ensemble, job.case.name
        with self._failing(job), within_memory(name):
            reading = self.predictor.infer(image := loading.result(), list(self.values), name)
            result = self.predictor.to_segmentation(image, reading)
            volumes = {name: ml for name, ml in write.volumes_ml(result).items() if name not in reading.skipped}
            predicted = PredictedCase(name, (), volumes, reading.skipped, reading.silenced, reading.unlike)
            rows = [{"structure": structure, "volume_ml": round(ml, 3)} for structure, ml in volumes.items()]
            with self.folder.saving(job, rows, REPORT.dump_python(predicted, mode="json")) as case:
                self._write(result, case)
            self._succeed(job, case, predicted)

    def _write(self, result: Segmentation, case: Case) -> None:
        folder, styles = self.outputs.path, self.config.structures
        write.write_segmentation(result, case, folder, format=self.format, separate=self.separate, styles=styles)
        if self.overlay:
            from medcss.pictures.overlay import draw_overlay

            picture = self._picture(case)
            draw_overlay(result.image, result.masks, picture, styles=styles, values=self.values, title=case.name)

    def _picture(self, case: Case) -> Path:
        return self.outputs.path / f"{case.name}.png"

    def _reuse(self, job: Job) -> bool:
        found = self.folder.up_to_date(job)
        if found is None:
            return False
        case, report = found
        try:
            predicted = REPORT.validate_python(report)
        except ValidationError:  # Another build of medcss reported other things.
            return False
        self._succeed(job, case, replace(predicted, up_to_date=True))
        return True

    def _succeed(self, job: Job, case: Case, predicted: PredictedCase) -> None:
        files = tuple(self.files_of(case))
        self.done[job] = replace(predicted, name=case.name, files=files, source=Path(job.origin.source))

    @contextmanager
    def _failing(self, job: Job) -> Iterator[None]:
        """Make an error this case's alone. A file that is in the way leaves the case's other files as they are."""
        try:
            yield
        except DataError as error:
            self.failures[job.case.name] = str(error)
            if not isinstance(error, OutputError):
                self.folder.withdraw(job)
