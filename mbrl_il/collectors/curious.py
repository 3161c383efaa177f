"""Exploration planned in the model, toward what it knows least."""

import torch
from torch import Tensor

from mbrl_il.collectors.explorers import Noisy
from mbrl_il.core import Explorer, Model, Plan, Policy, Problem
from mbrl_il.data import Dataset
from mbrl_il.networks import Inputs
from mbrl_il.planners.imagination import imagine
from mbrl_il.policies import UniformPolicy
from mbrl_il.randomness import Rng, uniform

_REMEMBERED = 512  # real states that novelty is measured against
_CURIOUS_ROWS = 400  # real steps after which curiosity fades, where episodes end


class Curious(Explorer):
    """Imagines many action sequences, and starts on the one that gets furthest from the data.

    Where episodes end, what is left to find is mostly more ways to fail. So as the data grows,
    more and more rounds go to `Noisy`.

    Args:
        candidates: Sequences imagined at each decision.
        horizon: Their length.
        commit: Real steps between decisions.
    """

    def __init__(
        self, problem: Problem, *, candidates: int = 64, horizon: int = 24, commit: int = 12
    ) -> None:
        self.problem = problem
        self.candidates, self.horizon, self.commit = candidates, horizon, min(commit, horizon)

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        if not len(data):
            return UniformPolicy(self.problem.actions)
        if data.all().terminated.any() and len(data) * uniform((), rng) > _CURIOUS_ROWS:
            return Noisy(self.problem).policy(plan, model, data, rng)
        return _CuriousPolicy(self, plan, model, data.pool(_REMEMBERED, rng).next_obs)


class _CuriousPolicy(Policy):
    def __init__(self, settings: Curious, plan: Plan, model: Model, seen: Tensor) -> None:
        self.settings, self.plan, self.model = settings, plan, model
        self.inputs = Inputs(settings.problem.observations).to(seen.device)
        self.inputs.fit(seen)
        self.seen = self.inputs(seen)
        self.queue: list[Tensor] = []

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        if rng is None:
            return self.plan.policy.act(obs)
        self.seen = torch.cat([self.seen, self.inputs(obs)])
        if not self.queue:
            self.queue = list(self._best_sequence(obs, rng)[: self.settings.commit, None])
        return self.queue.pop(0)

    def _best_sequence(self, obs: Tensor, rng: Rng) -> Tensor:
        n, horizon = self.settings.candidates, self.settings.horizon
        codec = self.settings.problem.actions
        # Each candidate holds its actions for its own typical time, from one step to all.
        drawn = codec.sample((horizon, n), rng)
        changes = uniform((horizon, n), rng) < horizon ** -uniform((n,), rng)
        latest = (changes * torch.arange(horizon, device=obs.device)[:, None]).cummax(0).values
        actions = drawn[latest, torch.arange(n, device=obs.device)]
        upcoming = iter(actions)
        rollout = imagine(self.model, lambda _: next(upcoming), obs.expand(n, -1), horizon, rng)
        features = self.inputs(rollout.obs[2::2])
        distance = torch.cdist(features.flatten(0, 1), self.seen).amin(-1).view(-1, n)
        return actions[:, (distance * rollout.alive()[2::2]).sum(0).argmax()]
