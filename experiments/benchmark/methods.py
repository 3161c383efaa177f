"""mbrl-il with its defaults, and the model-free peers with RL Zoo's settings where it has any."""

import gc
import resource
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import CrossQ, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import mbrl_il
from experiments.benchmark.race import TASKS, Race
from experiments.benchmark.summary import KEPT, OURS

_WIDE = {"net_arch": [256, 256]}
_SB3 = {"PPO": PPO, "DQN": DQN, "SAC": SAC, "CrossQ": CrossQ, "RecurrentPPO": RecurrentPPO}
_FRAMES = 4
_UNWATCHED: dict[str, Any] = {"eval_episodes": 0, "out": False}
_NARROW_CROSSQ = {"policy_kwargs": {"net_arch": {"pi": [256, 256], "qf": [256, 256]}}}
# fmt: off
_SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("PPO", "Pendulum-v1"): {
        "n_envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True,
        "sde_sample_freq": 4,
    },
    ("PPO", "CartPole-v1"): {
        "n_envs": 8, "total": 100_000, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8,
        "gamma": 0.98, "n_epochs": 20, "learning_rate": LinearSchedule(1e-3, 0, 1),
        "clip_range": LinearSchedule(0.2, 0, 1),
    },
    ("PPO", "Acrobot-v1"): {
        "n_envs": 16, "normalize": True, "n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4,
    },
    ("PPO", "InvertedPendulum-v5"): {
        "normalize": True, "n_steps": 32, "batch_size": 32, "gamma": 0.999, "n_epochs": 5,
        "learning_rate": 0.000222425, "ent_coef": 1.37976e-07, "clip_range": 0.4,
        "gae_lambda": 0.9, "max_grad_norm": 0.3, "vf_coef": 0.19816,
    },
    ("DQN", "CartPole-v1"): {
        "total": 50_000, "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000,
        "learning_starts": 1000, "target_update_interval": 10, "train_freq": 256,
        "gradient_steps": 128, "exploration_fraction": 0.16, "exploration_final_eps": 0.04,
        "policy_kwargs": _WIDE,
    },
    ("DQN", "Acrobot-v1"): {
        "total": 100_000, "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000,
        "learning_starts": 0, "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1,
        "exploration_fraction": 0.12, "exploration_final_eps": 0.1, "policy_kwargs": _WIDE,
    },
    ("SAC", "Pendulum-v1"): {"learning_rate": 1e-3},
    ("SAC", "InvertedPendulum-v5"): {},
    ("CrossQ", "Pendulum-v1"): _NARROW_CROSSQ,
    ("CrossQ", "InvertedPendulum-v5"): _NARROW_CROSSQ,
    ("SAC", "HalfCheetah-v5"): {"learning_starts": 10_000},
    ("SAC", "Hopper-v5"): {"learning_starts": 10_000},
    ("SAC", "Walker2d-v5"): {"learning_starts": 10_000},
}
# fmt: on
_LSTM = {
    "normalize": True,
    "policy_kwargs": {"lstm_hidden_size": 64, "net_arch": [64], "ortho_init": False},
}
for _rig in ("angle-only", "positions-only", "late-actions", "late-noisy-angle"):
    _env, _off_policy = ("CartPole-v1", "DQN") if "positions" in _rig else ("Pendulum-v1", "SAC")
    _SETTINGS["RecurrentPPO", _rig] = _SETTINGS["PPO", _env] | _LSTM
    _SETTINGS[_off_policy, _rig] = _SETTINGS[_off_policy, _env]


def race(task: str, method: str, seed: int, seconds: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    if method == "MBPO":
        from experiments.benchmark.mbpo import run_mbpo  # mbrl-lib is optional
    gc.collect()  # of what the imports left, which would fall into some method's time
    contest = Race(task, seconds, seed)
    if TASKS[task].rig and method not in (OURS, KEPT):
        frames = 1 if method == "RecurrentPPO" else _FRAMES
        contest = Race(task, seconds, seed, partial(_Stacked, frames=frames))
    noted = {}
    if method == OURS:
        noted = run_ours(contest, seed)
    elif method == KEPT:
        noted = run_to_the_end(contest, seed)
    elif method == "MBPO":
        run_mbpo(contest, seed)
    else:
        noted = run_sb3(method, contest, seed)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"solved": contest.solved, "curve": contest.curve, "megabytes": megabytes} | noted


def entrants(suite: str, task: str) -> list[str]:
    peers = [method for method, name in _SETTINGS if name == task]
    if suite not in ("control", "plants"):
        return [OURS, *peers]
    return [OURS, KEPT, *peers, *(["MBPO"] if "SAC" in peers and find_spec("mbrl") else [])]


def run_ours(race: Race, seed: int) -> dict[str, Any]:
    """Returns its resets, what it found of memory and channels, and the time that looking took."""
    run = mbrl_il.Run(race.source, steps=race.task.budget, seed=seed, **_UNWATCHED)
    for _, row in run:
        if race.over(row["real_steps"], run.agent.predict):
            break
    return {
        "resets": row["resets"],
        "had_memory": any(row.get("memory/actions") for row in run.rows),
        "finding": row.get("memory/finding"),
        "identify_seconds": sum(row.get("time/identify_seconds", 0) for row in run.rows),
    }


def run_to_the_end(race: Race, seed: int) -> dict[str, Any]:
    """Whether a task stays solved: only the agent that `train` returns is evaluated."""
    agent = mbrl_il.train(race.source, steps=race.task.budget, seed=seed, **_UNWATCHED)
    race.over(race.task.budget, agent.predict)
    return {"resets": agent.metrics[-1]["resets"]}


def run_sb3(method: str, race: Race, seed: int) -> dict[str, Any]:
    settings = dict(_SETTINGS[method, race.name])
    total = settings.pop("total", 1_000_000)  # what the schedules span
    env: VecEnv = make_vec_env(race.make, settings.pop("n_envs", 1), seed)
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    policy = "MlpLstmPolicy" if method == "RecurrentPPO" else "MlpPolicy"
    algorithm = _SB3[method](policy, env, seed=seed, device="cpu", **settings)
    algorithm.set_logger(Logger(None, []))
    algorithm.learn(total, callback=_Referee(race))
    return {"resets": sum(len(ends) + 1 for ends in env.get_attr("episode_lengths"))}


class _Referee(BaseCallback):
    def __init__(self, race: Race) -> None:
        super().__init__()
        self.race, self.over = race, False

    def _on_rollout_start(self) -> None:
        steps = self.model.num_timesteps
        self.over = self.race.over(steps, self._predict, every=max(200, steps // 20))

    def _on_step(self) -> bool:
        return not self.over

    def _predict(self, obs: Any, state: Any, starts: np.ndarray) -> tuple[np.ndarray, Any]:
        scaler = self.model.get_vec_normalize_env()
        seen = scaler.normalize_obs(obs) if scaler else obs
        return self.model.predict(seen, state, starts, deterministic=True)


class _Stacked(gym.Wrapper):
    """The last `frames` observations, each with the action before it, which a delay calls for."""

    def __init__(self, env: gym.Env, frames: int) -> None:
        super().__init__(env)
        self.actions = gym.spaces.flatdim(env.action_space)
        self.frames = np.zeros((frames, gym.spaces.flatdim(env.observation_space) + self.actions))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.frames.size,))

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(**kwargs)
        self.frames[:] = np.r_[obs, np.zeros(self.actions)]
        return self.frames.astype(np.float32).ravel(), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        newest = np.r_[obs, gym.spaces.flatten(self.action_space, action)]
        self.frames = np.vstack([newest, self.frames[:-1]])
        return self.frames.astype(np.float32).ravel(), *rest
