"""The Python API: one class, with a method for each command."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

from medcss.config import load_config
from medcss.site.store import Store

AnyPath = str | PathLike[str]


class Site:
    def __init__(self, store: Store) -> None:
        self.store = store

    @classmethod
    def create(cls, path: AnyPath, *, method: str | None = None, config: AnyPath | None = None) -> Self:
        return cls(Store.create(Path(path), load_config(method, Path(config) if config else None)))

    @classmethod
    def open(cls, path: AnyPath) -> Self:
        return cls(Store.open(Path(path)))

    def export(self, file: AnyPath, **options: Any) -> Any:
        from medcss.site.exchange import export_bundle

        return export_bundle(self.store, Path(file), **options)

    def import_bundles(self, files: Sequence[AnyPath], *, sender: str | None = None) -> Any:
        from medcss.site.exchange import import_bundles

        return import_bundles(self.store, [Path(f) for f in files], sender=sender, encoder_hash=self._encoder_hash)

    def remove(self, step: int, *, cascade: bool = False) -> Any:
        from medcss.site.removal import remove_step

        return remove_step(self.store, step, cascade=cascade)

    def audit(self) -> Any:
        from medcss.privacy.audit import audit

        return audit(self.store.path)

    def _encoder_hash(self) -> str:
        from medcss.models.encoder import load_encoder

        return load_encoder(self.store.config.model, self.store.config.weights).digest
