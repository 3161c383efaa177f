"""An extra reading that nothing depends on, for simulators that get only that wrong."""

from typing import Any

import gymnasium as gym
import numpy as np

from mbrl_il.states import StateAccess

_TURN, _BROKEN_TURN = 0.137, 0.637  # of the dial, each step


class Gauge(gym.Wrapper):
    """Appends a dial that turns steadily through [0, 1). A broken one is half a turn off."""

    def __init__(self, env: gym.Env, broken: bool = False) -> None:
        super().__init__(env)
        inner: Any = env.observation_space
        low, high = np.append(inner.low, 0), np.append(inner.high, 1)
        self.observation_space = gym.spaces.Box(low, high, dtype=np.float64)
        self.turn, self.dial, self.inner = _BROKEN_TURN if broken else _TURN, 0.0, StateAccess(env)

    def set_observation(self, obs: np.ndarray) -> np.ndarray:
        self.dial = float(obs[-1])
        return np.append(self.inner.set_observation(obs[:-1]), self.dial)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.dial = self.np_random.random()
        return np.append(obs, self.dial), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.dial = (self.dial + self.turn) % 1
        return np.append(obs, self.dial), reward, terminated, truncated, info
