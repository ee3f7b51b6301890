"""Writing a file so that it is either whole or absent."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFTS = "." + "[0-9a-f]" * 16 + ".part"
ABANDONED_SECONDS = 60


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to write. It becomes `path` if the block succeeds, and is removed if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.filename is not None and Path(error.filename) == draft:
            raise OSError(error.errno, error.strerror, str(path)) from None  # the user never named the draft
        raise
    finally:
        draft.unlink(missing_ok=True)


def sweep_drafts(folder: Path) -> None:
    """Delete what killed writers left in a folder and the folders just below. A live writer's draft is younger."""
    for draft in (*folder.glob(DRAFTS), *folder.glob(f"*/{DRAFTS}")):
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                draft.unlink()
