"""What a model offers so that any loss and any gradient learner can train it."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from mbrl_il.core import Model, Outcomes, Problem
from mbrl_il.data import Transitions
from mbrl_il.randomness import Rng


class Forecast(ABC):
    """A model's distribution for a batch of pairs. Losses share it, so it is computed once."""

    @abstractmethod
    def outcomes(self, rng: Rng) -> Outcomes:
        """As `Model.predict`."""

    @abstractmethod
    def negative_log_likelihood(self, batch: Transitions) -> Tensor:
        """Of the batch's next states, rewards and terminations: [B]."""


class TrainableModel(Model, nn.Module):
    """A model with parameters."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem

    @abstractmethod
    def forecast(self, obs: Tensor, action: Tensor) -> Forecast: ...

    def calibrate(self, data: Transitions) -> None:
        """Take note of the data's scale and range, before each round of training."""

    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        return self.forecast(obs, action).outcomes(rng)
