"""Runs each job in a process of its own, so that a crash takes only that one."""

import multiprocessing
import os
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from mbrl_il.runs.sweep.jobs import Job


def run_locally(
    jobs: list[Job], cores: int, workers: int | None
) -> Generator[tuple[Job, str | None], None, None]:
    """Each job with its error, as it ends."""
    workers = min(workers or cores, len(jobs))
    # Processes fork from a server that has imported torch, which saves each of them seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mbrl_il.runs.training", "mbrl_il.runs.report.single"])
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or each would start one for every core
    waiting = jobs[::-1]
    running: dict[Any, tuple[Job, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                job, (answer, reply) = waiting.pop(), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, max(cores // workers, 1), reply))
                process.start()
                reply.close()
                running[answer] = job, process
            for ready in wait(list(running)):
                job, process = running.pop(ready)
                yield job, _error(ready, process)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()


def _work(job: Job, threads: int, reply: Connection) -> None:
    with suppress(KeyboardInterrupt):  # the sweep hears it too, and says so once
        reply.send(job.run(threads))


def _error(answer: Any, process: Any) -> str | None:
    try:
        return answer.recv()
    except EOFError:
        process.join()
        return f"Its process ended with status {process.exitcode}."
    finally:
        answer.close()
        process.join()
