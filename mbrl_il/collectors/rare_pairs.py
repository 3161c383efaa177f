"""Exploration on finite problems, planned in the model toward what it knows least."""

import numpy as np
import torch
from scipy import sparse

from mbrl_il.core import Explorer, Model, Plan, Policy
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.masking.model import MaskedModel
from mbrl_il.masks import joint
from mbrl_il.policies import TablePolicy, UniformPolicy
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.tabular import FiniteMDP
from mbrl_il.tabular.solver import Solver, greedy

_DISCOUNT = 0.99  # the explorer's own: a short-sighted task still needs far states explored
_PRIOR_VISITS = 2.0
_LEAST_RANDOMNESS = 0.01
_LEAST_STAKE = 0.05


class RarePairs(Explorer):
    """Takes the path in the model that is most likely to end in a surprise.

    An untried pair is sure to surprise. One tried n times does with probability ρ (2 / (n + 2))²,
    where ρ is the share of repeated pairs that have shown several outcomes. So a deterministic
    system is swept once, and in a random one even a pair that looked fatal is tried again. The
    more random the system, the more a surprise is weighted by the value of its state.

    Args:
        noise: The probability of a uniform action. Above 0, every reachable pair can be visited,
            so the coverage c of Theorem C.1 is finite.
    """

    def __init__(self, problem: Problem, *, noise: float = 0.05) -> None:
        problem.require_table("The explorer RarePairs")
        if not 0 < noise <= 1:
            raise InputError(f"noise must be above 0 and at most 1, not {noise}.")
        self.problem, self.noise, self.counted = problem, noise, 0
        self.visits = np.zeros((problem.observations.count, problem.actions.count))
        self.values = np.zeros(problem.observations.count)

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        problem = self.problem
        if not len(data):
            return UniformPolicy(problem.actions)
        new, self.counted = data.all()[self.counted :], len(data)
        pairs = problem.pair_index(new.obs, new.action).numpy(force=True)
        self.visits += np.bincount(pairs, minlength=problem.pairs).reshape(self.visits.shape)
        states, legal = problem.observations.all_rows(), np.ones_like(self.visits)
        if isinstance(model, MaskedModel):
            legal = joint(model.masks.chance(states), problem.actions).double().numpy(force=True)
            model = model.model
        worth = plan.value(states).numpy(force=True)
        best = greedy(self._prospects(FiniteMDP.from_model(model, problem), worth, legal))
        table = (1 - self.noise) * best + self.noise / problem.actions.count
        return TablePolicy(problem, torch.tensor(table, dtype=torch.float32, device=problem.device))

    def _prospects(self, mdp: FiniteMDP, worth: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """The discounted, weighted chance of a surprise after each pair: [S, A].

        `legal` is the chance that the pair can be tried at all.
        """
        visits = self.visits
        several = np.diff(mdp.outcomes.offsets)[visits.ravel() > 1] > 1
        randomness = max(several.sum() / max(len(several), 1), _LEAST_RANDOMNESS)
        fading = (_PRIOR_VISITS / (visits + _PRIOR_VISITS)) ** 2
        surprise = np.where(visits > 0, randomness * fading, 1)
        relative = (worth - worth.min()) / (np.ptp(worth) or 1)
        stake = _LEAST_STAKE + 1 - randomness * (1 - relative)
        rewards = stake[:, None] * surprise
        tolerance, rewards, goes_on = rewards.min(), legal * rewards, legal * (1 - surprise)
        as_known = sparse.diags_array(goes_on.ravel(), format="csr") @ mdp.transitions
        solver = Solver(as_known, rewards, _DISCOUNT, ending=True)
        self.values = solver.solve(tolerance, self.values, mdp.start).values
        return rewards + _DISCOUNT * (as_known @ self.values).reshape(visits.shape)
