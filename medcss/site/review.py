"""`report.html`: every case in a folder of predictions, in the order in which to review them."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from medcss.io.outputs.folder import OutputFolder
from medcss.io.outputs.predictions import KIND as PREDICTION
from medcss.io.outputs.record import CaseLine, Origin
from medcss.site.pages import write_page
from medcss.site.predicted import PredictedCase, worst_first

NAME, KIND = "report.html", "review report"
MAX_SHOWN = 50
"""Further cases get only their line in the list, which keeps the page under about 10 MB."""


class ReviewPage:
    """Once a folder has the page, every run keeps it true, whether it is `wanted` or not."""

    def __init__(self, outputs: OutputFolder, *, wanted: bool) -> None:
        self.outputs, self.record, self.path, self.wanted = outputs, outputs.record, outputs.path / NAME, wanted
        self.written: Path | None = None

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Raises OutputError before the block if the page's place is taken. After it, the page has every case."""
        if self.wanted:
            self.outputs.require_free([self.path], KIND)
        yield
        with self.record.reading():
            if (self.wanted and self.record.cases) or self.outputs.is_own(self.path, KIND):
                self._write()
                self.written = self.path

    def _write(self) -> None:
        lines = {line.case: line for line in self.record.cases.values()}
        reported = ((name, PredictedCase.from_json(line.report)) for name, line in lines.items())
        cases = worst_first(replace(case, name=name) for name, case in reported if case)
        shown = [(case, self._picture(lines[case.name])) for case in cases[:MAX_SHOWN]]
        content = repr((cases, [picture and hashlib.sha256(picture).digest() for _, picture in shown]))
        origin = Origin(kind=KIND, settings=hashlib.sha256(content.encode()).hexdigest())
        if self.outputs.origin_of(self.path) != origin:
            with self.outputs.writing([self.path], origin):
                write_page(self.path, "review.html", title=self.outputs.path.resolve().name, cases=cases, shown=shown)

    def _picture(self, line: CaseLine) -> bytes | None:
        """The case's picture, if it is still as medcss drew it."""
        for file in (self.outputs.path / name for name in line.files if name.endswith(".png")):
            origin = self.outputs.origin_of(file)
            if origin and origin.kind == PREDICTION and not origin.is_mask and origin.gives_same_result(line.origin):
                return file.read_bytes()
        return None
