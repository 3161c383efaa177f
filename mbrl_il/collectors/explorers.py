"""Exploratory policies that need no planning."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mbrl_il.core import Explorer, Model, Plan, Policy, Problem
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.policies import ExternalPolicy, UniformPolicy
from mbrl_il.randomness import Rng, normal, uniform
from mbrl_il.spaces import Codec


class Uniform(Explorer):
    """Uniform actions."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        return UniformPolicy(self.problem.actions)


class Given(Explorer):
    """The user's own: a `Policy`, a function from an observation to an action, or an SB3 model."""

    def __init__(self, problem: Problem, policy: Policy | Callable[[Any], Any]) -> None:
        self.given = policy if isinstance(policy, Policy) else ExternalPolicy(problem, policy)

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        return self.given


class Noisy(Explorer):
    """The current policy with noise; uniform actions until there is data.

    Args:
        scale: For a Box, the noise's deviation as a share of half the range. For discrete
            actions, the probability of a uniform action.
        correlation: Between the noise of successive steps, for a Box.
    """

    def __init__(self, problem: Problem, *, scale: float = 0.3, correlation: float = 0.7) -> None:
        if not (0 <= scale <= 1 and 0 <= correlation < 1):
            raise InputError(f"scale ({scale}) and correlation ({correlation}) must be in [0, 1].")
        self.problem, self.scale, self.correlation = problem, scale, correlation

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        if not len(data):
            return UniformPolicy(self.problem.actions)
        return _NoisyPolicy(plan.policy, self.problem.actions, self.scale, self.correlation)


class _NoisyPolicy(Policy):
    def __init__(self, base: Policy, actions: Codec, scale: float, correlation: float) -> None:
        self.base, self.actions, self.scale, self.correlation = base, actions, scale, correlation
        self.noise = torch.zeros((), device=actions.device)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        action, actions = self.base.act(obs, rng), self.actions
        if rng is None:
            return action
        if actions.finite:
            swap = uniform((len(obs), 1), rng) < self.scale
            return torch.where(swap, actions.sample((len(obs),), rng), action)
        fresh = math.sqrt(1 - self.correlation**2) * normal(action.shape, rng)
        self.noise = self.correlation * self.noise + fresh
        spread = self.scale * (actions.high - actions.low) / 2
        return (action + spread * self.noise).clamp(actions.low, actions.high)

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        return (1 - self.scale) * self.base.probabilities(obs, actions) + self.scale / actions.count
