"""Writes a log that `read_transitions` reads back."""

import re
import tempfile
from pathlib import Path

import numpy as np

from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.logs.formats import duckdb_connection, format_of, import_minari
from mbrl_il.logs.naming import OPTIONAL, REQUIRED, VECTORS
from mbrl_il.problem import Problem


def write_transitions(
    path: str | Path, transitions: Transitions, problem: Problem, *, overwrite: bool = False
) -> None:
    """Write CSV, Parquet or npz, as the suffix says, or a Minari dataset if there is none.

    The log appears whole or not at all. `overwrite` allows replacing a file, never a dataset.
    """
    path = Path(path)
    file_format = format_of(path)
    if file_format == "workbook":
        raise InputError(f"Cannot write the log {path}: spreadsheets are only read. Write a .csv.")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} already exists.")
    if not len(transitions):
        raise InputError(f"There are no transitions to write to {path}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent.resolve()) as scratch:
            draft = Path(scratch, path.name)
            if file_format == "minari":
                _write_minari(draft, transitions, problem)
            elif file_format == "npz":
                with draft.open("wb") as file:
                    np.savez(file, **_columns(transitions, problem))  # type: ignore[arg-type]
            else:
                _write_table(draft, _columns(transitions, problem), file_format)
            draft.replace(path)
    except (OSError, InputError) as error:
        raise InputError(f"Cannot write the log {path}: {error}") from None


def _write_table(path: Path, columns: dict[str, np.ndarray], file_format: str) -> None:
    with duckdb_connection("the disk or the memory may be full.") as database:
        log = database.register("log", columns).table("log")
        if file_format == "csv":
            log.write_csv(str(path), sep="\t" if path.suffix.lower() == ".tsv" else ",")
        else:
            log.write_parquet(str(path))


def _write_minari(path: Path, batch: Transitions, problem: Problem) -> None:
    """Each run of consecutive steps becomes an episode. Row weights are not kept."""
    minari = import_minari()
    columns = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.step
    obs, action, reward, next_obs, terminated, step = (c.numpy(force=True) for c in columns)
    last = ~batch.follows().roll(-1).numpy(force=True)
    ends = np.flatnonzero(last) + 1
    episodes = (
        minari.data_collector.EpisodeBuffer(
            observations=problem.observations.decode(np.vstack([obs[rows], next_obs[rows][-1]])),
            actions=problem.actions.decode(action[rows]),
            rewards=reward[rows].astype(float),
            terminations=terminated[rows],
            truncations=last[rows] & ~terminated[rows],
            # A run of steps need not begin at a reset, and only those that do are start states.
            infos={"mbrl_il_step": np.append(step[rows], -1)},
        )
        for rows in map(slice, [0, *ends[:-1]], ends)
    )
    path.mkdir()
    spaces = problem.observation_space, problem.action_space
    storage = minari.dataset.minari_storage.MinariStorage.new(path / "data", *spaces)
    name = path.name if re.search(r"-v\d+$", path.name) else f"{path.name}-v0"
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
    storage.update_episodes(episodes)


def _columns(batch: Transitions, problem: Problem) -> dict[str, np.ndarray]:
    columns = {}
    codecs = problem.observations, problem.actions, problem.observations
    for role, codec in zip(VECTORS, codecs, strict=True):
        rows = getattr(batch, role).numpy(force=True)
        for name, size, column in zip(codec.names, codec.sizes, rows.T, strict=True):
            columns[role + name.removeprefix(codec.role)] = column.astype("i8" if size else "f4")
    scalars = {
        name: getattr(batch, name.removeprefix("episode_")).numpy(force=True)
        for name in REQUIRED + OPTIONAL
    }
    if batch.action_mask is not None:
        flags = batch.action_mask.numpy(force=True).T
        scalars |= {f"action_mask_{i}": flag.astype("i1") for i, flag in enumerate(flags)}
    return columns | {name: np.ascontiguousarray(column) for name, column in scalars.items()}
