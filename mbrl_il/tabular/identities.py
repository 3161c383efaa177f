"""The paper's definitions and identities, computed exactly.

`real` is (r, P) and `model` is (r̂, P̂). Values are discounted sums of rewards, H = 1 / (1 - γ),
and an occupancy d sums to 1 with the absorbing state, whose value and deviation are 0.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mbrl_il.errors import InputError
from mbrl_il.tabular.mdp import FiniteMDP


@dataclass(frozen=True)
class PerformanceDifference:
    """J_real(π) - J_model(π), four ways: the last is `reward_term + advantage_term`."""

    true: float
    under_real: float  # H·E_{d_real} D[V_model]
    under_model: float  # H·E_{d_model} D[V_real]
    reward_term: float  # H·E_{d_model} (r - r̂)
    advantage_term: float  # -H·E_{d_model} E_{s′∼model} A_real(s, s′)


@dataclass(frozen=True)
class Mismatch:
    reward_error: float  # ε_R = max |r - r̂|
    transition_error: float  # ε_P = max ‖P - P̂‖₁, the absorbing state included
    max_reward: float  # Rmax = max |r| in either MDP


def model_advantage(
    mdp: FiniteMDP, policy: Any, state: Any, next_state: Any, terminated: Any = False
) -> np.ndarray:
    """Eq. 1: A^π(s, s′) = γ [V^π(s′) - E_{s″∼P(s,π)} V^π(s″)].

    What it is worth to land in `next_state`, over following `mdp`. The last three arguments
    broadcast; where `terminated`, s′ is the absorbing state.
    """
    for given in map(np.asarray, (state, next_state)):
        if given.dtype.kind not in "iu" or ((given < 0) | (given >= mdp.states)).any():
            raise InputError(f"States are whole numbers from 0 to {mdp.states - 1}, not {given}.")
    table = mdp.policy_table(policy)
    values = mdp.values(table)
    landed = np.where(terminated, 0, values[next_state])
    return mdp.gamma * (landed - _next_value(mdp, table, values)[state])


def expected_model_advantage(real: FiniteMDP, model: FiniteMDP, policy: Any) -> np.ndarray:
    """E_{s′∼P̂(s,π)} A_real^π(s, s′) for each state: [S]."""
    require_alike(real, model)
    table = real.policy_table(policy)
    values = real.values(table)
    return real.gamma * (_next_value(model, table, values) - _next_value(real, table, values))


def deviation(real: FiniteMDP, model: FiniteMDP, values: Any) -> np.ndarray:
    """The deviation error of eq. 3, D[V] = r - r̂ + γ (P - P̂)·V: [S, A]."""
    require_alike(real, model)
    values = real.state_values(values)
    return real.backup(values) - model.backup(values)


def performance_difference(real: FiniteMDP, model: FiniteMDP, policy: Any) -> PerformanceDifference:
    """Lemma 2.1 and eq. 3, with the occupancy from one MDP and the value from the other."""
    require_alike(real, model, start=True)
    real_values, model_values = real.values(policy), model.values(policy)
    real_visits, model_visits = (mdp.horizon * mdp.occupancy(policy) for mdp in (real, model))
    return PerformanceDifference(
        true=float(real.start @ (real_values - model_values)),
        under_real=float((real_visits * deviation(real, model, model_values)).sum()),
        under_model=float((model_visits * deviation(real, model, real_values)).sum()),
        reward_term=float((model_visits * (real.rewards - model.rewards)).sum()),
        advantage_term=-float(model_visits.sum(1) @ expected_model_advantage(real, model, policy)),
    )


def mismatch(real: FiniteMDP, model: FiniteMDP) -> Mismatch:
    """ε_R, ε_P and Rmax. Where rewards sit on transitions, wrong dynamics raise ε_R too."""
    require_alike(real, model)
    distance = (
        abs(real.transitions - model.transitions).sum(1) + abs(real.ends - model.ends).ravel()
    )
    return Mismatch(
        reward_error=float(np.abs(real.rewards - model.rewards).max()),
        transition_error=float(distance.max()),
        max_reward=float(np.abs([real.rewards, model.rewards]).max()),
    )


def span(values: np.ndarray) -> float:
    """max V - min V, with the absorbing state's 0 included."""
    return float(values.max(initial=0) - values.min(initial=0))


def require_alike(real: FiniteMDP, model: FiniteMDP, *, start: bool = False) -> None:
    """Raise unless the two have the same states, actions and γ, and with `start`, that too."""
    if (real.rewards.shape, real.gamma) != (model.rewards.shape, model.gamma):
        raise InputError(f"The two MDPs must agree in states, actions and γ: {real} and {model}.")
    if start and (gap := np.abs(real.start - model.start)).max() > 1e-12:
        raise InputError(
            f"The two MDPs must start alike, but differ at state {gap.argmax()}. "
            "Give the model `start=real.start`."
        )


def _next_value(mdp: FiniteMDP, table: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (table * (mdp.transitions @ values).reshape(table.shape)).sum(1)
