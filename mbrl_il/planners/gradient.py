"""A planner that takes gradients through the model, for Box actions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.core import Metrics, Model, Plan, Planner, Policy, Problem
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.networks import MLP, Adam, Inputs, frozen_copy
from mbrl_il.planners.imagination import (
    POOL,
    Critic,
    Starts,
    default_hidden,
    default_iterations,
    imagine,
)
from mbrl_il.randomness import Rng, normal


class GaussianPolicy(Policy, nn.Module):
    """A Gaussian squashed into the action space."""

    def __init__(self, problem: Problem, inputs: Inputs, hidden: Sequence[int]) -> None:
        super().__init__()
        actions = problem.actions
        self.inputs = inputs
        self.low, self.high = actions.low, actions.high
        sizes = [inputs.codec.feature_width, *hidden, 2 * actions.width]
        self.network = MLP(sizes, output_gain=0.01)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.squash(self.heads(obs)[0] if rng is None else self.draw(obs, rng)[0])

    def heads(self, obs: Tensor) -> Sequence[Tensor]:
        return self.network.forward(self.inputs.forward(obs)).chunk(2, -1)

    def draw(self, obs: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
        """An action before squashing, and its deviation."""
        mean, spread = self.heads(obs)
        deviation = functional.softplus(spread)
        return torch.addcmul(mean, deviation, normal(mean.shape, rng)), deviation

    def squash(self, raw: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, raw.sigmoid())


class GradientPlanner(Planner):
    """An entropy-regularised actor that climbs λ-returns of short, differentiable rollouts.

    Args:
        iterations: Actor updates a round. By default they follow the round's size.
        horizon: Imagined steps before the critic takes over.
        rollouts: Rollouts an update.
        hidden: Hidden layers of the actor and of the critic.
        rate: The learning rate.
    """

    def __init__(
        self,
        problem: Problem,
        *,
        iterations: int | None = None,
        horizon: int = 12,
        rollouts: int = 64,
        hidden: Sequence[int] | None = None,
        rate: float = 5e-3,
    ) -> None:
        if problem.actions.finite:
            raise InputError(
                f"The gradient planner needs Box actions, not {problem.action_space}. "
                "Use fqi, mpc, ppo or dqn."
            )
        self.problem, self.iterations = problem, iterations
        self.horizon, self.rollouts, self.rate = horizon, rollouts, rate
        hidden = default_hidden(problem) if hidden is None else hidden
        self.inputs = Inputs(problem.observations)
        self.actor = GaussianPolicy(problem, self.inputs, hidden).to(problem.device)
        self.critic = Critic(self.inputs, hidden, problem.device)
        self.optimiser = Adam(self.actor.parameters())
        self.temperature = 0.01

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        real = data.pool(POOL, rng).obs
        self.inputs.fit(real)
        starts = Starts(real, self.rollouts, rng)
        iterations = self.iterations or default_iterations(data, 30)
        for iteration in range(iterations):
            decay = min(1, 2.0 * (1 - iteration / iterations))
            metrics = self._improve(model, starts, self.rate * decay, rng)
        return metrics

    def plan(self) -> Plan:
        return Plan(frozen_copy(self.actor), frozen_copy(self.critic.value))

    def _improve(self, model: Model, starts: Starts, rate: float, rng: Rng) -> Metrics:
        draws = []

        def act(obs: Tensor) -> Tensor:
            draws.append(self.actor.draw(obs.detach() if 0 else obs, rng))
            return self.actor.squash(draws[-1][0])

        rollout = imagine(model, act, starts.obs, self.horizon, rng)
        value, alive = self.critic.value, rollout.alive()[:-1]
        returns = rollout.returns(value(rollout.obs[1:]), self.problem.gamma, 0.95)
        raw, deviation = (torch.stack(part) for part in zip(*draws, strict=True))
        # Of the action's position in its range: 0 for a uniform policy.
        entropy = (deviation + 1e-6).log() + 2 * functional.logsigmoid(raw) - raw + 1.42
        entropy = (entropy.mean(-1) * alive).sum() / alive.sum()
        if value.scale > 0:
            gain = returns[0].mean() if 1 else (returns * alive).mean()
            self.optimiser.minimise(-gain / value.scale - self.temperature * entropy, rate)
            shortfall = max(-1.0, min(1.0, -1.5 - entropy.item()))
            self.temperature = min(max(self.temperature * math.exp(0.05 * shortfall), 1e-5), 10.0)
        error = self.critic.fit(rollout.obs[:-1], returns, alive, rate * 1.0, rng)
        starts.advance(rollout, rng)
        return {
            "value": returns[0].mean().item(),
            "value_error": error,
            "entropy": entropy.item(),
            "temp": self.temperature,
        }
