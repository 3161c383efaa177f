"""Exact planning on finite problems."""

import numpy as np

from mbrl_il.core import Metrics, Model, Problem
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.planners.table import TablePlanner
from mbrl_il.randomness import Rng
from mbrl_il.tabular import FiniteMDP


class ValueIteration(TablePlanner):
    """Solves the model, starting from the last round's values.

    Args:
        tolerance: The most that the policy may lose in the model, and that the values may be off,
            in any state. Where every reward is below 1 in size, it shrinks with the largest.
    """

    def __init__(self, problem: Problem, *, tolerance: float = 1e-6) -> None:
        super().__init__(problem)
        if not tolerance > 0:
            raise InputError(f"tolerance must be above 0, not {tolerance}.")
        self.tolerance = tolerance

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        mdp = FiniteMDP.from_model(model, self.problem)
        unit = min(1.0, np.abs(mdp.rewards).max()) or 1.0
        solution = mdp.solve(self.tolerance * unit, initial=self.values)
        self.values = solution.values
        self._adopt(mdp.backup(self.values), mdp)
        return {"backups": solution.backups, "error_bound": solution.error_bound}
