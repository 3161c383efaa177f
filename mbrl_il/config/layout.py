"""The files of a run folder, which one process at a time may write to."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from mbrl_il.errors import InputError, StorageError

CONFIG = "config.yaml"
SIGNATURE = "signature"
METRICS = "metrics.jsonl"
TRANSITIONS = "transitions.bin"
AGENT = "agent.safetensors"
CHECKPOINT = "checkpoint.safetensors"
PREVIOUS_CHECKPOINT = "checkpoint.previous.safetensors"
BATCHES = "batches"
REPORT = "report.html"
LOCK = ".lock"


def existing_run(path: str | Path) -> Path:
    if not (Path(path) / CONFIG).is_file():
        raise InputError(f"{path} is not a run folder: it has no {CONFIG}.")
    return Path(path)


def new_folder(name: str) -> Path:
    """Make runs/NAME-TIME. Making it is what keeps two runs from choosing the same one."""
    stem = f"{re.sub(r'[^A-Za-z0-9._-]+', '-', name)[:80]}-{time.strftime('%Y%m%d-%H%M%S')}"
    for copy in itertools.count():
        path = Path("runs", f"{stem}-{copy}" if copy else stem)
        try:
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
        except OSError as error:
            raise StorageError(
                f"Cannot make {path.absolute()}: {error.strerror}. Name another folder with `out`."
            ) from error
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder` and hold its lock, which the system frees if the process dies."""
    lock = filelock.FileLock(folder.absolute() / LOCK, timeout=0, thread_local=False)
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
