"""Finite MDPs: exact values and optimal policies, and the paper's statements computed exactly."""

from mbrl_il.tabular.gym_table import NoTableError
from mbrl_il.tabular.mdp import FiniteMDP
from mbrl_il.tabular.outcomes import OutcomeTable
from mbrl_il.tabular.solver import Solution

__all__ = ["FiniteMDP", "NoTableError", "OutcomeTable", "Solution"]
