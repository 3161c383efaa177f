"""Fitted Q iteration on networks, for discrete actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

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
from mbrl_il.randomness import Rng, categorical, draw_seed, integers, uniform

MAX_ACTIONS = 4096
_COMPARED = 4  # actions backed up at each state, at most


class GreedyPolicy(Policy, nn.Module):
    """Takes the action whose fitted advantage is highest."""

    def __init__(self, problem: Problem, inputs: Inputs, hidden: Sequence[int]) -> None:
        super().__init__()
        self.inputs, self.choices = inputs, problem.actions.all_rows()
        sizes = [inputs.codec.feature_width, *hidden, len(self.choices)]
        self.network = MLP(sizes, output_gain=0.01)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.choices[self.advantages(obs).argmax(-1)]

    def advantages(self, obs: Tensor) -> Tensor:
        return self.network.forward(self.inputs.forward(obs))


class FittedQ(Planner):
    """Fits Q = V + A. V follows λ-returns of short rollouts; A follows the model's backups.

    The two have a network each, since the gaps between actions are tiny beside the values.

    Args:
        iterations: Iterations a round. By default they follow the round's size.
        horizon: Imagined steps before V takes over.
        rollouts: Rollouts an iteration.
        hidden: Hidden layers of both networks.
        rate: The learning rate.
    """

    def __init__(
        self,
        problem: Problem,
        *,
        iterations: int | None = None,
        horizon: int = 12,
        rollouts: int = 96,
        hidden: Sequence[int] | None = None,
        rate: float = 5e-3,
    ) -> None:
        if not 0 < problem.actions.count <= MAX_ACTIONS:
            raise InputError(
                f"Fitted Q iteration needs discrete actions, at most {MAX_ACTIONS} in all, not "
                f"{problem.action_space}. Use gradient (for a Box), mpc or ppo."
            )
        self.problem, self.iterations = problem, iterations
        self.horizon, self.rollouts, self.rate = horizon, rollouts, rate
        hidden = default_hidden(problem) if hidden is None else hidden
        self.inputs = Inputs(problem.observations)
        self.greedy = GreedyPolicy(problem, self.inputs, hidden).to(problem.device)
        self.critic = Critic(self.inputs, hidden, problem.device)
        self.optimiser = Adam(self.greedy.parameters())

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        real = data.pool(POOL, rng).obs
        self.inputs.fit(real)
        starts = Starts(real, self.rollouts, rng)
        iterations = self.iterations or default_iterations(data, 20)
        for iteration in range(iterations):
            decay = min(1, 2.0 * (1 - iteration / iterations))
            metrics = self._improve(model, starts, self.rate * decay, rng)
        return metrics

    def plan(self) -> Plan:
        return Plan(frozen_copy(self.greedy), frozen_copy(self.critic.value))

    def _improve(self, model: Model, starts: Starts, rate: float, rng: Rng) -> Metrics:
        def act(obs: Tensor) -> Tensor:
            scores = self.greedy.advantages(obs) * 5.0
            return self.greedy.choices[categorical(scores.softmax(-1), rng)]

        with torch.no_grad():
            rollout = imagine(model, act, starts.obs, self.horizon, rng)
            values = self.critic.value(rollout.obs[1:])
            returns = rollout.returns(values, self.problem.gamma, 0.9)
        obs, alive = rollout.obs[:-1], rollout.alive()[:-1]
        error = self.critic.fit(obs, returns, alive, rate * 1.0, rng)
        for _ in range(2):
            rows = torch.multinomial(alive.flatten(), 192, replacement=True, generator=rng)
            self._fit_advantages(model, obs.flatten(0, 1)[rows], rate, rng)
        starts.advance(rollout, rng)
        return {"value": returns[0].mean().item(), "value_error": error}

    def _fit_advantages(self, model: Model, obs: Tensor, rate: float, rng: Rng) -> None:
        choices = self.greedy.choices
        predicted = self.greedy.advantages(obs)
        compared = torch.arange(len(choices), device=obs.device).expand(len(obs), -1)
        if len(choices) > _COMPARED:
            others = integers(len(choices), (len(obs), _COMPARED - 1), rng)
            compared = torch.column_stack([predicted.argmax(-1), others])
        with torch.no_grad():
            # The same draws for each action, so that noise cancels in their differences.
            seed, twin = draw_seed(rng), torch.Generator(rng.device)
            steps = [model.sample(obs, choices[i], twin.manual_seed(seed)) for i in compared.T]
            next_obs, reward, continues = (
                torch.stack([getattr(step, part) for step in steps], 1)
                for part in ("next_obs", "reward", "continues")
            )
            backups = reward + self.problem.gamma * continues * self.critic.value(next_obs)
            gaps = backups - backups.mean(-1, keepdim=True)
            gaps = gaps / (gaps.abs().mean() + 1e-30)
        predicted = predicted.gather(1, compared)
        errors = predicted - predicted.mean(-1, keepdim=True) - gaps
        loss = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), delta=1.0)
        self.optimiser.minimise(loss, rate)
