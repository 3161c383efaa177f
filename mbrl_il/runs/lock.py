"""One writer to a folder at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from mbrl_il.errors import InputError, StorageError
from mbrl_il.runs import layout


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder` and hold its lock, which the system frees if the process dies."""
    lock = filelock.FileLock(folder.absolute() / layout.LOCK, timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is writing to {folder}.") from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
