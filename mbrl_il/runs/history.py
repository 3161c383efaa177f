"""The rows that exist before a run takes its next step: logs, and the steps of a stopped run."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from mbrl_il import defaults
from mbrl_il.config.settings import Settings
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.problem import Problem

_FIRST_ROWS = 2000  # of rounds that are made one, at most


@dataclass(frozen=True)
class History:
    rows: Transitions | None  # the logs come first
    logged: int
    lost: int = 0  # real steps that were taken, and whose rows are gone
    told: tuple[range, ...] = ()  # the real steps that each call of `tell` brought

    def real_steps(self, rows: int) -> int:
        """The real steps taken by the time that the data has this many rows."""
        return max(rows - self.logged, 0) + self.lost

    def seed(self, seed: int) -> int:
        """Logs may come from a run with this seed, whose random numbers must not be played again.

        Nor must those of lost rows be.
        """
        return seed + ((self._digest + self.lost) << 64)

    def require_logs(self, logs: Transitions | None) -> None:
        if logs and _digest(logs) != self._digest:
            raise InputError(
                f"The logs are not the {self.logged:,} rows that this run began with, and a "
                "resumed run cannot take in others. Start a new run to learn from them."
            )

    def backlog(
        self, done: int, round_steps: Callable[[int], int], one_shot: bool, later: int | None
    ) -> list[Transitions]:
        """The rounds that the rows after the first `done` make.

        With `later`, the first rounds of the logs are one, which leaves that many after it. It
        costs far less than they would, and shows from the start whether memory is needed.
        """
        batches, shift = [], self.logged - self.lost
        logs = [range(self.logged), *(range(t.start + shift, t.stop + shift) for t in self.told)]
        while self.rows and done < len(self.rows):
            if log := next((log for log in logs if done in log), None):
                size = math.ceil(len(log) / defaults.log_rounds(len(log), one_shot))
                if later is not None and not done:
                    size *= max(min(_FIRST_ROWS, len(log) + size - 1 - later * size) // size, 1)
                end = min(done + size, log.stop)
            else:
                end = done + round_steps(done - self.logged)
            batches.append(self.rows[done:end])
            done = end
        return batches

    @cached_property
    def _digest(self) -> int:
        return _digest(self.rows and self.rows[: self.logged])


def read_logs(settings: Settings, problem: Problem) -> Transitions | None:
    logs = settings.logs.all() if isinstance(settings.logs, Dataset) else settings.logs
    if isinstance(logs, str | Path):
        from mbrl_il.logs import read_transitions  # it loads DuckDB

        return read_transitions(logs, problem, settings.log_columns, **settings.log_format)
    widths = problem.observations.width, problem.actions.width
    if logs is None or (
        isinstance(logs, Transitions) and (logs.obs.shape[1], logs.action.shape[1]) == widths
    ):
        return logs and logs.map(lambda column: column.to(problem.device))
    raise InputError("logs must be a file, or Transitions or a Dataset from the same spaces.")


def _digest(logs: Transitions | None) -> int:
    """Tells logs apart by their steps; 0 for none."""
    if not logs:
        return 0
    steps = torch.column_stack([logs.obs, logs.reward, logs.next_obs])
    return 1 + zlib.crc32(steps.numpy(force=True).data)
