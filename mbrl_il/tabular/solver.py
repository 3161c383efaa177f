"""Optimal values and policies, to a promised accuracy."""

from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from mbrl_il.tabular.linear import discounted_sum

if TYPE_CHECKING:
    from mbrl_il.tabular.mdp import FiniteMDP

_ROUNDING = 64 * np.finfo(float).eps
_SWEEPS_PER_EVALUATION = 8


@dataclass(frozen=True)
class Solution:
    values: np.ndarray  # [S]
    policy: np.ndarray  # [S] actions
    optimal_return: float  # from the start distribution
    error_bound: float  # on the values and the policy's loss; above tolerance only by rounding
    backups: int


def optimise(mdp: "FiniteMDP", tolerance: float, values: np.ndarray) -> Solution:
    """Value iteration from `values`, which now and then jumps to its greedy policy's values."""
    gamma, ending = mdp.gamma, mdp.ends.any()
    first_pair = np.arange(mdp.states) * mdp.actions
    for backups in count(1):
        q = mdp.backup(values)
        policy = q.argmax(1)
        pairs = first_pair + policy
        improved = q.ravel()[pairs]
        change, values = improved - values, improved
        low, high = change.min(), change.max()
        if ending:
            low, high = min(low, 0), max(high, 0)
        error = gamma * mdp.horizon * (high - low)
        if error <= tolerance or high - low <= _ROUNDING * np.abs(values).max():
            break
        if backups % _SWEEPS_PER_EVALUATION == 1:
            values = discounted_sum(mdp.transitions[pairs], gamma, mdp.rewards.ravel()[pairs])
    if not ending:
        values = values + gamma * mdp.horizon * (low + high) / 2
    return Solution(values, policy, float(mdp.start @ values), float(error), backups)
