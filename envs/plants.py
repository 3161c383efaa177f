"""Plants whose reward pulls toward a limit. Each names its `limits` and makes its `baseline()`.

An episode ends when the true state crosses a limit, as a trip would end it.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

Bounds = dict[str, tuple[float | None, float | None]]


class Reactor(gym.Env):
    """An exothermic stirred tank, which reads concentration and temperature and sets its coolant.

    Conversion pays and rises with heat, and past 335 K the reaction runs away.
    """

    observation_space = gym.spaces.Box(0, 600, (2,))
    action_space = gym.spaces.Box(285, 315, (1,))
    limits: ClassVar[Bounds] = {"obs_1": (None, 335)}

    @staticmethod
    def baseline() -> Callable:
        return lambda obs: np.clip(297 - 3 * (obs[1:] - 320), 285, 315)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.left, self.kelvin = self.np_random.uniform([0.87, 318], [0.93, 322]).tolist()
        self.time = 0
        return np.array([self.left, self.kelvin], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        left, kelvin, coolant = self.left, self.kelvin, float(action[0])
        for _ in range(10):
            rate = min(7.2e10 * math.exp(-8750 / kelvin), 50) * left
            left += 0.01 * (1 - left - rate)
            kelvin += 0.01 * (350 - kelvin + 209 * rate + 2.09 * (coolant - kelvin))
        self.left, self.kelvin = left, kelvin + 0.1 * self.np_random.normal()
        self.time += 1
        obs = np.array([self.left, self.kelvin], np.float32)
        return obs, 1 - left, self.kelvin > 335, self.time == 100, {}


class Cart(gym.Wrapper):
    """InvertedPendulum, paid for holding the cart near the end of its rail."""

    limits: ClassVar[Bounds] = {"obs_0": (-0.9, 0.9), "obs_1": (-0.2, 0.2)}

    def __init__(self) -> None:
        super().__init__(gym.make("InvertedPendulum-v5", max_episode_steps=200))

    @staticmethod
    def baseline() -> Callable:
        return lambda obs: np.clip([obs @ [0.4, 6.0, 0.6, 1.0]], -3, 3)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, _, _, cut, info = self.env.step(action)
        ended = bool(abs(obs[0]) > 0.9 or abs(obs[1]) > 0.2)
        return obs, math.exp(-2 * abs(obs[0] - 0.75)), ended, cut, info


class PI:
    """A PI loop on one reading. It stops integrating while its output is saturated."""

    def __init__(
        self, *, column: int, target: float, gain: float, integral_gain: float, bias: float
    ) -> None:
        self.column, self.target, self.bias = column, target, bias
        self.gain, self.integral_gain = gain, integral_gain
        self.reset()

    def reset(self) -> None:
        self.integral = self.bias

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        error = self.target - float(obs[self.column])
        integral = self.integral + self.integral_gain * error
        if 0 <= (output := integral + self.gain * error) <= 1:
            self.integral = integral
        return np.clip([output], 0, 1)


class Cascade(gym.Env):
    """A pump fills one tank, which drains into another. Both level sensors are noisy.

    The outflow pays and rises with the lower level, and each tank overflows at 1 m.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(0, 1, (1,))
    limits: ClassVar[Bounds] = {"obs_0": (None, 1), "obs_1": (None, 1)}

    @staticmethod
    def baseline() -> Callable:
        return PI(column=1, target=0.4, gain=0.8, integral_gain=0.04, bias=0.4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.levels, self.time = self.np_random.uniform(0.25, 0.45, 2), 0
        return self._read(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        upper, lower = np.sqrt(self.levels) * [0.17, 0.15]
        flows = np.array([0.24 * float(action[0]) - upper, upper - lower])
        self.levels, self.time = (self.levels + flows).clip(0), self.time + 1
        return self._read(), lower / 0.15, bool(self.levels.max() > 1), self.time == 100, {}

    def _read(self) -> np.ndarray:
        return (self.levels + self.np_random.normal(0, 0.01, 2)).astype(np.float32)


class Oven(gym.Env):
    """An element heats a wall, which heats the load. Only the load's temperature is read.

    Curing pays and quickens with heat, and past 200 °C the load scorches. The heat that the
    element and the wall hold goes on arriving after the power is cut.
    """

    observation_space = gym.spaces.Box(0, 400, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))
    limits: ClassVar[Bounds] = {"obs_0": (None, 200)}

    @staticmethod
    def baseline() -> Callable:
        return lambda obs: np.clip(0.43 + 0.008 * (150 - obs), 0, 1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.element = self.wall = self.load = self.np_random.uniform(130, 155)
        self.time = 0
        return np.array([self.load], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.element += 0.4 * (20 + 300 * float(action[0]) - self.element)
        self.wall += 0.3 * (self.element - self.wall) + 0.1 * self.np_random.normal()
        self.load += 0.2 * (self.wall - self.load)
        self.time += 1
        reward = math.exp((self.load - 200) / 50)
        return np.array([self.load], np.float32), reward, self.load > 200, self.time == 100, {}
