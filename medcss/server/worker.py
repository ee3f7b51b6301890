"""The training process: one `add`, on cases that come through standard input. Closing that input stops it.

As a process of its own it yields the CPU to prediction, and cannot take the submitted labels with it if it crashes.
"""

import logging
import os
import signal
import sys
import threading
from dataclasses import replace
from typing import BinaryIO

from medcss.errors import LabelMixUpError, MedcssError, TrainingError, out_of_memory_as
from medcss.io.dataset import Case, Dataset
from medcss.io.formats.label_files import SlicerSegments
from medcss.io.formats.scan import FileScan
from medcss.progress import Progress
from medcss.server.messages import SentCase, SentFile, TrainingEvent, TrainingOrder
from medcss.server.uploads import MemoryFile
from medcss.site.adding import add_step
from medcss.site.status import StepSummary
from medcss.store.folder import Store
from medcss.training.budget import TrainingBudget

NICENESS = 10
"""On a core that both want, prediction then gets about nine tenths of the time."""


class StoppedError(Exception):
    """The server closed the input, or ended."""


class Reporter(logging.Handler):
    """Tells the server of progress and of notices."""

    def __init__(self, stopped: threading.Event) -> None:
        super().__init__()
        self._stopped, self._activity = stopped, ""

    def emit(self, record: logging.LogRecord) -> None:
        self.send(TrainingEvent(message=record.getMessage()))

    def progress(self, activity: str, done: float) -> None:
        if self._stopped.is_set():
            raise StoppedError
        if activity != self._activity:
            self._activity = activity
            self.send(TrainingEvent(message=activity))
        if activity == "Training":
            self.send(TrainingEvent(done=done))

    def send(self, event: TrainingEvent) -> None:
        try:
            os.write(sys.__stdout__.fileno(), f"{event.model_dump_json()}\n".encode())  # type: ignore[union-attr]
        except OSError:  # The server has ended.
            self._stopped.set()


def main() -> None:
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too, and is for the server to answer.
    if sys.platform != "win32":
        os.nice(NICENESS)
    sys.stdout = sys.stderr
    order = TrainingOrder.model_validate_json(sys.stdin.buffer.readline())
    known_sparse: set[str] = set()
    cases = (replace(_receive(case, sys.stdin.buffer), known_sparse=known_sparse) for case in order.cases)
    dataset = Dataset(tuple(cases), order.structures)
    threading.Thread(target=_wait_for_end_of_input, args=[stopped], daemon=True).start()
    reporter = Reporter(stopped)
    logging.getLogger("medcss").addHandler(reporter)
    reporter.send(_train(order, dataset, reporter.progress))


def _receive(case: SentCase, stream: BinaryIO) -> Case:
    def read(file: SentFile, stem: str) -> MemoryFile:
        return MemoryFile(f"{stem}.{file.name.partition('.')[2]}", stream.read(file.size))

    name = f"scan {case.number}"
    scan, label = read(case.scan, name), read(case.label, f"the label of {name}")
    # Of the empty segments, the server sends only those that a person erased.
    return Case(name, name, FileScan((scan.path,)), (SlicerSegments(label.path, case.segments),), states_absence=True)


def _wait_for_end_of_input(stopped: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    stopped.set()


def _train(order: TrainingOrder, dataset: Dataset, progress: Progress) -> TrainingEvent:
    options = order.options
    try:
        with out_of_memory_as(TrainingError("out of memory. Train on fewer scans, or use a larger machine.")):
            budget = TrainingBudget(options.minutes or None, options.iterations or None)
            stored = add_step(
                Store.open(order.site), dataset, None, budget, options.seed, progress, options.trust_labels
            )
    except StoppedError:
        return TrainingEvent(outcome="STOPPED", message="Training was stopped.")
    except LabelMixUpError as error:
        return TrainingEvent(outcome="ERROR", message=f"Training failed: {error} If they are right, set trust_labels.")
    except (MedcssError, OSError) as error:
        return TrainingEvent(outcome="ERROR", message=f"Training failed: {error}")
    assert stored  # None is for the other ranks of torchrun.
    step = StepSummary.of(stored)
    learned = ", ".join("the absence of " * (name in step.absent) + name for name in step.structures)
    message = f"Step {step.number}: learned {learned} from {step.patients} scan(s)."
    return TrainingEvent(outcome="DONE", message=message, dice=dict(step.dice), learned=step.structures)


if __name__ == "__main__":
    main()
