"""Policies and values that need no network."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Policy
from mbrl_il.problem import Problem
from mbrl_il.process import as_user
from mbrl_il.randomness import Rng, categorical
from mbrl_il.spaces import Codec


class UniformPolicy(Policy):
    """Uniform actions; without a generator, the middle of the space."""

    def __init__(self, actions: Codec) -> None:
        self.actions = actions

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        if rng is not None:
            return self.actions.sample((obs.shape[0],), rng)
        middle = (self.actions.low + self.actions.high) / 2
        return (middle.floor() if self.actions.finite else middle).expand(obs.shape[0], -1)

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        return torch.full_like(obs[:, :1], 1 / actions.count).repeat(1, actions.count)


class TablePolicy(Policy):
    """Action probabilities [S, A] on a finite problem."""

    def __init__(self, problem: Problem, table: Tensor) -> None:
        self.observations, self.actions = problem.observations, problem.actions
        self.table = table
        self.greedy = self.actions.rows(table.argmax(-1))

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        state = self.observations.index(obs)
        if rng is None:
            return self.greedy[state]
        return self.actions.rows(categorical(self.table[state], rng))

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        return self.table[self.observations.index(obs)]


class TableValue:
    """A value [S] on a finite problem."""

    def __init__(self, problem: Problem, table: Tensor) -> None:
        self.observations, self.table = problem.observations, table

    def __call__(self, obs: Tensor) -> Tensor:
        return self.table[self.observations.index(obs)]


class ZeroValue:
    """The value before anything is known."""

    def __call__(self, obs: Tensor) -> Tensor:
        return obs.new_zeros(obs.shape[:-1])


class PlainPolicy(Policy):
    """Shows a policy that was made for the plain problem only the observation in each state."""

    def __init__(self, problem: Problem, policy: Policy) -> None:
        self.width, self.policy = problem.plain.observations.width, policy

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.policy.act(obs[:, : self.width], rng)

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        return self.policy.probabilities(obs[:, : self.width], actions)


class ExternalPolicy(Policy):
    """A user's function from one observation to one action, or an object with SB3's `predict`."""

    def __init__(self, problem: Problem, source: Callable[[Any], Any] | Any) -> None:
        self.observations, self.actions = problem.plain.observations, problem.actions
        self.source = source

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        rows = obs[:, : self.observations.width].numpy(force=True)
        chosen = as_user(self._each, rows)  # once, since it takes longer than most policies
        action = torch.from_numpy(np.stack(chosen)).to(obs.device)
        return action.clamp(self.actions.low, self.actions.high)

    def _each(self, rows: np.ndarray) -> list[np.ndarray]:
        return [self.actions.encode(self._one(self.observations.decode(row))) for row in rows]

    def _one(self, obs: Any) -> Any:
        if hasattr(self.source, "predict"):
            return self.source.predict(obs, deterministic=True)[0]
        return self.source(obs)
