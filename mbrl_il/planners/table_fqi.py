"""Fitted Q iteration with a table as its function class."""

import numpy as np

from mbrl_il.core import Metrics, Model, Problem
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.planners.table import TablePlanner
from mbrl_il.randomness import Rng, draw_seed
from mbrl_il.tabular import FiniteMDP
from mbrl_il.tabular.sampling import resampled


class TableFittedQ(TablePlanner):
    """Regresses Q on backups of transitions drawn from the model, starting from the last Q.

    On a table, the least-squares fit is each pair's mean target.

    Args:
        samples: Transitions drawn for each pair, each round.
        iterations: The most regressions in a round. They stop early once Q stands still.
    """

    def __init__(self, problem: Problem, *, samples: int = 1000, iterations: int = 500) -> None:
        super().__init__(problem)
        if samples < 1 or iterations < 1:
            raise InputError(f"samples ({samples}) and iterations ({iterations}) must be above 0.")
        self.samples, self.iterations = samples, iterations
        self.q = np.zeros_like(self.policy)

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        mdp = FiniteMDP.from_model(model, self.problem)
        drawn = resampled(mdp, self.samples, np.random.default_rng(draw_seed(rng)))
        for _ in range(self.iterations):
            before, self.q = self.q, drawn.backup(self.q.max(1))
            if np.abs(self.q - before).max() <= 1e-9 * np.abs(self.q).max():
                break
        self._adopt(self.q, mdp)
        self.values = mdp.values(self.policy)
        return {"bellman_residual": np.abs(mdp.backup(self.q.max(1)) - self.q).max()}
