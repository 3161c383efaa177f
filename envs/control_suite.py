"""The DeepMind Control Suite (Tassa and others, 2018) as Gymnasium envs, from state."""

import os
from typing import Any

import gymnasium as gym
import numpy as np

_FRAMES = 1000  # of an episode


class ControlSuite(gym.Env):
    """`name` is as "cheetah-run". Each action is held for `repeat` frames, whose rewards add."""

    def __init__(self, name: str, repeat: int = 2) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")  # nothing is drawn
        from dm_control import suite

        self.env, self.repeat = suite.load(*name.split("-")), repeat
        limits = self.env.action_spec()
        self.action_space = gym.spaces.Box(np.float32(limits.minimum), np.float32(limits.maximum))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, _row(self.env.reset()).shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.env.task.random.seed(self.np_random.integers(2**32))
        return _row(self.env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        frames = [self.env.step(action) for _ in range(self.repeat)]
        return _row(frames[-1]), sum(frame.reward for frame in frames), False, frames[-1].last(), {}


def control_suite(name: str, repeat: int = 2) -> gym.Env:
    """With its time limit where a run can read it."""
    return gym.wrappers.TimeLimit(ControlSuite(name, repeat), _FRAMES // repeat)


def _row(frame: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in frame.observation.values()], dtype=np.float32)
