"""Losses that ask for the whole next state, whatever its value."""

import torch
from torch import Tensor

from mbrl_il.core import Outcomes, Problem, Value
from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.losses.base import ModelLoss
from mbrl_il.losses.prediction import Prediction, regression_targets
from mbrl_il.networks import moments
from mbrl_il.tabular.tabulate import require_table

_LEAST_PROBABILITY = 1e-12


class Likelihood(ModelLoss):
    """The negative log-likelihood of the next state, the reward and the termination.

    A model with no density is read as a Gaussian around its mean, as wide as the data, in each
    continuous column and in the reward.
    """

    def note(self, rows: Transitions, value: Value) -> Tensor:
        mean, deviation = moments(regression_targets(self.problem, rows))
        scale = torch.where(deviation > 0, deviation, torch.where(mean == 0, 1, mean.abs()))
        return (1 / scale).expand(len(rows), -1)

    def score(self, prediction: Prediction, note: Tensor, value: Value) -> Tensor:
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


class L1(ModelLoss):
    """‖P̂ − P‖₁ over (next state, termination), where P is each pair's observed frequencies.

    The distance to each single sample would learn only the most likely outcome.
    """

    def __init__(self, problem: Problem) -> None:
        require_table(problem, "The L1 loss")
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

    def score(self, prediction: Prediction, note: Tensor, value: Value) -> Tensor:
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
