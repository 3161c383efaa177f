"""What a model offers so that any loss and any gradient learner can train it."""

from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn

from mbrl_il.core import Model, Outcomes
from mbrl_il.data import Transitions
from mbrl_il.nn.networks import frozen_copy
from mbrl_il.problem import Problem
from mbrl_il.process import initial_normal
from mbrl_il.randomness import Rng

# Logits must move further than a network's weights do; with this, one learning rate suits both.
_LOGIT_GAIN = 10.0


class TrainableModel(Model, nn.Module):
    """A model whose `predict` is differentiable in its parameters. Every loss can train it."""

    # Whether `predict` draws its outcomes or lists them. With None, losses watch the generator.
    draws_outcomes: bool | None = None

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem

    def validate(self, newest: Transitions) -> None:
        """Take note of the latest round's rows, before any training on them."""

    def calibrate(self, data: Transitions) -> None:
        """Take note of the data's scale and range, before each round of training."""

    def grow(self, rows: int) -> bool:
        """Add the parameters that so many rows can fit. Returns whether any were replaced."""
        return False

    def snapshot(self) -> Self:
        """A copy to plan in, which later training does not change."""
        copied = frozen_copy(self)
        for part in copied.modules():
            if isinstance(part, TrainableModel):
                part.end_training()
        return copied

    def end_training(self) -> None:
        """Called on a snapshot, and on each model inside it."""


class Forecast(ABC):
    """A distribution for a batch of pairs, in closed form."""

    @property
    def members(self) -> int:
        """The outcomes come in this many equal blocks, each from a model that is fitted alone."""
        return 1

    @abstractmethod
    def outcomes(self, rng: Rng) -> Outcomes:
        """As `Model.predict`."""

    @abstractmethod
    def negative_log_likelihood(self, batch: Transitions) -> Tensor:
        """Of the batch's next states, rewards and terminations: [B]."""

    @abstractmethod
    def mean_errors(self, batch: Transitions) -> Tensor:
        """Mean minus real, for each continuous column and then the reward: [members, B, C + 1]."""


class DensityModel(TrainableModel):
    """A model with a density, so that losses need not draw from it and can fit its spread."""

    @abstractmethod
    def forecast(self, obs: Tensor, action: Tensor) -> Forecast: ...

    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        return self.forecast(obs, action).outcomes(rng)


class Simplex(nn.Module):
    """`rows` distributions over `size` choices. They start uniform, up to `noise` in the logits."""

    def __init__(self, rows: int, size: int, *, noise: float = 0.0) -> None:
        super().__init__()
        self.gain = _LOGIT_GAIN
        self.weight = nn.Parameter(initial_normal(rows, size) * noise / self.gain)

    def forward(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return (self.gain * self.weight[rows]).softmax(-1)


def simplexes(model: nn.Module) -> list[Simplex]:
    """The `Simplex` of each parameter that trains, in order; none if any parameter lacks one."""
    owners = {id(part.weight): part for part in model.modules() if isinstance(part, Simplex)}
    trained = [id(tensor) for tensor in model.parameters() if tensor.requires_grad]
    return [owners[each] for each in trained] if owners.keys() >= set(trained) else []
