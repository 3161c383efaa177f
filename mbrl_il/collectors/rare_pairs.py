"""Exploration on finite problems, planned in the model toward what it knows least."""

import numpy as np
import torch

from mbrl_il.core import Explorer, Model, Plan, Policy, Problem
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.policies import TablePolicy, UniformPolicy
from mbrl_il.randomness import Rng
from mbrl_il.tabular import FiniteMDP
from mbrl_il.tabular.tabulate import require_table


class RarePairs(Explorer):
    """Heads for the state-action pairs that the data holds least often.

    Args:
        noise: The probability of a uniform action. Above 0, every reachable pair can be visited,
            so the coverage c of Theorem C.1 is finite.
    """

    def __init__(self, problem: Problem, *, noise: float = 0.1) -> None:
        require_table(problem, "The explorer RarePairs")
        if not 0 < noise <= 1:
            raise InputError(f"noise must be above 0 and at most 1, not {noise}.")
        self.problem, self.noise, self.counted = problem, noise, 0
        self.visits = np.zeros((problem.observations.count, problem.actions.count))

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        problem = self.problem
        if not len(data):
            return UniformPolicy(problem.actions)
        new, self.counted = data.all()[self.counted :], len(data)
        pairs = problem.observations.index(new.obs), problem.actions.index(new.action)
        np.add.at(self.visits, tuple(index.numpy(force=True) for index in pairs), 1)
        mdp = FiniteMDP.from_model(model, problem)
        mdp.rewards = np.where(self.visits > 0, 1 / np.sqrt(self.visits + 1), mdp.horizon)
        q = mdp.backup(mdp.solve(1e-3).values)
        best = q == q.max(1, keepdims=True)
        table = (1 - self.noise) * best / best.sum(1, keepdims=True) + self.noise / mdp.actions
        return TablePolicy(problem, torch.tensor(table, dtype=torch.float32, device=problem.device))
