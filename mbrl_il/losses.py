"""Losses for a model. Each returns one number a row, and none is tied to a kind of model.

The default is `AdvantageSurrogate`: a sum of the `Likelihood` and a form of the model-advantage
(Modhe and others, 2020), which weighs each error by its effect on the value.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.advantage import observed_return, outcome_returns
from mbrl_il.core import Loss, Model, Outcomes, Value
from mbrl_il.data import Transitions
from mbrl_il.defaults import supplied
from mbrl_il.errors import InputError
from mbrl_il.models.trainable import DensityModel, TrainableModel
from mbrl_il.nn.networks import inverse, moments
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.recipe import RECIPE

_LEAST_PROBABILITY = 1e-12
_CHUNK = 16_384  # rows whose gradients are found at once, which bounds the memory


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

    def of(self, prediction: "Prediction", value: Value) -> Tensor:
        """The loss of a prediction that other losses may share."""
        batch = prediction.batch
        note = batch.notes[self._key] if self._key in batch.notes else self.note(batch, value)
        return self.score(prediction, note, value)

    def note(self, rows: Transitions, value: Value) -> Any:
        """None, or a tensor [B, ...] that the model does not affect, such as value gradients."""
        return None

    @abstractmethod
    def score(self, prediction: "Prediction", note: Tensor, value: Value) -> Tensor:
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

    def score(self, prediction: "Prediction", note: Tensor, value: Value) -> Tensor:
        total = prediction.batch.reward.new_zeros(())
        for term, weight in zip(self.terms, self.weights, strict=True):
            if isinstance(term, ModelLoss):
                loss = term.of(prediction, value)
            else:
                loss = term(prediction.model, prediction.batch, value, prediction.rng)
            total = total.add(loss, alpha=weight)
        return total


class AdvantageSurrogate(WeightedSum):
    """The default: the likelihood plus the model-advantage, in the form that suits the space.

    Continuous columns get the first-order form, and discrete ones the squared form. The
    likelihood keeps the model learning while the value is still flat or wrong.

    Args:
        weight: Of the model-advantage, where the likelihood has 1.
    """

    tuned_as = "advantage"

    @supplied
    def __init__(self, problem: Problem, *, weight: float) -> None:
        codec = problem.observations
        forms: list[Loss] = [FirstOrderAdvantage(problem)] if codec.continuous else []
        forms += [SquaredAdvantage(problem)] if codec.categorical else []
        weights = [1.0] + [weight / len(forms)] * len(forms)
        super().__init__(problem, terms=[Likelihood(problem), *forms], weights=weights)


class Likelihood(ModelLoss):
    """The negative log-likelihood of the next state, the reward and the termination.

    A model with no density is read as a Gaussian around its mean, as wide as the data, in each
    continuous column and in the reward.
    """

    def note(self, rows: Transitions, value: Value) -> Tensor:
        mean, deviation = moments(_regression_targets(self.problem, rows))
        scale = torch.where(deviation > 0, deviation, torch.where(mean == 0, 1, mean.abs()))
        return (1 / scale).expand(len(rows), -1)

    def score(self, prediction: "Prediction", note: Tensor, value: Value) -> Tensor:
        if prediction.forecast:
            return prediction.forecast.negative_log_likelihood(prediction.batch)
        batch, draws = prediction.batch, prediction.draws
        chances = [self._chances(outcomes, batch) for outcomes in draws]
        if len(draws) > 1:
            # Draws give no unbiased logarithm. They do give Brier's score, with the same minimum.
            discrete = 1 + self._overlap(*draws) - chances[0].sum(-1) - chances[1].sum(-1)
            return discrete + prediction.squared_errors(note).sum(-1) / 2
        chance = chances[0].sum(-1) + _LEAST_PROBABILITY
        if not self.problem.observations.finite:
            return prediction.squared_errors(note).sum(-1) / 2 - chance.log()
        # The reward given the outcome. Its mean would count a rare outcome twice, and noisily.
        error = (chances[0] * (draws[0].reward - batch.reward[:, None])).sum(-1) / chance
        return (error * note[:, -1]).square() / 2 - chance.log()

    def _chances(self, outcomes: Outcomes, batch: Transitions) -> Tensor:
        """Each outcome's probability of the real discrete columns and termination: [B, K]."""
        columns, continues = self.problem.observations.categorical, outcomes.continues
        same = (outcomes.next_obs[..., columns] == batch.next_obs[:, None, columns]).all(-1)
        ending = torch.where(batch.terminated[:, None], 1 - continues, continues)
        return outcomes.prob * same * ending

    def _overlap(self, first: Outcomes, second: Outcomes) -> Tensor:
        """The probability that two draws agree in those: [B]."""
        columns = self.problem.observations.categorical
        same = (first.next_obs[:, :, None, columns] == second.next_obs[:, None, :, columns]).all(-1)
        one, other = first.continues[:, :, None], second.continues[:, None]
        both = first.prob[:, :, None] * second.prob[:, None]
        return (both * same * (one * other + (1 - one) * (1 - other))).sum((1, 2))


class FirstOrderAdvantage(ModelLoss):
    """Σ (γ ∂V/∂sⱼ)² (ŝ′ⱼ − s′ⱼ)² + (r̂ − r)², over the continuous columns (VaGraM: Voelcker, 2022).

    It reads V only at real states. The steepest gradients are clipped, and the loss is scaled so
    that predicting the mean change scores at most about 1.

    Args:
        at_next: Take the gradient at the real next state instead of the current one. That favours
            the outcomes where V is steep, so it is biased when the dynamics are stochastic.
    """

    def __init__(self, problem: Problem, *, at_next: bool = False) -> None:
        if problem.observations.finite:
            raise InputError(
                f"The first-order loss needs a Box in the observations, not "
                f"{problem.observation_space}. Use the loss 'squared-advantage'."
            )
        super().__init__(problem)
        self.at_next = at_next

    def note(self, rows: Transitions, value: Value) -> Tensor:
        """The factor on the error of each continuous column, then of the reward: [B, C + 1]."""
        scale = moments(_regression_targets(self.problem, rows))[1].double()
        parts = (self._ahead(rows[i : i + _CHUNK], value) for i in range(0, len(rows), _CHUNK))
        ahead, gradient = map(torch.cat, zip(*parts, strict=True))
        gradient = gradient * (scale > 0)
        size = (gradient * scale).norm(dim=-1, keepdim=True)
        clipped = size.minimum(size.quantile(RECIPE.unclipped, interpolation="higher"))
        # Where terminations decide most of the value, its gradients are mostly noise: shrink them.
        stake = (clipped.square().mean() + (ahead * rows.terminated).square().mean()).sqrt()
        return (gradient * clipped * inverse(size) * inverse(stake)).float()

    def score(self, prediction: "Prediction", note: Tensor, value: Value) -> Tensor:
        return prediction.squared_errors(note).sum(-1)

    @torch.enable_grad()
    def _ahead(self, rows: Transitions, value: Value) -> tuple[Tensor, Tensor]:
        """γV, and the gradient of r + γV in the continuous columns and the reward."""
        obs = (rows.next_obs if self.at_next else rows.obs).clone().requires_grad_()
        ahead = self.problem.gamma * value(obs)
        # The second term gives a value that ignores its input a gradient of 0.
        (gradient,) = torch.autograd.grad((~rows.terminated * ahead).sum() + 0 * obs.sum(), obs)
        columns = self.problem.observations.continuous
        gradient = functional.pad(gradient[:, columns], (0, 1), value=1)
        return ahead.detach().double().nan_to_num(0, 0, 0), gradient.double().nan_to_num(0, 0, 0)


class SquaredAdvantage(ModelLoss):
    """(m − y)², where y = r + γV(s′) of the real step and m is the model's expectation of it.

    m is exact for a table. For a model that samples, the loss is (y₁ − y)(y₂ − y) of two draws.

    Args:
        normalise: Divide by the variance of y, so that the value's units do not matter. The loss
            is then 0 under a value that is flat or not finite.
    """

    def __init__(self, problem: Problem, *, normalise: bool = True) -> None:
        super().__init__(problem)
        self.normalise = normalise

    @torch.no_grad()
    def note(self, rows: Transitions, value: Value) -> Tensor:
        """y, and the factor on each error: [B, 2]."""
        real = observed_return(rows, value, self.problem.gamma)
        gain = inverse(moments(real)[1]) if self.normalise else real.new_ones(())
        return torch.column_stack([real, gain.expand(len(rows))])

    def score(self, prediction: "Prediction", note: Tensor, value: Value) -> Tensor:
        real, gain = note[:, None, None].unbind(-1)
        real, counts = real.nan_to_num(0, 0, 0), gain != 0

        def masked_value(obs: Tensor) -> Tensor:
            """V, or 0 where it does not count, so that no NaN gets into a loss or a gradient."""
            obs = obs.where(counts, obs.detach()) if obs.requires_grad else obs
            return value(obs).where(counts[..., 0], 0)

        def error(drawn: Outcomes) -> Tensor:
            imagined = outcome_returns(drawn, masked_value, self.problem.gamma)
            return (imagined[..., None] - real) * gain

        return prediction.squared_mean(error).squeeze(-1)


class L1(ModelLoss):
    """‖P̂ − P‖₁ over (next state, termination), where P is each pair's observed frequencies.

    The distance to each single sample would learn only the most likely outcome.
    """

    def __init__(self, problem: Problem) -> None:
        problem.require_table("The L1 loss")
        super().__init__(problem)

    def note(self, rows: Transitions, value: Value) -> Tensor:
        """The outcomes seen at each row's pair, and their frequencies: [B, 2, most outcomes]."""
        states = self.problem.observations
        pair = self.problem.pair_index(rows.obs, rows.action).unique(return_inverse=True)[1]
        outcome = 2 * states.index(rows.next_obs) + rows.terminated
        keys, entry = (pair * 2 * states.count + outcome).unique(return_inverse=True)
        key_pair = keys // (2 * states.count)
        slot = torch.arange(len(keys), device=keys.device) - torch.searchsorted(key_pair, key_pair)
        table = rows.weight.new_zeros(int(key_pair[-1]) + 1, 2, int(slot.max()) + 1)
        table[key_pair, 0, slot] = (keys % (2 * states.count)).float()
        totals = pair.bincount(rows.weight).clamp(min=1e-30)
        table[key_pair, 1, slot] = (entry.bincount(rows.weight) / totals[key_pair]).float()
        return table[pair]

    def score(self, prediction: "Prediction", note: Tensor, value: Value) -> Tensor:
        if len(prediction.draws) > 1:
            name = type(prediction.model).__name__
            raise InputError(
                f"The L1 loss needs a table of probabilities, but {name} draws "
                "its outcomes. Use the model 'table' or 'low-rank', or another loss."
            )
        (outcomes,), (seen, frequency) = prediction.draws, note.unbind(1)
        next_state = self.problem.observations.index(outcomes.next_obs)
        same = next_state[:, None] == (seen // 2)[..., None]
        continues = outcomes.continues[:, None]
        ending = torch.where((seen % 2 == 1)[..., None], 1 - continues, continues)
        predicted = (outcomes.prob[:, None] * same * ending).sum(-1)
        # Both sum to 1, so the mass that is missing equals the mass that is in excess.
        return 2 * (frequency - predicted).relu().sum(-1)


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
        random = self.model.draws_outcomes if isinstance(self.model, TrainableModel) else None
        before = self.rng.get_state() if random is None else None
        first = self._draw()
        if before is not None:
            random = not torch.equal(before, self.rng.get_state())
        return (first, self._draw()) if random else (first,)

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


def _regression_targets(problem: Problem, rows: Transitions) -> Tensor:
    """The change of each continuous column, then the reward: [B, C + 1]."""
    return _numbers(problem, rows.next_obs - rows.obs, rows.reward)


def _numbers(problem: Problem, obs: Tensor, reward: Tensor) -> Tensor:
    return torch.cat([obs[..., problem.observations.continuous], reward[..., None]], -1)
