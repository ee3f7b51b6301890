"""Train: one run of the training process on the labels that wait, seen from the server."""

import asyncio
import logging
import secrets
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal

from medcss.errors import ConfigError
from medcss.io.names import Selection, Spellings, listed
from medcss.server.datastore import Datastore, HeldScan
from medcss.server.errors import RequestError
from medcss.server.messages import Outcome, SentCase, SentFile, TrainingEvent, TrainingOrder, TrainOptions
from medcss.server.settings import MB
from medcss.server.submission import Submission
from medcss.server.uploads import MemoryFile
from medcss.store.folder import Store
from medcss.training.budget import TrainingBudget

Labelled = tuple[HeldScan, Submission]

log = logging.getLogger(__name__)


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")


@dataclass
class TrainingStatus:
    """A task, as MONAI Label reports one."""

    details: list[str]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    status: Literal["RUNNING"] | Outcome = "RUNNING"
    start_ts: str = field(default_factory=_now)
    end_ts: str | None = None
    done: float = 0.0
    dice: dict[str, float] = field(default_factory=dict)
    """Of the site with the new step, on the scans that were held out."""


class TrainingRun:
    """Starts at once. Its labels leave the datastore only when the step is stored, and `on_step` is called then.

    Raises:
        ConfigError: An option is wrong.
        RequestError: No label waits.
    """

    def __init__(
        self, store: Store, datastore: Datastore, options: TrainOptions, spell: Spellings, on_step: Callable[[], None]
    ) -> None:
        TrainingBudget(options.minutes or None, options.iterations or None)  # It refuses a wrong one.
        cases = _chosen_cases(datastore, options.scans)
        structures = _chosen_structures(cases, options.structures, spell, store.erasable)
        self._cases = [(scan, label) for scan, label in cases if set(label.names) & set(structures)]
        self._order = TrainingOrder(
            site=store.path, options=options, structures=structures, cases=_described(self._cases)
        )
        self._datastore, self._on_step = datastore, on_step
        self._stopping = asyncio.Event()
        self.status = TrainingStatus([f"Training on {len(self._cases)} scan(s): {listed(structures)}."])
        log.warning("%s", self.status.details[0])
        for _, label in self._cases:
            label.in_training = True
        self._task = asyncio.create_task(self._run())

    @property
    def running(self) -> bool:
        return not self._task.done()

    async def stop(self) -> None:
        """Returns when the process has ended, since Slicer may press Train again straight away."""
        self._stopping.set()
        await asyncio.shield(self._task)

    async def _run(self) -> None:
        try:
            last = await self._follow_process()
        except OSError as error:
            last = TrainingEvent(outcome="ERROR", message=f"Training could not start: {error}.")
        labels, self._cases = [label for _, label in self._cases], []
        for label in labels:
            label.in_training = False
        if last.outcome == "DONE":
            self._datastore.release(labels, last.learned)
            self.status.done = 1.0
            self._on_step()
        waiting = len(self._datastore.labelled)
        self.status.details.append(last.message + (f" {waiting} label(s) still wait." if waiting else ""))
        self.status.status, self.status.dice, self.status.end_ts = last.outcome or "ERROR", last.dice, _now()
        log.warning("%s", self.status.details[-1])

    async def _follow_process(self) -> TrainingEvent:
        """Returns its last event."""
        command = (sys.executable, "-P", "-m", "medcss.server.worker")
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, limit=10 * MB)
        assert process.stdin and process.stdout
        sending, last = asyncio.create_task(self._send(process.stdin)), None
        async for line in process.stdout:
            event = _parse(line)
            if event.outcome:
                last = event
            elif event.done is not None:
                self.status.done = event.done
            elif event.message:
                self.status.details.append(event.message)
        code = await process.wait()
        sending.cancel()
        message = f"Training ended unexpectedly with exit code {code}, perhaps for lack of memory."
        return last or TrainingEvent(outcome="ERROR", message=message)

    async def _send(self, stream: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):  # Its exit code says more.
            stream.write(f"{self._order.model_dump_json()}\n".encode())
            for scan, label in self._cases:
                for file in (scan.file, label.file):
                    for start in range(0, len(file.content), MB):
                        stream.write(file.content[start : start + MB])
                        await stream.drain()
            await self._stopping.wait()
        stream.close()


def _parse(line: bytes) -> TrainingEvent:
    try:
        return TrainingEvent.model_validate_json(line)
    except ValueError:  # A library's C code printed it, or a kill cut it short.
        return TrainingEvent()


def _chosen_cases(datastore: Datastore, typed: str) -> list[Labelled]:
    labelled = {str(number): case for number, case in datastore.labelled.items()}
    if not labelled:
        raise RequestError(HTTPStatus.CONFLICT, "no label waits to be trained on. Submit one first.")
    numbers = typed.replace(",", " ").split()
    if unknown := [number for number in numbers if number not in labelled]:
        raise ConfigError(f"scans: no label waits for {listed(unknown)}. Choose from: {listed(labelled)}.")
    return [case for number, case in labelled.items() if number in numbers or not numbers]


def _chosen_structures(
    cases: Sequence[Labelled], typed: str, spell: Spellings, erasable: Collection[str]
) -> tuple[str, ...]:
    """By default, all that are drawn in any of the cases, and those whose absence the site can learn."""
    erased = [name for _, label in cases for name in label.names if name in erasable]
    present = tuple(dict.fromkeys([*(name for _, label in cases for name in label.present), *erased]))
    if not present:
        raise RequestError(
            HTTPStatus.CONFLICT, "these labels show only what is absent. Submit a scan that has it, too."
        )
    wanted = tuple(dict.fromkeys(map(spell, Selection.parse(typed or None).names)))
    if unknown := [f"'{name}'" for name in wanted if name not in present]:
        raise ConfigError(f"structures: no waiting label shows {listed(unknown)}. Choose from: {listed(present)}.")
    return wanted or present


def _described(cases: Sequence[Labelled]) -> tuple[SentCase, ...]:
    def sent(file: MemoryFile) -> SentFile:
        return SentFile(name=file.name, size=len(file.content))

    return tuple(
        SentCase(number=scan.number, scan=sent(scan.file), label=sent(label.file), segments=label.segments)
        for scan, label in cases
    )
