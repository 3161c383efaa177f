"""Runs jobs on a Ray cluster. A run's files travel with its task, so no disk is shared."""

import logging
import os
import tempfile
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

from mbrl_il.errors import InputError
from mbrl_il.runs.lock import locked
from mbrl_il.runs.sweep.jobs import FINISHED, Job

_RETRIES = 3  # after the loss of a node or a worker


def run_on_ray(
    jobs: list[Job], address: str, root: Path, workers: int | None
) -> Generator[tuple[Job, str | None], None, None]:
    """Each job with its error, as it ends."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError('A cluster needs the ray extra: pip install ".[ray]".') from None
    from mbrl_il.runs.files import write_atomically

    # The working directory goes along, because it holds the user's envs, classes and logs.
    skipped = [f"/{os.path.relpath(root)}", "/runs", "/wandb", ".venv", "venv", ".git"]
    runtime = {"working_dir": str(Path.cwd()), "excludes": skipped}
    try:
        ray.init(address, runtime_env=runtime, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"Cannot use the Ray cluster at {address}: {error}") from error
    task, waiting = ray.remote(max_retries=_RETRIES)(_work), jobs[::-1]
    running: dict[ray.ObjectRef, Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < (workers or len(jobs)):
                job = waiting.pop()
                threads = job.options.get("threads", 1)
                running[task.options(num_cpus=threads).remote(job, _files(job.folder))] = job
            (done,), _ = ray.wait(list(running))
            job = running.pop(done)
            try:
                failure, files = ray.get(done)
            except ray.exceptions.RayError as error:
                failure, files = str(error).strip().splitlines()[-1], {}
            with locked(job.folder):
                for name in sorted(files, key=lambda name: name == FINISHED):
                    write_atomically(job.folder / Path(name).name, files[name])
            yield job, failure
    finally:
        ray.shutdown()


def _work(job: Job, files: dict[str, bytes]) -> tuple[str | None, dict[str, bytes]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, job.folder.name)
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return replace(job, folder=folder).run(threads=1), _files(folder)


def _files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}
