"""The Python API: one class, with a method for each command. Each imports what it needs only when it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, Self

from medcss.config import load_config
from medcss.privacy.policy import TEMPLATE
from medcss.privacy.screening import screen_names
from medcss.progress import Progress, silent
from medcss.site.status import Status, StepSummary
from medcss.store.folder import Store
from medcss.training.budget import TrainingBudget

if TYPE_CHECKING:
    from medcss.io.outputs.write import Format
    from medcss.io.volume import Segmentation, Volume
    from medcss.privacy.findings import Audit
    from medcss.site.exporting import Export
    from medcss.site.importing import Import
    from medcss.site.predicted import Prediction
    from medcss.site.predictor import Predictor
    from medcss.site.removal import Removal
    from medcss.site.scoring import Evaluation

AnyPath = str | PathLike[str]
Names = str | Sequence[str] | None

SETTLE_SECONDS = 15.0


def optional_path(path: AnyPath | None) -> Path | None:
    return Path(path) if path else None


class Site:
    """A folder that holds one hospital's segmenter. What a user can put right raises a `MedcssError`.

    Each call sees the folder as it is then, with what other processes and edits of its config have changed.
    Get one from `Site.create` or `Site.open`.

    Example:
        >>> from medcss.phantom import write_cohort
        >>> site = Site.create("site")
        >>> step = site.add(write_cohort("scans/cohort.json", range(2)), "liver", iterations=2)
        >>> step.structures, step.patients
        (('liver',), 2)
        >>> prediction = Site.open("site").predict("scans/images/phantom_000.nii.gz", "masks")
        >>> [file.name for file in prediction.cases[0].files]
        ['phantom_000.nii.gz']
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._predictor: Predictor | None = None

    @classmethod
    def create(cls, path: AnyPath, *, method: str | None = None, config: AnyPath | None = None) -> Self:
        """Make an empty site.

        Args:
            path: A folder that is new or empty.
            method: "branch" (the default), "moments", "star" or "pmcd".
            config: A TOML file of settings, which are laid over the method's own.

        Raises:
            SiteError: The folder holds something already.
            ConfigError: The method or a setting is wrong.
        """
        settings = load_config(method, Path(config) if config else None)
        screen_names(settings.structures, "the config")
        return cls(Store.create(Path(path), settings, TEMPLATE.read_bytes()))

    @classmethod
    def open(cls, path: AnyPath) -> Self:
        """Open a site that exists. Raises SiteError if the folder holds none, or a damaged one."""
        return cls(Store.open(Path(path)))

    def add(
        self,
        data: AnyPath | None = None,
        structures: Names = None,
        *,
        unlabelled: AnyPath | None = None,
        reviewed: bool = False,
        minutes: float | None = None,
        iterations: int | None = None,
        seed: int = 0,
        trust_labels: bool = False,
        progress: Progress = silent,
    ) -> StepSummary | None:
        """Learn new structures, or improve known ones from as little as one scan, as a new step.

        Args:
            data: Labelled scans, in any layout.
            structures: Names, as a list or with commas between them. By default, all that `data` has. A known one
                that is named here, and empty in every scan, is learned as absent from them.
            unlabelled: Further scans, for self-training. Without `data`, a decoder is fitted on them to the structures
                that the site knows only from bundles.
            reviewed: Whether a person has checked the masks that medcss drew and that are unchanged.
            minutes: A bound on the whole call.
            iterations: Of each decoder, in place of `minutes`. With it, a seed repeats exactly.
            seed: It decides the held-out patients and the training.
            trust_labels: Whether to learn a label that matches another known structure better than its own, or
                an empty one where the site plainly finds the structure.
            progress: Called with what is going on, and the share of that which is done.

        Returns:
            The step. It is None only under `torchrun`, on the ranks other than the first.

        Raises:
            LabelMixUpError: Sides or values seem to be swapped, or a label to be empty by accident.
            DataError: A scan or a label cannot be used. Nothing is stored then.
        """
        budget = TrainingBudget(minutes, iterations)
        from medcss.site.adding import add_step

        labelled, scans = (Path(path) if path else None for path in (data, unlabelled))
        step = add_step(
            self._current(),
            labelled,
            structures,
            budget,
            seed,
            progress,
            trust_labels,
            unlabelled=scans,
            reviewed=reviewed,
        )
        return StepSummary.of(step) if step else None

    def predict(
        self,
        source: AnyPath,
        output: AnyPath,
        *,
        structures: Names = None,
        format: Format = "auto",
        separate: bool = False,
        append: bool = False,
        overlay: bool = False,
        report: bool = False,
        probabilities: bool = False,
        overwrite: bool = False,
        progress: Progress = silent,
    ) -> Prediction:
        """Segment scans into a folder. Cases that are up to date there are not segmented again.

        Args:
            source: A scan, a folder of scans, a DICOM export or a datalist.
            output: The folder for the masks, `labels.json` and `volumes.csv`. It accumulates over calls.
            structures: Names, as a list or with commas between them. By default, all that the site knows.
            format: "nifti", "nrrd", "png", "seg" or "rtstruct". "auto" is NIfTI, or a picture for a picture.
            separate: One file for each structure.
            append: Write each scan's own RTSTRUCT again, with these structures beside those that it has.
            overlay: Also draw a picture of each case.
            report: Also draw the pictures, and write `report.html`, which has the folder's cases worst first.
            probabilities: Also write each structure's probability map.
            overwrite: Here and in every method, it allows replacing files that medcss did not write, or that were
                changed since. An input is never replaced.
            progress: Called with what is going on, and the share of that which is done.

        Returns:
            Each case's files, volumes, confidence and notes. Bad cases are listed under `failures`.

        Raises:
            DataError: `source` holds no scan, or `output` cannot take the results.
        """
        from medcss.io.outputs.folder import OutputFolder
        from medcss.site.prediction import PredictOptions, predict

        options = PredictOptions(structures, format, separate, overlay, probabilities, report, append)
        predictor = self._snapshot()
        return predict(predictor, Path(source), OutputFolder(Path(output), overwrite=overwrite), options, progress)

    def watch(
        self,
        source: AnyPath,
        output: AnyPath,
        *,
        settle_seconds: float = SETTLE_SECONDS,
        stop: Event | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Iterator[Prediction]:
        """Follow a folder, and segment each series or file once it is complete, and again if it changes.

        A scan that `output` has had a result of is not segmented again, even if the site has changed since.

        Args:
            source: The folder that scans arrive in. Nothing in it is changed.
            output: The folder for the results.
            settle_seconds: A series is complete when none of its files has come or changed for so long.
            stop: Set it, from any thread, to end the iteration after the current case.
            overwrite, options: As for `predict`.

        Returns:
            One result for each arrival, from the site as it is then. Work goes on only while they are asked for.
        """
        from medcss.io.outputs.folder import OutputFolder
        from medcss.site.prediction import PredictOptions
        from medcss.site.watching import watch

        outputs = OutputFolder(Path(output), overwrite=overwrite)
        return watch(self.predictor, Path(source), outputs, PredictOptions(**options), settle_seconds, stop or Event())

    def predictor(self) -> Predictor:
        """The site's models, loaded. It is the same object for as long as the steps and the config stay the same.

        Raises:
            SiteError: The site has learned nothing yet, or a step's file is damaged.
        """
        predictor = self._snapshot()
        _ = predictor.ensemble
        return predictor

    def segment(self, image: Volume, structures: Names = None) -> Segmentation:
        """Segment a volume that is in memory, and write nothing. It is short for `site.predictor().segment`."""
        return self.predictor().segment(image, structures)

    def evaluate(
        self,
        data: AnyPath,
        structures: Names = None,
        *,
        tolerance_mm: float = 2.0,
        csv: AnyPath | None = None,
        report: AnyPath | None = None,
        history: bool = True,
        reviewed: bool = False,
        overwrite: bool = False,
        progress: Progress = silent,
    ) -> Evaluation:
        """Score the site on labelled scans: Dice, HD95 and surface Dice.

        Args:
            data: A data set's folder, or one datalist.
            structures: Names, as a list or with commas between them. By default, all that both have.
            tolerance_mm: How far apart surfaces still match, in the surface Dice.
            csv: A file for each case's scores.
            report: An HTML file, which shows the worst masks against their labels.
            history: Also score the site as it stood after each earlier step, and keep those means for `status`.
            reviewed: Whether a person has checked the masks that medcss drew and that are unchanged.
            overwrite, progress: As for `predict`.

        Returns:
            Each case's scores, and their means with bootstrap intervals. Bad cases are listed under `failures`.

        Raises:
            DataError: `data` has no labels of a structure that the site knows.
        """
        from medcss.site.evaluation import evaluate
        from medcss.site.scoring import ScoringOptions

        options = ScoringOptions(tolerance_mm, optional_path(csv), optional_path(report), overwrite)
        predictor = self._snapshot()
        return evaluate(
            self.store,
            predictor,
            Path(data),
            structures,
            options,
            history=history,
            reviewed=reviewed,
            progress=progress,
        )

    def status(self) -> Status:
        """The steps, the structures with their values, and the scores that were kept. It loads no model."""
        return Status.of(self._current())

    def rename(self, old: str, new: str) -> Status:
        """Give a structure another name, in every step. Its output value and its masks stay.

        Raises:
            ConfigError: The site has no structure `old`, or already has one called `new`.
        """
        from medcss.site.renaming import rename_structure

        rename_structure(self._current(), old, new)
        return self.status()

    def remove(
        self,
        step: int | None = None,
        *,
        structure: str | None = None,
        cascade: bool = False,
        confirm: Callable[[str], None] | None = None,
    ) -> Removal:
        """Erase a step, or take a structure out of all steps.

        Args:
            step: Its number.
            structure: Its name. Steps that have no other structure are erased.
            cascade: Agrees to erasing what was trained on from those steps: later decoders or, with `star` and
                `pmcd`, later steps.
            confirm: In place of `cascade`. It gets what else would be erased, in words or empty, and raises to refuse.

        Raises:
            SiteError: There is no such step, or more would be erased than `cascade` agrees to.
        """
        from medcss.site.removal import remove

        self._predictor = None  # It may hold what is erased.
        return remove(self._current(), step, structure, cascade=cascade, confirm=confirm)

    def export(
        self,
        file: AnyPath,
        *,
        recipient: str | None = None,
        public: bool = False,
        epsilon: float | None = None,
        overwrite: bool = False,
    ) -> Export:
        """Write a signed bundle of statistics: encrypted to `recipient` or to this user, or else `public` and noisy."""
        from medcss.site.exporting import export_bundle

        return export_bundle(
            self._current(), Path(file), recipient=recipient, public=public, epsilon=epsilon, overwrite=overwrite
        )

    def import_bundles(self, files: AnyPath | Sequence[AnyPath], *, sender: str | None = None) -> Import:
        """Add the steps of one bundle or several, signed by `sender`, by this user, or by a sender in the policy."""
        from medcss.site.importing import import_bundles

        paths = [Path(files)] if isinstance(files, str | PathLike) else [Path(file) for file in files]
        return import_bundles(self._current(), paths, sender=sender, encoder_hash=self._encoder_hash)

    def audit(self) -> Audit:
        """List and check everything in the site's folder, from the bytes on disk."""
        from medcss.privacy.audit import audit

        return audit(self.store.path)

    def _current(self) -> Store:
        self.store.refresh()
        return self.store

    def _snapshot(self) -> Predictor:
        """A predictor of the site as it is now, which may have yet to load its models."""
        from medcss.site.predictor import Predictor

        store, predictor = self._current(), self._predictor
        if predictor is None or not predictor.is_current(store):
            predictor = self._predictor = Predictor(store)
        return predictor

    def _encoder_hash(self) -> str:
        from medcss.models.encoder import load_encoder

        return load_encoder(self.store.config.model, self.store.config.weights).digest
