"""Gymnasium's goal interface: what a step would have paid, had the goal been another."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from mbrl_il.process import as_user
from mbrl_il.spaces import Codec

_KEYS = "achieved_goal", "desired_goal"


class Goal:
    """The goals in an env's observations, and its functions of them. It never steps the env.

    Attributes:
        achieved: The columns of the observation that hold the achieved goal.
        desired: Likewise.
        can_end: Whether the env has `compute_terminated`.
    """

    def __init__(self, env: gym.Env, observations: Codec) -> None:
        space: Any = observations.space
        self.codec = Codec(space["desired_goal"], "obs", observations.device)
        widths = [Codec(part).width for part in space.values()]
        columns = dict(zip(space, torch.arange(observations.width).split(widths), strict=True))
        self.achieved, self.desired = (columns[key].tolist() for key in _KEYS)
        self.can_end, self._env = env.has_wrapper_attr("compute_terminated"), env

    @staticmethod
    def of(env: gym.Env, observations: Codec) -> "Goal | None":
        """None unless `env` has the interface, with goals that can stand in for each other."""
        space = observations.space
        if not (isinstance(space, gym.spaces.Dict) and {*_KEYS} <= space.keys()):
            return None
        goal = Goal(env, observations) if env.has_wrapper_attr("compute_reward") else None
        return goal if goal and len(goal.achieved) == len(goal.desired) else None

    def __reduce__(self) -> tuple:
        """An agent needs no goal to act, and must not take the env along when it is pickled."""
        return type(None), ()

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        return self._ask(self._env.get_wrapper_attr("compute_reward"), achieved, desired)

    def terminated(self, achieved: Tensor, desired: Tensor) -> Tensor:
        return self._ask(self._env.get_wrapper_attr("compute_terminated"), achieved, desired) > 0

    def _ask(self, function: Callable[..., Any], achieved: Tensor, desired: Tensor) -> Tensor:
        n = len(achieved)
        goals = [self.codec.decode(rows.numpy(force=True)) for rows in (achieved, desired)]
        if n > self.codec.width:  # or an answer for each column could pass as one for each row
            with suppress(Exception):  # the interface does not promise batches
                answers = as_user(function, *goals, np.array([{} for _ in range(n)]))
                return achieved.new_tensor(np.array(answers, float).reshape(n))
        pairs = zip(*(iterate(batch_space(self.codec.space, n), g) for g in goals), strict=True)
        answers = as_user(lambda: [function(*pair, {}) for pair in pairs])
        return achieved.new_tensor(np.array(answers, float).reshape(n))
