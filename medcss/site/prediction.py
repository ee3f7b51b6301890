"""`predict`: segment scans, and write the results where the user says."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medcss.errors import ConfigError, DataError, OutputError
from medcss.io.dataset import Case, files_behind, find_scans
from medcss.io.formats.files import OVERLAY, is_picture
from medcss.io.formats.scan import FileScan
from medcss.io.names import file_names
from medcss.io.outputs import write
from medcss.io.outputs.folder import OutputFolder
from medcss.io.outputs.predictions import KIND, Job, PredictionFolder
from medcss.io.volume import Mask, Segmentation, Volume
from medcss.progress import Progress
from medcss.site.batches import each_image, within_memory
from medcss.site.predicted import PredictedCase, Prediction, worst_first
from medcss.site.predictor import Predictor
from medcss.site.review import ReviewPage
from medcss.store.ledger import digest_of

if TYPE_CHECKING:
    from medcss.inference.ensemble import CasePrediction

DOUBT = (0.1, 0.9)


@dataclass(frozen=True)
class PredictOptions:
    """See `Site.predict`."""

    structures: str | Sequence[str] | None = None
    format: write.Format = "auto"
    separate: bool = False
    overlay: bool = False
    probabilities: bool = False
    report: bool = False
    append: bool = False

    def __post_init__(self) -> None:
        if self.append and self.format not in ("auto", "rtstruct"):
            raise ConfigError(
                "--append extends a structure set, so it writes RTSTRUCT. Leave out --format, or give rtstruct."
            )
        if self.append:
            object.__setattr__(self, "format", "rtstruct")


def predict(
    predictor: Predictor, source: Path, outputs: OutputFolder, options: PredictOptions, progress: Progress
) -> Prediction:
    run = Run(predictor, outputs, options)
    cases = find_scans(source, channels=predictor.channel_sets, append=options.append)
    return run.predict(source, run.jobs(run.folder.without_own_masks(cases)), progress)


def _load(job: Job) -> Volume:
    _ = job.origin  # The files are hashed before they are read.
    return job.case.load_image()


def _doubtful_voxels(prediction: "CasePrediction") -> Mask | None:
    """Of the least confident mask. Its largest slice would be the one that misses a hole."""
    found = [structure for structure in prediction.structures.values() if structure.mask.voxels]
    if not found:
        return None
    worst = min(found, key=lambda structure: structure.confidence or 0)
    values = worst.probability.values.numpy()
    return Mask(worst.mask.shape, worst.probability.box, (values > DOUBT[0]) & (values < DOUBT[1]))


class Run:
    """Cases through the site, as it stood at the start, and into one folder."""

    def __init__(self, predictor: Predictor, outputs: OutputFolder, options: PredictOptions) -> None:
        self.predictor, self.outputs, self.options = predictor, outputs, options
        self.names = predictor.select(options.structures)
        taught = {step.record.id: step.record.names for step in predictor.steps}
        self.folder = PredictionFolder(outputs, predictor.values, taught, self.files_of)
        self.page = ReviewPage(outputs, wanted=options.report)
        self.done: dict[Job, PredictedCase] = {}
        self.failures: dict[str, str] = {}

    def jobs(self, cases: Sequence[Case]) -> list[Job]:
        """Raises DataError if the format does not suit one of the cases."""
        for case in cases:
            if self.options.append and isinstance(case.scan, FileScan):
                raise DataError(f"{case.scan.files[0]}: not DICOM, so it has no structure set. Leave out --append.")
            self.files_of(case)
        predictor = self.predictor
        models = [predictor.config, *(step.stored for step in predictor.steps)]
        site = [model.model_dump(mode="json") for model in models]
        settings = digest_of([version("medcss"), site, predictor.values, self.names])
        return [Job(case, predictor.step_ids, settings) for case in cases]

    def predict(self, source: Path, jobs: Sequence[Job], progress: Progress) -> Prediction:
        self.outputs.protect(files_behind(source, [job.case for job in jobs]))
        with self.folder.receiving(jobs), self.page.updating():
            for job, loading in each_image(self._sort_out(jobs, progress), _load, "Predicting", progress):
                self._predict(job, loading)
        done = tuple(self.done[job] for job in jobs if job in self.done)
        order = tuple(case.name for case in worst_first(done))
        return Prediction(self.outputs.path, self.predictor.values, done, self.failures, order, self.page.written)

    def files_of(self, case: Case) -> list[Path]:
        """The masks come first, and the picture last."""
        maps = self._probability_files(case) if self.options.probabilities else []
        pictures = [self._picture(case)] if self.options.overlay or self.options.report else []
        return [*self._masks(case), *maps, *pictures]

    def _masks(self, case: Case) -> list[Path]:
        options = self.options
        return write.output_paths(case, self.names, self.outputs.path, format=options.format, separate=options.separate)

    def _probability_files(self, case: Case) -> list[Path]:
        folder = self.outputs.path / f"{case.name}.probabilities"
        return [folder / f"{name}.nii.gz" for name in file_names(self.names)]

    def _picture(self, case: Case) -> Path:
        """Beside masks that are pictures, it has a name that no reader takes for a mask."""
        return self.outputs.path / (case.name + (OVERLAY if is_picture(self._masks(case)[0]) else ".png"))

    def _sort_out(self, jobs: Sequence[Job], progress: Progress) -> list[Job]:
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

    def _predict(self, job: Job, loading: Future[Volume]) -> None:
        predictor, name = self.predictor, job.case.name
        _ = predictor.ensemble  # A damaged step is no fault of this case.
        with self._failing(job), within_memory(name):
            image = loading.result()
            frames = predictor.frames_of(image, name)
            predictions = [predictor.infer(frame, self.names, name) for frame in frames]
            results = list(map(predictor.to_segmentation, frames, predictions))
            reports = [
                PredictedCase.of(name, result, prediction, number if len(frames) > 1 else None)
                for number, (result, prediction) in enumerate(zip(results, predictions, strict=True))
            ]
            worst, rows = worst_first(reports)[0], [row for report in reports for row in report.rows()]
            with self.folder.saving(job, rows, worst.to_json(), worst.mean_confidence) as case:
                self._write_masks(case, results)
                if self.options.probabilities:
                    self._write_probabilities(case, image, predictions)
                if self.options.overlay or self.options.report:
                    self._draw(job, case, results[worst.frame or 0], predictions[worst.frame or 0])
            self._succeed(job, case, worst)

    def _write_masks(self, case: Case, results: Sequence[Segmentation]) -> None:
        write.write_segmentation(
            results,
            case,
            self.outputs.path,
            format=self.options.format,
            separate=self.options.separate,
            styles=self.predictor.styles,
            keep_empty_frames=self.predictor.config.dicom.keep_empty_frames,
        )

    def _write_probabilities(self, case: Case, image: Volume, frames: Sequence["CasePrediction"]) -> None:
        for name, path in zip(self.names, self._probability_files(case), strict=True):
            maps = [self.predictor.probability_map(frame, name) for frame in frames]
            write.write_nifti(path, maps[0] if len(maps) == 1 else np.stack(maps, axis=-1), image.affine, case)

    def _draw(self, job: Job, case: Case, result: Segmentation, prediction: "CasePrediction") -> None:
        from medcss.pictures.overlay import draw_overlay

        path = self._picture(case)
        with self.outputs.writing([path], job.origin.model_copy(update={"is_mask": False})):
            draw_overlay(
                result.image,
                result.masks,
                path,
                styles=self.predictor.styles,
                values=result.values,
                confidence=result.confidence,
                focus=_doubtful_voxels(prediction),
                title=case.name,
            )

    def _reuse(self, job: Job) -> bool:
        found = self.folder.up_to_date(job)
        predicted = PredictedCase.from_json(found[1]) if found else None
        if found and predicted:
            self._succeed(job, found[0], replace(predicted, up_to_date=True))
        return predicted is not None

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
