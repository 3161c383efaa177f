"""Imagined against real return, from the on-policy steps that a run takes anyway."""

import torch
from torch import Tensor

from mbrl_il.advantage import expected_return, observed_return
from mbrl_il.core import Problem
from mbrl_il.data import Dataset, Transitions
from mbrl_il.randomness import Rng
from mbrl_il.regret.intervals import estimate_row, serial_mean
from mbrl_il.regret.rows import Row, Tracker, finite
from mbrl_il.trainer import Round

_MIN_STEPS, _MAX_STEPS = 256, 2048  # a short round alone sees only a part of an episode
_STARTS = 256


class ReturnGapTracker(Tracker):
    """Splits each on-policy step's surprise, r + γV(s′) - V(s), and sums it over an episode.

    The three parts are the model's reward error, its dynamics error, and the error of the planner's
    V within the model. Each step is scored by the model and plan that played it.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.real_steps = problem, 0
        # A row for each recent step: the three parts, the imagined return, and the step's weight.
        self.recent = torch.empty(0, 5, dtype=torch.float64, device=problem.device)
        self.starts = torch.empty(0, problem.observations.width, device=problem.device)

    @torch.no_grad()
    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        batch, played = round.batch, round.real_steps > self.real_steps  # logs were not played
        self.real_steps = round.real_steps
        self.starts = torch.cat([self.starts, batch.obs[batch.step == 0]])[-_STARTS:]
        on_policy = (~batch.exploratory).nonzero()[-_MAX_STEPS:, 0]
        if played and len(on_policy) and len(self.starts):
            scored = self._score(round, batch[on_policy], rng)
            self.recent = torch.cat([self.recent, scored])[-max(_MIN_STEPS, len(scored)) :]
        reward, dynamics, value, imagined, weights = self.recent.T
        parts = {
            "real_return": imagined + reward + dynamics + value,
            "reward_gap": reward,
            "dynamics_gap": dynamics,
            "value_gap": value,
        }
        row: Row = {"estimate/imagined_return": finite(float(imagined.sum() / weights.sum()))}
        for name, part in parts.items():
            row |= estimate_row(name, serial_mean(part, weights))
        return row

    def _score(self, round: Round, steps: Transitions, rng: Rng) -> Tensor:
        gamma, value = self.problem.gamma, round.played_plan.value
        outcomes = round.played_model.predict(steps.obs, steps.action, rng)
        backup = expected_return(outcomes, value, gamma)
        reward = steps.reward - (outcomes.prob * outcomes.reward).sum(1)
        dynamics = observed_return(steps, value, gamma) - backup - reward
        # Discounted, these weights sum to 1 over an episode, so their total counts the episodes.
        weight = 1 - gamma * (~steps.terminated).double()
        imagined = weight * value(self.starts).mean()
        scored = torch.column_stack([reward, dynamics, backup - value(steps.obs), imagined, weight])
        if round.exploration is not None and round.exploration.episode_limit is None:
            return scored  # a generative model's samples follow the discounted occupancy already
        return scored * gamma ** steps.step.clamp(min=0).double()[:, None]
