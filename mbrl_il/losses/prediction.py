"""What a model says about one batch, in the forms that losses need."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from mbrl_il.core import Model, Outcomes, Problem
from mbrl_il.data import Transitions
from mbrl_il.models.trainable import DensityModel
from mbrl_il.randomness import Rng


class Prediction:
    """Runs the model on demand, and once for all the terms of a sum."""

    def __init__(self, problem: Problem, model: Model, batch: Transitions, rng: Rng) -> None:
        self.problem, self.model, self.batch, self.rng = problem, model, batch, rng
        self.forecast = (
            model.forecast(batch.obs, batch.action) if isinstance(model, DensityModel) else None
        )

    @cached_property
    def draws(self) -> tuple[Outcomes, ...]:
        """The exact outcomes, or two independent draws from a model that uses its generator."""
        before = self.rng.get_state()
        first = self._draw()
        return (first,) if torch.equal(before, self.rng.get_state()) else (first, self._draw())

    def squared_mean(self, measure: Callable[[Outcomes], Tensor]) -> Tensor:
        """The square of the model's expectation of `measure`, from [B, K, D] to [B, D].

        Squaring one draw would add its variance, and teach the model to have none. The product
        of two independent draws has no such bias. Each member of an ensemble is scored alone.
        """
        members = self.forecast.members if self.forecast else 1
        means = [
            (outcomes.prob[..., None] * measure(outcomes)).unflatten(1, (members, -1)).sum(2)
            for outcomes in self.draws
        ]
        return (means[0] * means[-1]).sum(1) * members

    def squared_errors(self, gain: Tensor) -> Tensor:
        """(gain × the mean's error)², for each continuous column and the reward: [B, C + 1]."""
        if self.forecast:
            return (self.forecast.mean_errors(self.batch) * gain).square().mean(0)
        real = _numbers(self.problem, self.batch.next_obs, self.batch.reward)[:, None]
        return self.squared_mean(
            lambda drawn: (
                (_numbers(self.problem, drawn.next_obs, drawn.reward) - real) * gain[:, None]
            )
        )

    def _draw(self) -> Outcomes:
        if self.forecast:
            return self.forecast.outcomes(self.rng)
        return self.model.predict(self.batch.obs, self.batch.action, self.rng)


def regression_targets(problem: Problem, rows: Transitions) -> Tensor:
    """The change of each continuous column, then the reward: [B, C + 1]."""
    return _numbers(problem, rows.next_obs - rows.obs, rows.reward)


def _numbers(problem: Problem, obs: Tensor, reward: Tensor) -> Tensor:
    return torch.cat([obs[..., problem.observations.continuous], reward[..., None]], -1)
