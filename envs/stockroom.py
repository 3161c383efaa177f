"""Inventory control over a season, with whole numbers of units."""

from typing import Any

import gymnasium as gym
import numpy as np

PRICE, COST, HOLDING, DEMAND = 3.0, 2.0, 0.05, 12
CAPACITY, LARGEST_ORDER = 80, 40


class Stockroom(gym.Env):
    """An order is paid for today and arrives tomorrow. Demand that finds no stock is lost.

    The episode terminates after `days`, which the observation does not show, and what is left is
    worth nothing. `discrete` declares the stock and the order as `Discrete`, and not as a `Box`.
    """

    def __init__(self, days: int = 8, discrete: bool = False) -> None:
        self.days = days
        self.observation_space, self.action_space = (
            gym.spaces.Discrete(most + 1) if discrete else gym.spaces.Box(0, most, (1,), np.int64)
            for most in (CAPACITY, LARGEST_ORDER)
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.stock, self.day = int(self.np_random.integers(20)), 0
        return self._shown(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not an order.")
        order, sold = int(np.sum(action)), min(self.stock, self.np_random.poisson(DEMAND))
        reward = PRICE * sold - COST * order - HOLDING * (self.stock - sold)
        self.stock, self.day = min(self.stock - sold + order, CAPACITY), self.day + 1
        return self._shown(), reward, self.day == self.days, False, {}

    def _shown(self) -> Any:
        return np.full(self.observation_space.shape or (), self.stock)[()]
