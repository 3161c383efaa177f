"""Rigs that do not show their whole state at once, act late, or show far too much."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from mbrl_il.simulators import ActionDelay


class Sensors(gym.ObservationWrapper):
    """Shows some columns of a flat Box, with noise, and then channels that matter to nothing.

    Args:
        columns: Those that have a sensor. By default all.
        noise: The deviation of each sensor's white noise.
        lag: The share of its last reading that a sensor keeps, as a slow thermometer does.
        dropout: The chance that a step's readings are lost, and the last ones repeated.
        useless: The number of channels added, each with deviation 1.
        drift: Their correlation between steps: 0 for white noise, and near 1 for a slow drift.
    """

    def __init__(
        self,
        env: gym.Env,
        columns: Sequence[int] | None = None,
        noise: float = 0.0,
        lag: float = 0.0,
        dropout: float = 0.0,
        useless: int = 0,
        drift: float = 0.0,
    ) -> None:
        super().__init__(env)
        self.columns = list(columns or range(gym.spaces.flatdim(env.observation_space)))
        self.noise, self.lag, self.dropout, self.drift = noise, lag, dropout, drift
        self.read: np.ndarray | None = None
        self.rng, self.channels = np.random.default_rng(0), np.zeros(useless)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.columns) + useless,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.rng = np.random.default_rng([seed, 2])
        self.read, self.channels = None, self.rng.normal(size=len(self.channels))
        return super().reset(seed=seed, options=options)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        fresh = np.sqrt(1 - self.drift**2) * self.rng.normal(size=len(self.channels))
        self.channels = self.drift * self.channels + fresh
        read = observation[self.columns] + self.noise * self.rng.normal(size=len(self.columns))
        if self.read is not None and (self.lag or self.dropout):
            kept = 1 if self.rng.random() < self.dropout else self.lag
            read = read + kept * (self.read - read)
        self.read = read
        return np.concatenate([read, self.channels], dtype=np.float32)


def imperfect(env: str = "Pendulum-v1", delay: int = 0, **sensors: Any) -> gym.Env:
    """A Gymnasium id whose actions take effect `delay` steps late, with `Sensors`."""
    made = gym.make(env, disable_env_checker=True)
    return Sensors(ActionDelay(made, delay) if delay else made, **sensors)


class LoadedPlant(gym.Env):
    """A first-order process, to be held at a set-point against a load that nothing measures.

    It shows the process value and the set-point. Both that and the load are new in each episode.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.value, self.target, self.load = self.np_random.uniform(-1, 1, 3) * [1, 0.5, 0.8]
        self.time = 0
        return np.array([self.value, self.target], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.value += 0.2 * (action[0] + self.load - self.value)
        self.time += 1
        obs = np.array([self.value, self.target], np.float32)
        return obs, -abs(float(self.value - self.target)), False, self.time == 50, {}


class Market(gym.Env):
    """A store that buys and sells at a price drawn afresh each step, beside two idle channels.

    Nothing predicts the price, and on average it does not move the reward, yet it decides all.
    """

    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward, self.time = float(self.shown[1] * action[0]), self.time + 1
        return self._draw(), reward, False, self.time == 50, {}

    def _draw(self) -> np.ndarray:
        self.shown = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.shown


class Follower(gym.Env):
    """It should follow a set-point that wanders at every step. Now and then it trips, at a cost
    far above any step's.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2)
        return self.state.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.state = 0.98 * self.state + [0.2 * action[0], self.np_random.normal(0, 0.1)]
        trips = bool(self.np_random.random() < 0.02)
        reward = -200.0 if trips else -float(np.ptp(self.state))
        return self.state.astype(np.float32), reward, trips, False, {}
