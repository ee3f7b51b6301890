"""What a server does for its clients, apart from HTTP."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path

from medcss.io.names import Spellings
from medcss.io.volume import Volume
from medcss.server.datastore import Datastore, HeldScan, ScanKey
from medcss.server.errors import RequestError
from medcss.server.inference import MaskSuffix, Segmenter, ServedMask
from medcss.server.messages import TrainOptions
from medcss.server.settings import MB, ServerSettings
from medcss.server.submission import Submission, read_submission
from medcss.server.training import TrainingRun
from medcss.server.uploads import MemoryFile, digest_of_scan, load_scan
from medcss.store.folder import Store


class LabelService:
    """The loop of segment, correct and train, for one site. Call it from the event loop only."""

    def __init__(self, site: Path, settings: ServerSettings) -> None:
        self.site, self.settings = site.absolute(), settings
        self.segmenter = Segmenter(site)
        self.datastore = Datastore(round(settings.memory_mb * MB), settings.hours)
        self.run: TrainingRun | None = None
        """The latest."""
        self._reader = ThreadPoolExecutor(1)  # One upload at a time is unpacked to be checked.

    def store(self) -> Store:
        """The site as it is now."""
        return Store(self.site)

    async def hold(self, key: ScanKey, file: MemoryFile) -> HeldScan:
        self.datastore.forget(key)  # If this scan is refused, its name must not lead to another patient's.
        image, digest = await asyncio.wrap_future(self._reader.submit(_unpack, file))
        scan = self.datastore.add(key, file, digest)
        self.datastore.keep_unpacked(scan, image)
        return scan

    async def segment(self, scan: HeldScan, suffix: MaskSuffix) -> ServedMask:
        mask = await self.segmenter.segment(scan.file, suffix, scan.unpacked)
        scan.drawn |= mask.drawn
        return mask

    async def read_label(self, scan: HeldScan, file: MemoryFile, names: Sequence[str] | None) -> Submission:
        """`names` are those of the values 1, 2, ... By default they are the site's."""
        store, drawn = self.store(), set(scan.drawn)
        spell, order = self._spellings(store), list(store.values) if names is None else names
        reading = self._reader.submit(
            lambda: read_submission(file, scan.unpacked or load_scan(scan.file), order, spell, drawn)
        )
        return await asyncio.wrap_future(reading)

    def train(self, options: TrainOptions) -> TrainingRun:
        if self.run and self.run.running:
            raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, "the site is being trained. Wait for that, or stop it.")
        store = self.store()
        spell = self._spellings(store)
        self.run = TrainingRun(store, self.datastore, options, spell, on_step=self.segmenter.load_soon)
        return self.run

    def _spellings(self, store: Store) -> Spellings:
        """So that two labels which spell a new structure differently still teach one."""
        waiting = [name for _, label in self.datastore.labelled.values() for name in label.names]
        return Spellings(store.config.structures, [*store.values, *waiting])


def _unpack(file: MemoryFile) -> tuple[Volume, bytes]:
    image = load_scan(file)
    return image, digest_of_scan(image)
