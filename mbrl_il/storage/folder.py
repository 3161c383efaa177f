"""A run's folder, which one process at a time may write to.

Steps reach the journal first, then a round reaches the checkpoint, and only then does its row
reach the log. So after a kill at any moment, each file can be completed from the one before.
"""

import itertools
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mbrl_il.agent import Agent
from mbrl_il.config import layout
from mbrl_il.config.layout import locked
from mbrl_il.config.settings import Settings
from mbrl_il.config.text import config_text
from mbrl_il.data import Transitions
from mbrl_il.errors import InputError, MbrlError, StorageError
from mbrl_il.files import write_atomically, writing
from mbrl_il.metrics import Row, append_row, as_lines, read_rows, steps_in
from mbrl_il.problem import Problem
from mbrl_il.storage.archive import pack, unpack
from mbrl_il.storage.capture import Anchors, Capture
from mbrl_il.storage.journal import Contents, Journal
from mbrl_il.storage.saved_agent import pack_agent, read_agent, restoring
from mbrl_il.storage.signature import sign
from mbrl_il.trainer import Round

_CHECKPOINTS = layout.CHECKPOINT, layout.PREVIOUS_CHECKPOINT
_RELEARN = f"Delete the checkpoint files and resume, to learn again from {layout.TRANSITIONS}."


def refuse_used(path: Path) -> None:
    """A folder is unused until its config is whole."""
    leftovers = (layout.LOCK, f".{layout.CONFIG}.partial")
    if path.is_file() or (path.is_dir() and any(f.name not in leftovers for f in path.iterdir())):
        advice = f"Continue that run with `mbrl-il resume {path}`, or choose another folder."
        is_run = (path / layout.CONFIG).exists()
        raise InputError(
            f"{path} already exists and is never overwritten. "
            + (advice if is_run else "Choose a new or empty folder.")
        )


class RunFolder:
    """Holds the folder's lock until `close` or `release`."""

    journal: Journal
    _written: Future | None
    _left_as: list | None = None  # while it is released

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._saved_agent: Agent | None = None
        self._reported: set[str] = set()
        self._opened = ExitStack()
        self._opened.enter_context(locked(path))
        self._writer, self._written = ThreadPoolExecutor(1), None

    def write_config(self, settings: Settings) -> None:
        write_atomically(self.path / layout.CONFIG, config_text(settings).encode())
        sign(self.path)

    def open_journal(self, problem: Problem, logs: Transitions | None, env: int) -> Contents:
        """The stored rows. A new journal starts with `logs`; `env` is the env's fingerprint."""
        self.journal = journal = Journal(self.path / layout.TRANSITIONS, problem)
        self._logged_rows = read_rows(self.path / layout.METRICS)
        if not journal.path.exists() and not self._logged_rows:
            journal.create(logs, env)
        stored = journal.read(steps_in(self._logged_rows))
        journal.require_env(env)
        if stored.damage and not stored.rows:
            raise StorageError(
                f"{stored.damage} Put that file back, or build on the model in a new run, with "
                f"simulator={str(self.path)!r}."
            )
        if stored.damage:
            self._set_back(stored)
        journal.open()
        self.set_aside = set(stored.rows.notes["set_aside"].nonzero()[:, 0].tolist())
        self._opened.callback(journal.close)
        return stored

    def _set_back(self, stored: Contents) -> None:
        """Keep the files as they are, and drop the checkpoints that learned from a lost row."""
        kept = self._keep(layout.TRANSITIONS, layout.METRICS, layout.AGENT, *_CHECKPOINTS)
        for path in (self.path / name for name in _CHECKPOINTS):
            with suppress(StorageError):
                if unpack(path)[0]["progress"]["offsets"][-1] > stored.intact:
                    path.unlink()
        warnings.warn(
            f"{stored.damage} The run goes on from the other {len(stored.rows):,}, and the files "
            f"as they were are in {kept}.",
            stacklevel=2,
        )

    def _keep(self, *names: str) -> Path:
        """Copy files into a new folder, since what is about to replace them may hold less."""
        folders = (self.path / f"damaged-{number}" for number in itertools.count(1))
        kept = next(folder for folder in folders if not folder.exists())
        with writing(kept):
            kept.mkdir()
            for name in names:
                if (self.path / name).exists():
                    shutil.copyfile(self.path / name, kept / name)
        return kept

    def append(self, rows: Transitions) -> None:
        """Add steps that were taken elsewhere to the journal, and wait until they are on disk."""
        columns = {"action_mask": rows.action_mask}
        fields = {name: c.numpy(force=True) for name, c in columns.items() if c is not None}
        self.journal.append(rows.to_matrix().numpy(force=True), **fields)
        self.journal.sync()

    def stored_agent(self, device: str) -> Agent | None:
        """The best agent so far, if there is one that can be read."""
        if not (self.path / layout.AGENT).exists() and not self._logged_rows:
            return None
        try:
            return read_agent(self.path / layout.AGENT, device)
        except MbrlError as error:
            found = (self.path / layout.AGENT).exists()
            kept = f" That file is kept in {self._keep(layout.AGENT)}." if found else ""
            warnings.warn(f"{error}{kept} The latest agent takes its place.", stacklevel=2)
            return None

    def save_agent(self, agent: Agent) -> None:
        if agent is not self._saved_agent:
            content, lost = pack_agent(agent)
            self._later(write_atomically, self.path / layout.AGENT, content)
            self._saved_agent = agent
            self._report(lost)

    def save_round(
        self, round: Round, agent: Agent, progress: dict[str, Any], anchors: Anchors
    ) -> None:
        """Checkpoint the anchored components, which have just learned in `round`."""
        self.wait()
        rows = round.batch.to_matrix().numpy(force=True)  # the collector may have given weights
        self.journal.amend(progress["offsets"][-2], "transition", rows)
        for at in self.set_aside ^ round.set_aside.keys():
            self.journal.amend(at, "set_aside", np.array([[at in round.set_aside]]))
        self.set_aside = set(round.set_aside)
        self.journal.count()
        self._later(self.journal.sync)
        self.save_agent(agent)
        capture = Capture(anchors)
        manifest = {"progress": progress, "components": capture.encode(anchors.roots)}
        content, previous = pack(manifest, capture.arrays), self.path / layout.PREVIOUS_CHECKPOINT
        self._later(write_atomically, self.path / layout.CHECKPOINT, content, previous=previous)
        self._report(capture.lost)

    def wait(self) -> None:
        """Until all that was saved is on disk. It raises what went wrong in writing."""
        if self._written:
            self._written.result()

    def restore(self, build: Callable[[dict], Anchors], device: str) -> dict[str, Any] | None:
        """Return the last good checkpoint's progress, and fill the components that `build` gives
        for that progress.
        """
        paths = [self.path / name for name in _CHECKPOINTS]
        faults = []
        for path in filter(Path.exists, paths):
            try:
                manifest, arrays, version = unpack(path)
            except StorageError as fault:
                faults.append(str(fault))
                continue
            with restoring(path, arrays, version, device, build(manifest["progress"])) as restore:
                restore.decode(manifest["components"])
            for why in {missing.why for missing in restore.missing}:
                warnings.warn(f"Part of the checkpoint was not restored. {why}", stacklevel=2)
            if faults:
                warnings.warn(f"{faults[0]} Going on from the one before it.", stacklevel=2)
                paths[0].unlink()  # or the next save would put it in the good one's place
            if manifest["progress"]["offsets"][-1] > self.journal.rows:
                raise StorageError(f"{self.journal.path} is truncated. {_RELEARN}")
            return manifest["progress"]
        if faults:
            raise StorageError(f"{' '.join(faults)} The real steps are safe. {_RELEARN}")
        return None

    def mend_log(self, rounds: int, unlogged: list[Row]) -> list[Row]:
        """Make the log hold each of the checkpoint's `rounds` once, and return its rows."""
        path = self.path / layout.METRICS
        if rounds and not path.exists():
            warnings.warn(f"{path} is missing, so the earlier rows are lost.", stacklevel=2)
        by_round = {row["round"]: row for row in unlogged + self._logged_rows}
        rows = [by_round[index] for index in sorted(by_round) if index <= rounds]
        write_atomically(path, as_lines(rows))
        return rows

    def log(self, row: Row) -> None:
        self._later(append_row, self.path / layout.METRICS, row)

    def complete_log(self, rows: list[Row]) -> None:
        self.wait()
        write_atomically(self.path / layout.METRICS, as_lines(rows))

    def release(self) -> None:
        """Let other processes write, until `reclaim`. Days may lie between two batches."""
        self.wait()
        self._left_as = self._stamp()
        self._opened.close()

    def reclaim(self) -> None:
        if self._left_as is not None:
            with ExitStack() as opened:
                opened.enter_context(locked(layout.existing_run(self.path)))
                if self._stamp() != self._left_as:
                    raise InputError(
                        f"The run in {self.path} has gone on elsewhere since this object last "
                        "used it. Open it again with Run.resume."
                    )
                self.journal.open_at_end()
                opened.callback(self.journal.close)
                self._opened, self._left_as = opened.pop_all(), None

    def _stamp(self) -> list:
        """It changes with every step, round or log that is added."""
        paths = [self.journal.path, self.path / layout.CHECKPOINT]
        paths += sorted(self.path.glob(f"{layout.BATCHES}/*.safetensors"))
        sizes = [path.stat().st_size for path in paths if path.exists()]
        return [sizes, len(read_rows(self.path / layout.METRICS))]

    def close(self) -> None:
        with self._opened:
            self._writer.shutdown()

    def _later(self, write: Callable, *args: Any, **kwargs: Any) -> None:
        """Write in order while the next round runs: waiting for the disk is most of the cost."""
        before = self._written

        def in_turn() -> None:
            if before:
                before.result()  # a failure stops every later write
            write(*args, **kwargs)

        self._written = self._writer.submit(in_turn)

    def _report(self, lost: set[str]) -> None:
        for kind in sorted(lost - self._reported):
            warnings.warn(
                f"A {kind} cannot be saved, so it will be absent after `load` or `resume`. Keep "
                "state in objects of module-level classes, or name it in the class's `transient`.",
                stacklevel=2,
            )
        self._reported |= lost
