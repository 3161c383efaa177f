"""Losses that ask a model to be right where the value depends on it."""

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.advantage import observed_return, outcome_returns
from mbrl_il.core import Loss, Problem, Value
from mbrl_il.data import Transitions
from mbrl_il.defaults import uses_table
from mbrl_il.errors import InputError
from mbrl_il.losses.base import ModelLoss, WeightedSum
from mbrl_il.losses.distribution import Likelihood
from mbrl_il.losses.prediction import Prediction, regression_targets
from mbrl_il.networks import inverse, moments
from mbrl_il.policies import ZeroValue

_UNCLIPPED = 0.9  # the share of rows whose value gradient is kept whole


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

    def score(self, prediction: Prediction, note: Tensor, value: Value) -> Tensor:
        real, gain = note[:, None, None].unbind(-1)
        value = value if bool(gain.any()) else ZeroValue()  # which is finite
        real = real.nan_to_num(0, 0, 0)
        return prediction.squared_mean(
            lambda drawn: (
                (outcome_returns(drawn, value, self.problem.gamma)[..., None] - real) * gain
            )
        ).squeeze(-1)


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
        scale = moments(regression_targets(self.problem, rows))[1].double()
        ahead, slope = self._ahead(rows, value)
        slope = slope * (scale > 0)
        size = (slope * scale).norm(dim=-1, keepdim=True)
        clipped = size.minimum(size.quantile(_UNCLIPPED, interpolation="higher"))
        # Where terminations hold most of what is at stake, the slopes are mostly the value's noise.
        stake = (clipped.square().mean() + (ahead * rows.terminated).square().mean()).sqrt()
        return (slope * clipped * inverse(size) * inverse(stake)).float()

    def score(self, prediction: Prediction, note: Tensor, value: Value) -> Tensor:
        return prediction.squared_errors(note).sum(-1)

    @torch.enable_grad()
    def _ahead(self, rows: Transitions, value: Value) -> tuple[Tensor, Tensor]:
        """γV, and the gradient of r + γV in the continuous columns and the reward."""
        obs = (rows.next_obs if self.at_next else rows.obs).clone().requires_grad_()
        ahead = self.problem.gamma * value(obs)
        # The second term gives a value that ignores its input a gradient of 0.
        (slope,) = torch.autograd.grad((~rows.terminated * ahead).sum() + 0 * obs.sum(), obs)
        slope = functional.pad(slope[:, self.problem.observations.continuous], (0, 1), value=1)
        return ahead.detach().double().nan_to_num(0, 0, 0), slope.double().nan_to_num(0, 0, 0)


class AdvantageSurrogate(WeightedSum):
    """The default: the likelihood plus the model-advantage, in the form that suits the space.

    Continuous columns get the first-order form, and discrete ones the squared form. The
    likelihood keeps the model learning while the value is still flat or wrong.

    Args:
        weight: Of the model-advantage, where the likelihood has 1. By default 100 on a problem
            that suits a table, and otherwise 10, since a network's draws make its gradient noisy.
    """

    def __init__(self, problem: Problem, *, weight: float | None = None) -> None:
        codec = problem.observations
        if weight is None:
            weight = 100.0 if uses_table(problem, steps=0) else 10.0
        forms: list[Loss] = [FirstOrderAdvantage(problem)] if codec.continuous else []
        forms += [SquaredAdvantage(problem)] if codec.categorical else []
        weights = [1.0] + [weight / len(forms)] * len(forms)
        super().__init__(problem, terms=[Likelihood(problem), *forms], weights=weights)
