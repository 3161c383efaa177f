"""What `Run.tell` takes from a log."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mbrl_il.config.options import check_options, choices
from mbrl_il.config.settings import Settings
from mbrl_il.errors import InputError
from mbrl_il.problem import Problem
from mbrl_il.runs.history import History, read_logs
from mbrl_il.storage.batches import Told


def read_told(
    log: Any,
    options: dict[str, Any],
    settings: Settings,
    problem: Problem,
    history: History,
    earlier: list[Told],
) -> Told:
    """The rows of `log`, and which of them the run lacks. `options` say how to read it."""
    from mbrl_il.logs.overlap import Log, new_rows  # that package loads DuckDB

    known = ["log_columns", *settings.log_format]
    for name in options.keys() - known:
        raise InputError(f"tell has no option {name!r}. {choices(name, known)}")
    reading = replace(settings, logs=log, **check_options(Settings, options, "tell"))
    if not (rows := read_logs(reading, problem)):
        raise InputError(f"There are no steps in {log!r}.")
    if not rows.to_matrix().isfinite().all():
        raise InputError("The steps hold NaN or infinity.")
    # A log may mix the turns of several policies, so none of it is known to be on-policy.
    rows = replace(rows, exploratory=torch.ones_like(rows.exploratory), notes={})
    logs = [Log(told.name, told.rows) for told in earlier if told.rows]
    if stored := history.rows:
        # All the data as one log: for steps that the run took itself, or a join of short logs.
        untold = len(stored) - history.logged - sum(map(len, history.told))
        logs += [Log(None, stored)] if untold or len(rows) >= len(stored) else []
        logs += [Log(_name(settings.logs), stored[: history.logged])] if history.logged else []
    new = new_rows(Log(_name(log), rows), logs, problem)
    return Told(_name(log), rows, new, history.real_steps(len(stored or ())))


def _name(log: Any) -> str | None:
    return Path(log).name if isinstance(log, str | Path) else None
