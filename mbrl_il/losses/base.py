"""The base of the losses, and their weighted sums."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mbrl_il.core import Loss, Model, Problem, Value
from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.losses.prediction import Prediction
from mbrl_il.randomness import Rng


class ModelLoss(ABC):
    """A loss in two parts: `note`, once a round on all the data, and `score`, at every step.

    Losses add and scale: `Likelihood(problem) + 10 * SquaredAdvantage(problem)`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __call__(self, model: Model, batch: Transitions, value: Value, rng: Rng) -> Tensor:
        """The loss of each row: [B]. Rows that `annotate` has not seen set their own scales."""
        return self.of(Prediction(self.problem, model, batch, rng), value)

    def __add__(self, other: Loss) -> "WeightedSum":
        return WeightedSum(self.problem, terms=[self, other])

    def __mul__(self, weight: float) -> "WeightedSum":
        return WeightedSum(self.problem, terms=[self], weights=[weight])

    __radd__, __rmul__ = __add__, __mul__

    def annotate(self, rows: Transitions, value: Value) -> Transitions:
        """`rows` with this loss's note, which any selection of them then carries."""
        note = self.note(rows, value)
        return rows if note is None else rows.noted(**{self._key: note})

    def of(self, prediction: Prediction, value: Value) -> Tensor:
        """The loss of a prediction that other losses may share."""
        batch = prediction.batch
        note = batch.notes[self._key] if self._key in batch.notes else self.note(batch, value)
        return self.score(prediction, note, value)

    def note(self, rows: Transitions, value: Value) -> Any:
        """None, or a tensor [B, ...] that the model does not affect, such as value gradients."""
        return None

    @abstractmethod
    def score(self, prediction: Prediction, note: Tensor, value: Value) -> Tensor:
        """The loss of each row of `prediction.batch`, given their `note`."""

    @property
    def _key(self) -> str:
        return str(id(self))


class WeightedSum(ModelLoss):
    """A sum of losses that runs the model once.

    Args:
        terms: Losses, or functions of (model, batch, value, rng).
        weights: One for each term. By default all are 1.
    """

    def __init__(
        self, problem: Problem, *, terms: Sequence[Loss], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__(problem)
        weights = [1.0] * len(terms) if weights is None else weights
        if any(isinstance(term, type) or not callable(term) for term in terms):
            raise InputError(
                f"The terms must be built losses, as Likelihood(problem), not {terms}."
            )
        if len(weights) != len(terms) or not all(0 <= each < math.inf for each in weights):
            raise InputError(f"Give {len(terms)} finite weights of at least 0, not {weights}.")
        self.terms = [term for term, weight in zip(terms, weights, strict=True) if weight]
        self.weights = [weight for weight in weights if weight]
        if not self.terms:
            raise InputError("A weighted sum needs a term whose weight is above 0.")

    def annotate(self, rows: Transitions, value: Value) -> Transitions:
        for term in self.terms:
            rows = term.annotate(rows, value) if isinstance(term, ModelLoss) else rows
        return rows

    def score(self, prediction: Prediction, note: Tensor, value: Value) -> Tensor:
        total = prediction.batch.reward.new_zeros(())
        for term, weight in zip(self.terms, self.weights, strict=True):
            if isinstance(term, ModelLoss):
                loss = term.of(prediction, value)
            else:
                loss = term(prediction.model, prediction.batch, value, prediction.rng)
            total = total.add(loss, alpha=weight)
        return total
