"""Minari datasets, which store whole episodes."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from mbrl_il.core import Problem
from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.logs.sheet import ArraySheet


def _minari() -> Any:
    try:
        import minari
    except ImportError:
        raise InputError("Minari datasets need: pip install 'mbrl-il[minari]'") from None
    return minari


def minari_sheet(path: Path) -> ArraySheet:
    """`path` is a dataset's folder, or the `data` folder within it."""
    folder = path / "data" if (path / "data").is_dir() else path
    if not (folder / "metadata.json").is_file():
        raise InputError("it is not a Minari dataset, which has a data/metadata.json.")
    storage = _minari().dataset.minari_storage.MinariStorage
    # Without the spaces, Minari would import and run whatever env the file names.
    if not {"observation_space", "action_space"} <= storage.read_raw_metadata(folder).keys():
        raise InputError("its metadata.json does not record the spaces.")
    stored = storage.read(folder)
    problem = Problem(stored.observation_space, stored.action_space)
    episodes = [_columns(e, problem) for e in stored.get_episodes(range(stored.total_episodes))]
    if not episodes:
        raise InputError("it has no episodes.")
    sheet = ArraySheet({name: np.concatenate([e[name] for e in episodes]) for name in episodes[0]})
    sheet.spaces = problem.observation_space, problem.action_space
    return sheet


def _columns(episode: dict, problem: Problem) -> dict[str, np.ndarray]:
    obs = problem.observations.encode(episode["observations"]).T
    action = problem.actions.encode(episode["actions"]).T
    names, steps = problem.observations.names, np.arange(len(episode["rewards"]))
    return {
        **{name: column[:-1] for name, column in zip(names, obs, strict=True)},
        **{f"next_{name}": column[1:] for name, column in zip(names, obs, strict=True)},
        **dict(zip(problem.actions.names, action, strict=True)),
        "reward": episode["rewards"],
        "terminated": episode["terminations"],
        "truncated": episode["truncations"],
        "episode_step": (episode.get("infos") or {}).get("mbrl_il_step", steps)[: len(steps)],
    }


def write_minari(path: Path, batch: Transitions, problem: Problem) -> None:
    """Each run of consecutive steps becomes an episode. Row weights are not kept."""
    minari = _minari()
    columns = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.step
    obs, action, reward, next_obs, terminated, step = (c.numpy(force=True) for c in columns)
    last = terminated | batch.truncated.numpy(force=True)
    last[:-1] |= (next_obs[:-1] != obs[1:]).any(1) | (step[1:] == 0)
    last[-1] = True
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
