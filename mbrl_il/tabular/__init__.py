"""Finite MDPs: exact values and optimal policies, and the paper's statements computed exactly."""

from mbrl_il.tabular.bounds import (
    Bound,
    fitted_q_bound,
    generalisation_gap,
    residual_bound,
    transfer_regret,
    value_gap,
    value_iteration_bound,
    worst_value_gap,
)
from mbrl_il.tabular.gym_table import NoTableError
from mbrl_il.tabular.identities import (
    deviation,
    expected_model_advantage,
    mismatch,
    model_advantage,
    performance_difference,
    span,
)
from mbrl_il.tabular.mdp import FiniteMDP
from mbrl_il.tabular.outcomes import OutcomeTable
from mbrl_il.tabular.sampling import sample_returns
from mbrl_il.tabular.solver import Solution

__all__ = [
    "Bound",
    "FiniteMDP",
    "NoTableError",
    "OutcomeTable",
    "Solution",
    "deviation",
    "expected_model_advantage",
    "fitted_q_bound",
    "generalisation_gap",
    "mismatch",
    "model_advantage",
    "performance_difference",
    "residual_bound",
    "sample_returns",
    "span",
    "transfer_regret",
    "value_gap",
    "value_iteration_bound",
    "worst_value_gap",
]
