"""A task with continuous observations whose masked actions are refused."""

from typing import Any

import gymnasium as gym
import numpy as np

LEFT, RIGHT, LOAD, UNLOAD = range(4)
_STRIDE, _SLIP, _BAY, _STEPS = 0.2, 0.02, 0.25, 50


class Forklift(gym.Env):
    """Carries goods from a bay at the left end of a track to one at the right end.

    It observes its place and its load, both from 0 to 1. It can load only at the left bay, when
    empty, and unload only at the right one, which pays the load. A model that has only seen
    unloading pay believes that it pays anywhere, so a planner must know the masks.
    A masked action raises.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
        self.action_space = gym.spaces.Discrete(4)
        self.place, self.load, self.steps = 0.0, 0.0, 0

    def action_masks(self) -> np.ndarray:
        left, right = self.place < _BAY, self.place > 1 - _BAY
        return np.array([not left, not right, left and not self.load, right and self.load > 0])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.place, self.load, self.steps = self.np_random.uniform(), 0.0, 0
        return self._shown(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if not self.action_masks()[action]:
            raise ValueError(f"action {action} is masked at {self.place:.3f}")
        reward, self.steps = 0.0, self.steps + 1
        if action == LOAD:
            self.load = self.np_random.uniform(0.8, 1)
        elif action == UNLOAD:
            reward, self.load = self.load, 0.0
        else:
            self.place += self.np_random.normal(_STRIDE if action == RIGHT else -_STRIDE, _SLIP)
            self.place = min(max(self.place, 0.0), 1.0)
        return self._shown(), reward, False, self.steps >= _STEPS, {}

    def set_observation(self, obs: Any) -> None:
        self.place, self.load = map(float, obs)

    def _shown(self) -> np.ndarray:
        return np.array([self.place, self.load], np.float32)


def shuttle(obs: np.ndarray) -> int:
    """A rule to compare with: load, drive over, unload and drive back."""
    place, load = obs
    if load:
        return UNLOAD if place > 1 - _BAY else RIGHT
    return LOAD if place < _BAY else LEFT
