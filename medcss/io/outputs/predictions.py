"""A folder of predictions, which accumulates over runs: each case's files, `labels.json` and `volumes.csv`."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from medcss.errors import DataError, OutputError
from medcss.io.atomic import sweep_drafts
from medcss.io.case import Case
from medcss.io.case_names import folder_prefixes, source_of
from medcss.io.guards import notice, reading
from medcss.io.names import MAX_FILE_NAME_BYTES, file_names
from medcss.io.outputs.folder import OutputFolder, sha256_of
from medcss.io.outputs.labels_json import LabelsJson
from medcss.io.outputs.record import CaseLine, Origin
from medcss.io.outputs.write import write_csv

KIND = "prediction"
VOLUMES, VOLUMES_KIND = "volumes.csv", "table of volumes"
COLUMNS = ("structure", "volume_ml", "confidence", "note")
RARE_COLUMNS = ("area_mm2", "pixels", "frame")
"""They follow only where a case has them."""
CASES_PER_UPDATE = 20
"""Writing `volumes.csv` takes longer the more cases it has. So during a run, it waits for one new case in this many."""


@dataclass(eq=False)
class Job:
    """One case to predict, by these steps and settings."""

    case: Case
    steps: tuple[str, ...]
    settings: str

    @cached_property
    def place(self) -> tuple[str, str]:
        path, part = source_of(self.case)
        return str(path), part

    @cached_property
    def origin(self) -> Origin:
        """It reads the scan's files. Ask before loading them, so that a change in between shows at the next run."""
        sha = hashlib.sha256(str(getattr(self.case.scan, "modality", None)).encode())
        for file in self.case.scan.files:
            with reading(file, "a scan"):
                sha.update(sha256_of(file).encode())
        source, part = self.place
        made = {"scan_sha256": sha.hexdigest(), "steps": self.steps, "settings": self.settings}
        return Origin.model_validate({"kind": KIND, "source": source, "part": part, "is_mask": True} | made)


class PredictionFolder:
    """`taught` has each step's structures by its id. `files_of` gives all the files of a case's result."""

    def __init__(
        self,
        outputs: OutputFolder,
        values: Mapping[str, int],
        taught: Mapping[str, Sequence[str]],
        files_of: Callable[[Case], list[Path]],
    ) -> None:
        self.outputs, self.record, self.values, self.files_of = outputs, outputs.record, values, files_of
        self.taught, self.volumes = taught, outputs.path / VOLUMES
        self._labels = LabelsJson(outputs)
        self._unlisted = 0

    def without_own_masks(self, cases: Sequence[Case]) -> Sequence[Case]:
        """Masks that were written among the scans are no scans."""
        here = self.outputs.path.resolve()

        def is_mask(file: Path) -> bool:
            return self.outputs.is_own(self.outputs.path / file.name, KIND) and file.parent.resolve() == here

        with self.record.reading():
            return [case for case in cases if not is_mask(case.scan.files[0])] or cases

    @contextmanager
    def receiving(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Raises OutputError if the folder cannot take these results. After the block, `volumes.csv` has them all."""
        with self.record.reading():
            self._forget_cleared_cases()
            self.outputs.require_free([self.volumes], VOLUMES_KIND)
            self._make_way_for_labels(jobs)
        sweep_drafts(self.outputs.path)
        try:
            yield
        finally:
            self.update_volumes()

    def named(self, job: Job) -> Case:
        """The case under its name in this folder, where another input may have had that name first."""
        with self.record.reading():
            return replace(job.case, name=self.record.names.get(job.place) or self._free_name(job))

    def up_to_date(self, job: Job) -> tuple[Case, Mapping[str, Any]] | None:
        """The case and its report, if its files are as this very job would write them."""
        with self.record.reading():
            case = self.named(job)
            line = self.record.cases.get(case.name.casefold())
            if not line or line.report is None:
                return None
            origins = [line.origin, *map(self.outputs.origin_of, self.files_of(case))]
            if not all(origin and origin.gives_same_result(job.origin) for origin in origins):
                return None
            if line.origin != job.origin:  # The scan was moved.
                self.record.append(line.model_copy(update={"origin": job.origin}))
            self._labels.write(self.values)
            return case, line.report

    def has_had(self, job: Job) -> bool:
        """Whether these files were once written for this very scan, by whichever steps, and wherever they are now."""
        with self.record.reading():
            name = self.record.names.get(job.place)
            if name is None:
                return False
            line, files = self.record.cases[name.casefold()], self.files_of(self.named(job))
            whole = line.report is not None and set(map(self.outputs.name_of, files)) <= set(line.files)
            return whole and line.origin.scan_sha256 == job.origin.scan_sha256

    @contextmanager
    def saving(
        self, job: Job, rows: Sequence[dict[str, Any]], report: dict[str, Any], confidence: float | None
    ) -> Iterator[Case]:
        """Write the yielded case's files in the block. What an earlier scan or earlier steps gave goes first.

        `rows` are its part of `volumes.csv`, by column. `report` comes back from `up_to_date`.
        """
        with self.record.writing():
            case = self.named(job)
            files = self.files_of(case)
            self.outputs.require_free(files, KIND)
            self._labels.write(self.values)
            earlier = self.record.cases.get(case.name.casefold())
            names = dict.fromkeys([*(earlier.files if earlier else ()), *map(self.outputs.name_of, files)])
            line = CaseLine(case=case.name, origin=job.origin, files=tuple(names))
            if earlier and earlier.origin.gives_same_result(job.origin):  # It only gains a picture or a format.
                line = earlier.model_copy(update={"origin": line.origin, "files": line.files})
            self.record.append(line)
            self._unlisted += 1
            self._discard_files(line, keep=job.origin)
            with self.outputs.writing(files, job.origin):
                yield case
            self._mention_others_files(line, job.origin)
            result = {"rows": tuple(rows), "report": report, "confidence": confidence or 0}
            self.record.append(line.model_copy(update=result))
            if self._unlisted * CASES_PER_UPDATE >= len(self.record.cases):
                with suppress(OutputError, PermissionError):  # It may be open in a spreadsheet. The last update tells.
                    self.update_volumes()

    def withdraw(self, job: Job) -> None:
        """Delete what an earlier scan or earlier steps gave for a case, so that it cannot pass for this job's."""
        with self.record.reading():
            name = self.record.names.get(job.place)
            if name is None:
                return
            line = self.record.cases[name.casefold()]
            with suppress(DataError):  # The scan cannot be read.
                if line.origin.gives_same_result(job.origin):
                    return
            self.record.append(CaseLine(case=name, origin=line.origin, files=line.files))
            self._discard_files(line, keep=None)

    def update_volumes(self) -> None:
        """Write `volumes.csv`, with the cases of every run, the least confident first."""
        with self.record.reading():
            if not self.record.cases:
                return
            lines = sorted(self.record.cases.values(), key=lambda line: (line.confidence, line.case))
            used = {column for line in lines for row in line.rows for column in row}
            columns = [*COLUMNS, *filter(used.__contains__, RARE_COLUMNS)]
            rows = [[line.case, *map(row.get, columns)] for line in lines for row in line.rows]
            origin = Origin(kind=VOLUMES_KIND, settings=hashlib.sha256(repr(rows).encode()).hexdigest())
            if self.outputs.origin_of(self.volumes) != origin:
                with self.outputs.writing([self.volumes], origin):
                    write_csv(self.volumes, ["case", *columns], rows)
            self._unlisted = 0

    def _free_name(self, job: Job) -> str:
        def is_free(name: str) -> bool:
            holder = self.record.cases.get(name.casefold())
            if holder is None:
                return True
            moved = holder.origin.part == job.place[1] and not Path(holder.origin.source).exists()
            return moved and holder.origin.scan_sha256 == job.origin.scan_sha256

        if is_free(job.case.name):
            return job.case.name
        holder = self.record.cases[job.case.name.casefold()]
        prefix = folder_prefixes([Path(job.place[0]), Path(holder.origin.source)])[0]
        [name] = file_names([prefix[-MAX_FILE_NAME_BYTES // 2 :] + job.case.name])
        return next(filter(is_free, itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))))

    def _discard_files(self, line: CaseLine, keep: Origin | None) -> None:
        for file in (self.outputs.path / name for name in line.files):
            origin = self.outputs.origin_of(file)
            if not (keep and origin and origin.gives_same_result(keep)):
                self.outputs.discard(file, KIND)
        for folder in {Path(name).parent for name in line.files if "/" in name}:
            with suppress(OSError):  # It goes only if it is empty.
                (self.outputs.path / folder).rmdir()

    def _mention_others_files(self, line: CaseLine, origin: Origin) -> None:
        for name in line.files:
            recorded = self.record.files.get(name)
            if recorded and not recorded.origin.gives_same_result(origin) and (self.outputs.path / name).exists():
                notice(f"{self.outputs.path / name}: is of an earlier prediction, and is kept since it was changed")

    def _forget_cleared_cases(self) -> None:
        """Someone who deletes `volumes.csv` and a case's files wants no trace of it. Moving only its mask keeps it."""
        if self.volumes.exists() or not self.record.cases:
            return
        files = {name: line for name, line in self.record.files.items() if (self.outputs.path / name).exists()}
        cases = [line for line in self.record.cases.values() if not files.keys().isdisjoint(line.files)]
        self.record.rewrite([*files.values(), *cases])

    def _make_way_for_labels(self, jobs: Sequence[Job]) -> None:
        """With `overwrite`, a folder may pass to a site with other values, if that replaces every mask in it."""
        scans = [job.case.scan.files[0] for job in jobs]
        steps = {step for line in self.record.cases.values() for step in line.origin.steps}
        known = {name for step in steps for name in self.taught.get(step, ())}
        self._labels = LabelsJson(self.outputs, scans, known)
        if self.outputs.overwrite and self._labels.clash(self.values):
            names = [self.record.names[job.place] for job in jobs if job.place in self.record.names]
            files = [self.outputs.path / file for name in names for file in self.record.cases[name.casefold()].files]
            own = [file for file in files if self.outputs.is_own(file, KIND)]
            LabelsJson(self.outputs, [*scans, *own], known).require(self.values)
            for job in jobs:
                self.withdraw(job)
        self._labels.require(self.values)
