"""The rule for every output: medcss replaces or deletes only what it wrote itself, and nobody has changed since."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from medcss.errors import OutputError
from medcss.io.atomic import guarded_by, sync_folder
from medcss.io.outputs.record import FileLine, Origin, OutputRecord

SITE_FILES = ("site.json", "policy.toml")


class OutputFolder:
    """A folder that results go to.

    With `overwrite`, files that are not medcss's own are replaced too. `inputs` are never replaced or deleted.
    """

    def __init__(self, path: Path, *, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        _require_outside_sites(path)
        self.path, self.overwrite = path, overwrite
        self.record = OutputRecord(path)
        self.protect(inputs)

    def protect(self, inputs: Iterable[Path]) -> None:
        """These are the inputs from now on."""
        self._inputs = {_identity(file) for file in inputs if os.path.exists(file)}  # noqa: PTH110

    def require_no_input(self, files: Iterable[Path]) -> None:
        for file in filter(self._is_input, files):
            raise OutputError(f"{file}: is one of the inputs, and would be overwritten. Choose another place for it.")

    def require_free(self, files: Iterable[Path], kind: str) -> None:
        """Raises OutputError unless each file may be written. Call it before the work, to fail early."""
        existing = [file for file in files if os.path.lexists(file)]
        self.require_no_input(existing)
        with self.record.reading():
            for file in existing:
                self._require_replaceable(file, kind)

    @contextmanager
    def writing(self, files: Sequence[Path], origin: Origin) -> Iterator[None]:
        """Within the block, write `files` through `atomic_path`. Each is checked and recorded as it takes its place."""

        def guard(file: Path, draft: Path) -> None:
            if file in files:
                digest = sha256_of(draft)
                self.require_free([file], origin.kind)
                earlier = self._own_hash(file, origin.kind)
                self.record.append(FileLine(file=self.name_of(file), sha256=digest, replaces=earlier, origin=origin))

        with self.record.writing(), guarded_by(guard):
            yield

    def origin_of(self, file: Path) -> Origin | None:
        """Where a file came from, if it is still as medcss last wrote it."""
        line = self.record.files.get(self.name_of(file))
        return line.origin if line and self._own_hash(file, line.origin.kind) == line.sha256 else None

    def is_own(self, file: Path, kind: str) -> bool:
        return self._own_hash(file, kind) is not None

    def discard(self, file: Path, kind: str) -> None:
        """Delete a file if it is medcss's own, and no input. Call it while the record is `writing`."""
        if self.is_own(file, kind) and not self._is_input(file):
            file.unlink()
            sync_folder(file.parent)

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def _is_input(self, file: Path) -> bool:
        return file.exists() and _identity(file) in self._inputs

    def _own_hash(self, file: Path, kind: str) -> str | None:
        line = self.record.files.get(self.name_of(file))
        if not line or line.origin.kind != kind or file.is_symlink() or not file.is_file():
            return None
        digest = sha256_of(file)
        return digest if digest in (line.sha256, line.replaces) else None

    def _require_replaceable(self, file: Path, kind: str) -> None:
        if file.exists() and not file.is_file():
            raise OutputError(f"{file}: is a folder or a device, and the result is a file. Choose another name.")
        empty = not file.is_symlink() and not file.stat().st_size  # as `mktemp` leaves it
        if self.overwrite or empty or self.is_own(file, kind):
            return
        line = self.record.files.get(self.name_of(file))
        if line is None:
            fault = "exists, and medcss has no record of writing it"
        elif line.origin.kind != kind:
            fault = f"exists, and is another command's {line.origin.kind}"
        else:
            fault = "was changed after medcss wrote it"
        raise OutputError(f"{file}: {fault}, so it is kept. Move it, choose another place, or pass --overwrite.")


class OutputFile:
    """A command's one result. Make it before the work, since it raises OutputError if the place is taken."""

    def __init__(self, path: Path, origin: Origin, *, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        self.path, self.origin = path, origin
        self.folder = OutputFolder(path.parent, inputs=inputs, overwrite=overwrite)
        self.folder.require_free([path], origin.kind)

    def writing(self) -> AbstractContextManager[None]:
        return self.folder.writing([self.path], self.origin)


def origin_from(kind: str, source: str | Path, steps: Iterable[str] = ()) -> Origin:
    return Origin(kind=kind, source=os.path.realpath(source), steps=tuple(steps))


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _identity(file: Path) -> object:
    """The same for every path and link that leads to one file. Some network drives number no file."""
    status = file.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else file.resolve()


def _require_outside_sites(path: Path) -> None:
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        if all(os.path.lexists(folder / name) for name in SITE_FILES):
            raise OutputError(f"{path}: is inside the site {folder}, which holds only its own files. Write elsewhere.")
