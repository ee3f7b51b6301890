"""One method on one protocol, from the data set's folder to results."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medcss.errors import ConfigError, DataError
from medcss.io.atomic import atomic_path
from medcss.io.outputs.folder import OutputFolder, origin_from
from medcss.models.device import Hardware
from medcss.progress import Progress, silent
from medcss.protocols import table
from medcss.protocols.checkpoints import Checkpoints, read_checkpoint
from medcss.protocols.layouts import CLASS_COUNTS, class_names, read_class_list
from medcss.protocols.photos import PhotoStudy
from medcss.protocols.pictures import draw_curve
from medcss.protocols.published import published
from medcss.protocols.results import Means, Results, StepResult, StoredBytes, forgetting_rate
from medcss.protocols.settings import load_experiment
from medcss.protocols.splits import class_groups, step_images
from medcss.protocols.study import MEMORY, Report, Study
from medcss.training.distributed import Ranks

CLASS_LIST = "train_cls.txt"
RESULT_FILES = ("results.json", "results.md", "steps.png", "predictions.png")


@dataclass(frozen=True)
class Planned:
    """One step of a run: its classes, its training images or scans, and the updates that it trains for."""

    classes: tuple[str, ...]
    images: int
    updates: int


class Benchmark:
    """One method on one class-incremental protocol, as `medcss benchmark` runs it.

    Args:
        dataset: "voc", "ade" or "medical".
        root: The data set's folder.
        protocol: The classes by step, as "15-1" or "10-5-5". For "medical", the structures: "liver/kidney,spleen".
        method: A site's method or a baseline. It defaults to the config's, and else to "branch".
        setting: "overlapped", or "disjoint" to leave out the images that show a future class.
        preset: "small" for a CPU, or "paper" for the method's published recipe. It defaults to the config's, and else
            to "small".
        config: A TOML file of settings that override the preset.
        ablation: The name of a part of STAR or PMCD to switch off, such as "no-replay".
        iterations: The updates of every step, in place of the preset's schedule.
        seed: In place of the preset's.

    Raises:
        ConfigError: If an argument or a setting is not valid. The data are first read by `plan` or `run`.

    Example:
        A list of each image's classes, counted from 0, is enough to plan a run:

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as root:
        ...     _ = pathlib.Path(root, "train_cls.txt").write_text("a 0 14\\nb 14 19\\nc 3\\n")
        ...     steps = Benchmark("voc", root, "19-1", method="star", preset="paper").plan()
        >>> steps[1]
        Planned(classes=('tvmonitor',), images=1, updates=60)

        On the data set itself, `run("runs/star").miou.all` is the mean IoU after the last step, in percent.
    """

    def __init__(
        self,
        dataset: str,
        root: str | Path,
        protocol: str,
        *,
        method: str | None = None,
        setting: str = "overlapped",
        preset: str | None = None,
        config: str | Path | None = None,
        ablation: str | None = None,
        iterations: int | None = None,
        seed: int | None = None,
    ) -> None:
        changes: dict[str, Any] = {} if seed is None else {"seed": seed}
        if iterations is not None:
            changes["schedule"] = {"iterations": iterations, "later_iterations": iterations}
        self.experiment = load_experiment(dataset, method, preset, Path(config) if config else None, ablation, changes)
        if setting not in ("overlapped", "disjoint"):
            raise ConfigError(f"--setting: '{setting}' is none. Choose overlapped or disjoint.")
        self.dataset, self.root, self.protocol, self.ablation = dataset, Path(root), protocol, ablation
        self.setting = "disjoint" if dataset == "medical" else setting

    def plan(self) -> list[Planned]:
        """Return each step's classes, images and updates, without training.

        For "voc" and "ade", `root` may hold just train_cls.txt, the list of each image's classes. The images that
        STAR-M keeps are then not counted in the updates.

        Raises:
            DataError: If `root` lacks a file, or holds a wrong label.
        """
        if self.dataset == "medical" or not (self.root / CLASS_LIST).is_file():
            return _planned(self._study())
        contents, names = read_class_list(self.root / CLASS_LIST, self.dataset), class_names(self.dataset, self.root)
        choose = partial(step_images, contents, disjoint=self.setting == "disjoint")
        groups = class_groups(self.protocol, CLASS_COUNTS[self.dataset])
        if self.experiment.method == "joint":
            groups = [range(1, len(names))]
        counts = [len(choose(new)) for new in groups]
        return [
            Planned(names[new.start : new.stop], images, self.experiment.updates(step, images))
            for step, (new, images) in enumerate(zip(groups, counts, strict=True))
        ]

    def recipe(self) -> str:
        """Return one line that says what runs: the method, preset, encoder, crops and optimiser."""
        experiment, photos, training = self.experiment, self.experiment.photos, self.experiment.training
        on_photos = self.dataset != "medical"
        frozen = experiment.frozen_encoder if on_photos else not experiment.kind.trains_encoder
        title = f"{experiment.method} {self.ablation or ''}".strip()
        parts = [f"{title} at the {experiment.preset} preset", f"{'frozen ' * frozen}{experiment.model.encoder}"]
        if "weights" in experiment.kind.stores:
            if on_photos:
                parts.append(f"batches of {photos.batch} crops of {photos.crop} pixels")
            later = f", then {training.later_lr:g}" if experiment.kind.trains_encoder else ""
            parts.append(f"{training.optimiser} at {training.lr:g}{later}")
        return "; ".join(parts)

    def run(
        self,
        output: str | Path,
        progress: Progress = silent,
        *,
        overwrite: bool = False,
        announce: Callable[[list[Planned]], None] | None = None,
    ) -> Results:
        """Train and score the steps for which `output` has no checkpoint, and return the results of all.

        Args:
            output: The folder for results.json, results.md, steps.png, predictions.png and the checkpoints.
            progress: Called with the step's name and the share of it that is done.
            overwrite: Also replace result files that medcss did not write, or that were changed since.
            announce: Called with the plan before any training.

        Raises:
            MedcssError: If the data are wrong, a result file may not be replaced, or training diverges.
        """
        ranks, study, output = Ranks.current(), self._study(), Path(output)
        for index, step in enumerate(study.steps):
            if not step.images:
                raise DataError(f"{self.root}: step {index} has no training image. Use more data, or larger steps.")
        folder, files = OutputFolder(output, overwrite=overwrite), [output / name for name in RESULT_FILES]
        origin = origin_from("benchmark result", self.root)
        folder.require_free(files, origin.kind)
        if announce and ranks.first:
            announce(_planned(study))
        output.mkdir(parents=True, exist_ok=True)
        checkpoints = Checkpoints(output, self.experiment, study.steps, [self.dataset, self.setting, ranks.size])
        done = self._resume(study, checkpoints)
        for index in range(len(done), len(study.steps)):
            done.append(self._step(study, index, partial(progress, f"Step {index}")))
            if ranks.first:
                checkpoints.save(study.state(), done)
        results = self._results(done)
        if ranks.first:
            with folder.writing(files, origin):
                for file in files:  # No picture of an earlier run may stay beside these scores.
                    folder.discard(file, origin.kind)
                _write(results, output)
                study.draw(output / "predictions.png")
        return results

    def _study(self) -> Study:
        if self.dataset == "medical":
            from medcss.protocols.medical import MedicalStudy  # MONAI takes seconds to import

            return MedicalStudy(self.root, self.protocol, self.experiment)
        return PhotoStudy(self.dataset, self.root, self.protocol, self.experiment, disjoint=self.setting == "disjoint")

    def _resume(self, study: Study, checkpoints: Checkpoints) -> list[StepResult]:
        ranks = Ranks.current()
        if not (latest := ranks.broadcast(str(checkpoints.latest() or ""))):
            return []
        state, done = read_checkpoint(Path(latest))
        study.restore(len(done) - 1, state)
        return [self._reused(result, step.kept_bytes) for result, step in zip(done, study.steps, strict=False)]

    @staticmethod
    def _reused(result: StepResult, kept_bytes: int) -> StepResult:
        """STAR and STAR-M share a first step, but not what they keep of it."""
        stored = result.stored_bytes.model_copy(update={"images": kept_bytes})
        return result.model_copy(update={"reused": True, "stored_bytes": stored})

    def _step(self, study: Study, index: int, report: Report) -> StepResult:
        ranks, step, started = Ranks.current(), study.steps[index], time.monotonic()
        torch.manual_seed(np.random.SeedSequence([self.experiment.seed, index, ranks.rank]).generate_state(1)[0])
        study.learn(index, report)
        if ranks.size > 1:
            study.restore(index, ranks.broadcast_tensors(study.state() if ranks.first else {}))
        scores, state = study.score(index), study.state()
        statistics = sum(tensor.nbytes for name, tensor in state.items() if name.startswith(MEMORY))
        weights = sum(tensor.nbytes for tensor in state.values()) - statistics
        return StepResult(
            classes=step.classes,
            images=step.images,
            miou=Means.of({name: score.iou for name, score in scores.items()}, study.old),
            dice=Means.of({name: score.dice for name, score in scores.items()}, study.old),
            per_class=scores,
            stored_bytes=StoredBytes(weights=weights, statistics=statistics, images=step.kept_bytes),
            seconds=time.monotonic() - started,
        )

    def _results(self, steps: list[StepResult]) -> Results:
        medical, method, last = self.dataset == "medical", self.experiment.method, steps[-1]
        papers = published(self.dataset, self.protocol, f"{method} {self.ablation or ''}".strip())
        return Results(
            dataset=self.dataset,
            protocol=self.protocol,
            setting=self.setting,
            method=method,
            ablation=self.ablation,
            metric="dice" if medical else "miou",
            miou=last.miou,
            dice=last.dice,
            forgetting=forgetting_rate(steps, "dice" if medical else "iou"),
            per_class=last.per_class,
            stored_bytes=last.stored_bytes,
            seconds=sum(step.seconds for step in steps),
            hardware=f"{Ranks.current().size} x {Hardware.of(self.experiment)}",
            steps=tuple(steps),
            published=papers if self.setting == "overlapped" else (),
            settings=self.experiment.model_dump(mode="json"),
        )


def _planned(study: Study) -> list[Planned]:
    return [Planned(step.classes, step.images, step.updates) for step in study.steps]


def _write(results: Results, output: Path) -> None:
    caveat = f"\n{table.CAVEAT}\n" if results.published else ""
    page = f"# {results.task}\n\n{table.markdown(table.rows([results]))}{caveat}"
    for name, text in {"results.json": results.model_dump_json(indent=2), "results.md": page}.items():
        with atomic_path(output / name) as draft:
            draft.write_text(text, encoding="utf-8")
    draw_curve(results, output / "steps.png")
