"""What the planners on finite problems share."""

import numpy as np
import torch

from mbrl_il.core import Plan, Planner, Problem
from mbrl_il.policies import TablePolicy, TableValue
from mbrl_il.tabular import FiniteMDP
from mbrl_il.tabular.solver import greedy
from mbrl_il.tabular.tabulate import require_table


class TablePlanner(Planner):
    """Holds action probabilities [S, A], at first uniform, and their values [S] in the model."""

    def __init__(self, problem: Problem) -> None:
        require_table(problem, f"The planner {type(self).__name__}")
        self.problem, states, actions = problem, problem.observations.count, problem.actions.count
        self.policy, self.values = np.full((states, actions), 1 / actions), np.zeros(states)

    def _adopt(self, q: np.ndarray, mdp: FiniteMDP) -> None:
        """Be greedy for `q`. Ties go to the actions least likely to end the episode, at random,
        so that a model that has seen no reward yet roams far."""
        risk = np.maximum(mdp.ends, 1 - mdp.gamma)
        self.policy = greedy(np.where(greedy(q) > 0, -risk, -np.inf))

    def plan(self) -> Plan:
        policy, values = (
            torch.tensor(table, dtype=torch.float32, device=self.problem.device)
            for table in (self.policy, self.values)
        )
        return Plan(TablePolicy(self.problem, policy), TableValue(self.problem, values))
