"""Two small machines: one with two actuators, and one with a three-way switch."""

from typing import Any

import gymnasium as gym
import numpy as np


class Puck(gym.Env):
    """A puck on an air table, to be blown to the middle. It reads its position and its speed."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.position, self.speed, self.time = self.np_random.uniform(-1, 1, 2), np.zeros(2), 0
        return self._read(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.speed = 0.98 * self.speed + 0.05 * action + self.np_random.normal(0, 0.002, 2)
        self.position, self.time = self.position + self.speed, self.time + 1
        return self._read(), -float(np.hypot(*self.position)), False, self.time == 40, {}

    def _read(self) -> np.ndarray:
        return np.concatenate([self.position, self.speed], dtype=np.float32)


class Damper(gym.Env):
    """A motor closes, holds or opens a damper, to bring a flow to a set-point that varies.

    It reads the flow, the damper's position and the set-point.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.opening, self.target = self.np_random.uniform([0, 0.2], [1, 0.8])
        self.flow, self.time = self.opening, 0
        return self._read(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.opening = min(max(self.opening + 0.1 * (int(action) - 1), 0), 1)
        self.flow += 0.4 * (self.opening - self.flow) + self.np_random.normal(0, 0.005)
        self.time += 1
        return self._read(), -abs(self.flow - self.target), False, self.time == 40, {}

    def _read(self) -> np.ndarray:
        return np.array([self.flow, self.opening, self.target], np.float32)
