"""The scans and labels that a server holds in memory, within a cap and a lifetime."""

import itertools
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from http import HTTPStatus

from medcss.io.volume import Volume
from medcss.server.errors import RequestError
from medcss.server.settings import MB
from medcss.server.submission import Submission
from medcss.server.uploads import MemoryFile

SPARE_HOURS = 4
"""The lifetime of a scan that neither has nor expects a label."""
BYTES_PER_KEY = 2000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScanKey:
    """How a client refers to a scan. Slicer's image IDs are names such as "CT", so each client has its own."""

    image: str = field(repr=False)
    client: tuple[str, str | None] | None = field(default=None, repr=False)
    """Its address, and the ID that it gives itself. A session has none, since its own ID cannot be guessed."""


@dataclass(eq=False)
class HeldScan:
    number: int
    """All that messages and logs call it by."""
    file: MemoryFile
    digest: bytes = field(repr=False)
    used: float
    keys: set[ScanKey] = field(default_factory=set, repr=False)
    drawn: set[str] = field(default_factory=set)
    """The structures that the server has drawn in it since its latest label, or that this label erased."""
    expects_label: bool = False
    submission: Submission | None = None
    image_id: str = field(default="", repr=False)
    """The latest that a client gave it."""
    unpacked: Volume | None = field(default=None, repr=False)
    """Of the latest upload only, which the next request most likely asks for."""

    @property
    def size(self) -> int:
        label = len(self.submission.file.content) if self.submission else 0
        return len(self.file.content) + label + BYTES_PER_KEY * len(self.keys)

    @property
    def is_spare(self) -> bool:
        """Whether nobody's work depends on it. Slicer sends a session's scan again by itself."""
        return not self.expects_label and self.submission is None


class Datastore:
    """Each scan is held once, with at most one label. Use it from one thread.

    Args:
        capacity: In bytes. Spare scans make way for others, and beyond that new scans and labels are refused.
        hours: How long after its last use a scan is dropped, with its label.
        clock: Gives seconds. The default goes on while the machine sleeps.
    """

    def __init__(self, capacity: int, hours: float, clock: Callable[[], float] = time.time) -> None:
        self.capacity, self.hours, self.clock = capacity, hours, clock
        self.scans: list[HeldScan] = []
        self.expired = 0
        """How many labels reached the end of their lifetime untrained."""
        self._numbers = itertools.count(1)

    @property
    def size(self) -> int:
        return sum(scan.size for scan in self.scans)

    @property
    def labelled(self) -> dict[int, tuple[HeldScan, Submission]]:
        """The scans whose labels wait to be trained on, by number."""
        return {scan.number: (scan, scan.submission) for scan in self.scans if scan.submission}

    def add(self, key: ScanKey, file: MemoryFile, digest: bytes) -> HeldScan:
        """Hold a scan under `key`. A scan that had the key before keeps its label."""
        self.forget(key)
        scan = next((scan for scan in self.scans if scan.digest == digest), None)
        self._make_room(BYTES_PER_KEY + (0 if scan else len(file.content)), "scan", keep=scan)
        if scan is None:
            scan = HeldScan(next(self._numbers), file, digest, self.clock())
            self.scans.append(scan)
        scan.keys.add(key)
        scan.used = self.clock()
        if key.client:
            scan.expects_label, scan.image_id = True, key.image
        return scan

    def keep_unpacked(self, scan: HeldScan, image: Volume) -> None:
        for other in self.scans:
            other.unpacked = image if other is scan else None

    def find(self, key: ScanKey) -> HeldScan | None:
        """Finding a scan counts as using it."""
        for scan in self.scans:
            if key in scan.keys:
                scan.used = self.clock()
                return scan
        return None

    def get(self, key: ScanKey) -> HeldScan:
        if scan := self.find(key):
            return scan
        raise self._missing()

    def forget(self, key: ScanKey) -> None:
        """Take a key away. A scan that nobody can refer to any more is dropped, unless it has a label."""
        if scan := self.find(key):
            scan.keys.remove(key)
            scan.expects_label &= any(other.client for other in scan.keys)
            if not scan.keys and scan.submission is None:
                self.scans.remove(scan)

    def remove(self, number: int) -> None:
        """Drop a scan and its label, because a client asks for it."""
        scan = next((scan for scan in self.scans if scan.number == number), None)
        if scan is None:
            raise RequestError(HTTPStatus.NOT_FOUND, f"there is no scan {number}. GET /datastore/ lists them.")
        if scan.submission and scan.submission.in_training:
            raise RequestError(HTTPStatus.CONFLICT, f"scan {number} is being trained on. Stop the training first.")
        self.scans.remove(scan)
        if scan.submission:
            log.warning("the label of scan %d was withdrawn", number)

    def submit(self, scan: HeldScan, submission: Submission) -> None:
        """Give a scan its label, in place of any that it had."""
        if scan not in self.scans:  # It went while the label was being read.
            raise self._missing()
        replaced = len(scan.submission.file.content) if scan.submission else 0
        self._make_room(len(submission.file.content) - replaced, "label", keep=scan)
        scan.submission, scan.expects_label = submission, False
        scan.drawn = set(submission.absent)

    def release(self, submissions: Collection[Submission], learned: Collection[str]) -> None:
        """A step has learned these structures from these labels. Their other structures go on waiting."""
        for scan, submission in self.labelled.values():
            if submission in submissions:
                submission.segments = tuple(segment for segment in submission.segments if segment.name not in learned)
                scan.submission = submission if submission.segments else None

    def expire(self) -> None:
        """Drop what is past its lifetime. A label that is being trained on is in use."""
        now = self.clock()
        for scan in list(self.scans):
            if scan.submission and scan.submission.in_training:
                scan.used = now
            if now - scan.used > 3600 * (min(SPARE_HOURS, self.hours) if scan.is_spare else self.hours):
                self.scans.remove(scan)
                if scan.submission:
                    self.expired += 1
                    log.warning("the label of scan %d expired untrained, after %g hours", scan.number, self.hours)

    def _make_room(self, size: int, what: str, keep: HeldScan | None) -> None:
        spare = sorted((scan for scan in self.scans if scan.is_spare and scan is not keep), key=lambda scan: scan.used)
        needed = self.size - sum(scan.size for scan in spare)
        if needed + size > self.capacity:
            raise RequestError(
                HTTPStatus.INSUFFICIENT_STORAGE,
                f"the {what} was not accepted: it takes {size / MB:.3g} MB, and {needed / MB:.3g} of the server's"
                f" {self.capacity / MB:g} MB hold {len(self.labelled)} untrained label(s), and scans that wait for one."
                " Press Train to free them, and then send it again.",
            )
        while self.size + size > self.capacity:
            self.scans.remove(spare.pop(0))

    def _missing(self) -> RequestError:
        return RequestError(
            HTTPStatus.NOT_FOUND,
            "the server does not hold this scan: it has expired, or this client never sent it. Upload it again. "
            "In Slicer, save the segmentation, close the scene, load the scan, and use Import Label.",
        )
