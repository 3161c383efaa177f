"""Losses for a model. Each returns one number a row, and works with any trainable model."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from mbrl_il.core import Problem, Value
from mbrl_il.data import Transitions
from mbrl_il.models.ensemble import EnsembleForecast
from mbrl_il.models.trainable import Forecast, TrainableModel
from mbrl_il.randomness import Rng


class ForecastLoss(ABC):
    """A loss on a model's forecast, so that a sum of losses runs the model once."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __call__(self, model: TrainableModel, batch: Transitions, value: Value, rng: Rng) -> Tensor:
        return self.score(model.forecast(batch.obs, batch.action), batch, value, rng)

    def annotate(self, model: TrainableModel, rows: Transitions, value: Value) -> Transitions:
        """Note on each row what stays the same for a whole round of training."""
        return rows

    @abstractmethod
    def score(self, forecast: Forecast, batch: Transitions, value: Value, rng: Rng) -> Tensor: ...


class Likelihood(ForecastLoss):
    """The negative log-likelihood."""

    def score(self, forecast: Forecast, batch: Transitions, value: Value, rng: Rng) -> Tensor:
        return forecast.negative_log_likelihood(batch)


class AdvantageSurrogate(ForecastLoss):
    """The likelihood plus the first-order form of the squared model-advantage."""

    def __init__(self, problem: Problem, *, weight: float = 1.0) -> None:
        super().__init__(problem)
        self.weight = weight

    def annotate(self, model: TrainableModel, rows: Transitions, value: Value) -> Transitions:
        next_obs = rows.next_obs.clone().requires_grad_()
        with torch.enable_grad():
            total = (
                self.problem.gamma * ~rows.terminated * value(next_obs)
            ).sum() + 0 * next_obs.sum()
        (slope,) = torch.autograd.grad(total, next_obs)
        slope = torch.column_stack([model.continuous(slope), torch.ones_like(rows.reward)])
        stakes = (slope * model.target_scale).square()
        size = stakes.sum(-1, keepdim=True) + 1e-30
        stakes = stakes * (size.quantile(0.9) / size).clamp(max=1)
        return rows.noted(stakes=stakes / (stakes.sum(-1).mean() + 1e-30))

    def score(self, forecast: Forecast, batch: Transitions, value: Value, rng: Rng) -> Tensor:
        assert isinstance(forecast, EnsembleForecast)
        advantage = (forecast.errors(batch).square().mean(0) * batch.notes["stakes"]).sum(-1)
        return forecast.negative_log_likelihood(batch) + self.weight * advantage
