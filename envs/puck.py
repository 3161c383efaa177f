"""A task with Gymnasium's goal interface."""

from typing import Any

import gymnasium as gym
import numpy as np

_RADIUS, _TIME_LIMIT = 0.1, 25


class Puck(gym.Env):
    """A puck is pushed from the middle of a table to a spot that covers under 1% of it.

    Each step outside the spot costs 1. With `ends`, reaching the spot ends the episode.
    """

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, ends: bool = False) -> None:
        self.ends = ends
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict({key: gym.spaces.Box(-1, 1, (2,)) for key in keys})

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) > _RADIUS)

    def compute_terminated(
        self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any
    ) -> bool:
        return self.ends and bool(np.linalg.norm(achieved_goal - desired_goal) <= _RADIUS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.place, self.speed, self.time = np.zeros(2), np.zeros(2), 0
        self.goal = self.np_random.uniform(-0.8, 0.8, 2)
        return self._shown(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.speed = 0.5 * self.speed + 0.06 * action
        self.place, self.time = (self.place + self.speed).clip(-1, 1), self.time + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        ended = self.compute_terminated(self.place, self.goal, {})
        return self._shown(), reward, ended, self.time == _TIME_LIMIT, {"is_success": reward == 0}

    def _shown(self) -> dict[str, np.ndarray]:
        parts = {"observation": self.speed, "achieved_goal": self.place, "desired_goal": self.goal}
        return {key: part.astype(np.float32) for key, part in parts.items()}
