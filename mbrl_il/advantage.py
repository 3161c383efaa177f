"""The one-step quantities that planners, losses and simulator scores share."""

from torch import Tensor

from mbrl_il.core import Outcomes, Value
from mbrl_il.data import Transitions


def outcome_returns(outcomes: Outcomes, value: Value, gamma: float) -> Tensor:
    """r + γV(s′) for each of the model's outcomes: [B, K]."""
    return outcomes.reward + gamma * outcomes.continues * value(outcomes.next_obs)


def expected_return(outcomes: Outcomes, value: Value, gamma: float) -> Tensor:
    """The model's Bellman backup, r̂ + γP̂·V: [B]."""
    return (outcomes.prob * outcome_returns(outcomes, value, gamma)).sum(-1)


def observed_return(batch: Transitions, value: Value, gamma: float) -> Tensor:
    """r + γV(s′) for real steps, an unbiased sample of r + γP·V: [B]."""
    return batch.reward + gamma * ~batch.terminated * value(batch.next_obs)
