"""Writing a file so that it is either whole or absent."""

import errno
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

DRAFTS = "." + "[0-9a-f]" * 16 + ".part"
ABANDONED_SECONDS = 60
OPEN_FILES = Path("/proc/self/fd")

Guard = Callable[[Path, Path], None]
_guard: ContextVar[Guard | None] = ContextVar("guard", default=None)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a draft to write in place. It becomes `path` if the block succeeds, and is gone if not.

    Where the system can, the draft has no name until it is whole, so that not even a kill leaves it behind.
    Elsewhere it is a hidden sibling.
    """
    make_folder(path.parent)
    hidden, nameless = path.with_name(f".{secrets.token_hex(8)}.part"), _open_nameless(path.parent)
    draft = hidden if nameless is None else OPEN_FILES / str(nameless)
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if guard := _guard.get():
            guard(path, draft)
        # A link cannot replace a file. Only when given a descriptor does os.link follow the symbolic link in /proc.
        name = hidden if nameless is None or os.path.lexists(path) else path
        if nameless is not None:
            os.link(draft, name, src_dir_fd=nameless)
        if name == hidden:
            hidden.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        if error.filename is not None and Path(error.filename) in (draft, hidden):
            raise OSError(error.errno, error.strerror, str(path)) from None  # the user never named the draft
        raise
    finally:
        if nameless is not None:
            os.close(nameless)
        hidden.unlink(missing_ok=True)


@contextmanager
def guarded_by(guard: Guard) -> Iterator[None]:
    """Within the block, `atomic_path` calls `guard(path, draft)` once a draft is whole. It may raise to refuse."""
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they outlast a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Put the names in a folder on the disk. Until then, a power cut may undo a rename or a deletion."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and a drop box may be written but not read.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # Some file systems cannot do it.
            raise
    finally:
        os.close(descriptor)


def _open_nameless(folder: Path) -> int | None:
    """Linux has O_TMPFILE on its local file systems, but not on network shares."""
    if hasattr(os, "O_TMPFILE") and OPEN_FILES.is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def sweep_drafts(folder: Path) -> None:
    """Delete what killed writers left in a folder and the folders just below. A live writer's draft is younger."""
    for draft in (*folder.glob(DRAFTS), *folder.glob(f"*/{DRAFTS}")):
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                draft.unlink()
