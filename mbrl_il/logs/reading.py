"""Reads a log's rows, or its spaces."""

import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.logs.cells import Cells
from mbrl_il.logs.formats import ArraySheet, ParquetSheet, Sheet, format_of, minari_sheet
from mbrl_il.logs.kinds import Column, settle, space_of
from mbrl_il.logs.naming import Columns, Naming, key_of, landmarks
from mbrl_il.logs.rows import CsvSheet, workbook_sheet
from mbrl_il.logs.series import Series, read_series
from mbrl_il.problem import Problem
from mbrl_il.spaces import MAX_EXACT_INTEGER, Codec
from mbrl_il.systems.spaces_only import SpacesOnly


def read_transitions(
    path: str | Path,
    problem: Problem,
    columns: Columns | None = None,
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    time_format: str | None = None,
) -> Transitions:
    """The rows of a CSV, spreadsheet, Parquet or npz file, or of a Minari dataset's folder.

    An `InputError` names the row and column of the first cell that cannot be used.

    Args:
        columns: Maps our column names to the file's. With "time", the file is plant history: it
            has a row for each time stamp, and `problem.reward` gives the reward. One line on
            standard error then reports the rows used and set aside.
        encoding: Of a text file, such as "cp1252" or "utf-16". By default UTF-8.
        decimal: The decimal mark, "." or ",". By default the one that the numbers show.
        sheet: The name of a spreadsheet's sheet. By default the only one with a log.
        time_format: Of the time stamps, such as "%d/%m/%Y %H:%M". By default they show it.
    """
    with _opened(Path(path), columns or {}, encoding, decimal, sheet) as (log, naming):
        if naming.stamped:
            rows, report = read_series(log, naming, problem, time_format)
            with suppress(OSError):  # the terminal may have hung up
                print(f"mbrl-il: {Path(path).name}: {report}", file=sys.stderr)
            return rows
        states, actions = problem.observations, problem.actions
        vectors = naming.vectors(states.names, actions.names)
        flags = naming.masks(sum(actions.sizes))
        scalars = naming.scalars()
        cells = Cells(log, [*sum(vectors, []), *flags, *scalars.values()])
        obs, action, next_obs = map(cells.vector, vectors, (states, actions, states))
        found = {
            ours.removeprefix("episode_"): cells.scalar(ours, theirs)
            for ours, theirs in scalars.items()
        }
        if flags:
            found["action_mask"] = np.column_stack([cells.scalar("flag", name) for name in flags])
    found.setdefault("weight", np.ones_like(found["reward"]))
    found["truncated"] = found.get("truncated", False) & ~found["terminated"]
    found |= {"obs": obs, "action": action, "next_obs": next_obs}
    tensors = {name: torch.from_numpy(array).to(problem.device) for name, array in found.items()}
    return Transitions(**tensors, notes={})


def infer_spaces(
    path: str | Path,
    columns: Columns | None = None,
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    time_format: str | None = None,
    discrete: Sequence[str] | None = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
) -> tuple[Space, Space]:
    """The observation and action spaces of a log that has no env.

    `discrete` lists all that are categories: "obs", "action", or single columns. Without it the
    file must show which they are, except for a space that is given. The other options are those
    of `read_transitions`.
    """
    with _opened(Path(path), columns or {}, encoding, decimal, sheet) as (log, naming):
        if log.spaces:
            if discrete is not None:
                raise InputError("it records its spaces, so `discrete` does not apply.")
            return observation_space or log.spaces[0], action_space or log.spaces[1]
        cells, obs, actions = _columns(log, naming, time_format)
        _mark_given(obs, observation_space)
        _mark_given(actions, action_space)
        if discrete is not None:
            _mark_listed(
                obs + actions, naming, [discrete] if isinstance(discrete, str) else discrete
            )
        elif (weight := naming.own().get("weight")) and "." in log.cell(weight, 0):
            _mark_written(obs, log)
            _mark_written(actions, log)
        else:
            settle(obs, actions)
        for column in (column for column in obs + actions if column.discrete):
            values = cells.columns[column.name]
            codes = (values % 1 == 0) & (np.abs(values) <= MAX_EXACT_INTEGER)
            cells.require(column.name, codes, "the number of a category")
        return observation_space or space_of(obs), action_space or space_of(actions)


def _columns(
    log: Sheet, naming: Naming, time_format: str | None
) -> tuple[Cells, list[Column], list[Column]]:
    """The cells of a log's steps, and their columns: the observation's, then the action's."""
    vectors = naming.vectors(naming.numbered("obs"), naming.numbered("action"))
    cells: Cells
    if naming.stamped:
        cells = Series(log, sum(vectors, []), naming.times(), time_format)
        line, values = cells.steps(), cells.columns
        obs = [Column(n, values[n][line.before], values[n][line.after]) for n in vectors[0]]
        cells.keep(line.before)
    else:
        values = (cells := Cells(log, sum(vectors, []))).columns
        obs = [Column(a, values[a], values[b]) for a, b in zip(vectors[0], vectors[2], strict=True)]
    return cells, obs, [Column(name, cells.columns[name]) for name in vectors[1]]


def _mark_given(columns: list[Column], space: Space | None) -> None:
    if space:
        finite = Codec(space).finite
        for column in columns:
            column.discrete = finite


def _mark_written(columns: list[Column], log: Sheet) -> None:
    """In a file as `write_transitions` left it, only categories lack a decimal point."""
    integers = all(
        not (c.values % 1).any() and log.cell(c.name, 0).lstrip("-").isdecimal() for c in columns
    )
    for column in columns:
        column.discrete, column.exact = integers, True


def _mark_listed(columns: list[Column], naming: Naming, discrete: Sequence[str]) -> None:
    listed = {key_of(str(name)) for name in discrete}
    known: set[str] = set()
    for column in columns:
        role = "action" if column.after is None else "obs"
        keys = {role, naming.taken[column.name], key_of(column.name)}
        column.discrete, known = bool(keys & listed), known | keys
    if listed - known:
        raise InputError(
            f"`discrete` names {sorted(listed - known)}. It takes 'obs', 'action' and their "
            f"columns: {', '.join(column.name for column in columns[:40])}."
        )


@contextmanager
def _opened(
    path: Path, columns: Columns, encoding: str | None, decimal: str | None, sheet: str | None
) -> Iterator[tuple[Sheet, Naming]]:
    """The log at `path`. Errors within the block name it."""
    if not path.exists():
        raise InputError(f"There is no log at {path}.")
    if decimal not in (None, ".", ","):
        raise InputError(f"`decimal` is '.' or ',', not {decimal!r}.")
    file_format = format_of(path)
    log: Sheet
    try:
        if file_format == "csv":
            log = CsvSheet(path, landmarks(columns), encoding, decimal)
        elif file_format == "workbook":
            log = workbook_sheet(path, landmarks(columns), sheet, decimal)
        elif file_format == "npz":
            with zipfile.ZipFile(path), np.load(path) as arrays:
                log = ArraySheet(arrays)
        else:
            log = ParquetSheet(path) if file_format == "parquet" else minari_sheet(path)
        yield log, Naming(log.names, columns)
    except UnicodeError:
        raise InputError(
            f"Cannot use the log {path}: it is not {encoding or 'UTF-8'} text. Set `encoding`, "
            "such as to cp1252 for Excel's CSV on Windows, or to utf-16 for its Unicode text."
        ) from None
    except (OSError, ValueError, ImportError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot use the log {path}: {error}") from None


def logged_system(path: str | Path, columns: Columns | None = None, **options: Any) -> SpacesOnly:
    """With the spaces that `infer_spaces` finds in the log, given the same arguments."""
    return SpacesOnly(*infer_spaces(path, columns, **options))
