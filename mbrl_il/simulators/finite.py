"""Scores on a finite problem, where repeated visits average out the real system's noise."""

import copy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from scipy import sparse

from mbrl_il.advantage import observed_return
from mbrl_il.core import Model, Plan, Policy, Problem
from mbrl_il.data import Transitions
from mbrl_il.models.table import CountTable
from mbrl_il.policies import TableValue
from mbrl_il.randomness import Rng
from mbrl_il.simulators import uncertainty
from mbrl_il.simulators.env_model import EnvModel
from mbrl_il.simulators.expert import roll_out, start_rows
from mbrl_il.simulators.faults import Fault, by_region, largest
from mbrl_il.simulators.uncertainty import Measured
from mbrl_il.tabular import FiniteMDP, NoTableError

_TOLERANCE = 1e-9
_SIMULATED_STEPS = 30_000  # in a simulator without a table


class FiniteScorer:
    """Each replicate of the data has its own table, expert's value and ν, so that the intervals
    hold the uncertainty of all three."""

    ignored = ()  # a table's value tells every state apart

    def __init__(self, problem: Problem, rows: Transitions, expert: Policy) -> None:
        self.problem, self.rows, self.expert = problem, rows, expert
        observations, pair = problem.observations, self._pair(rows)
        starts = observations.index(rows.obs[start_rows(rows)]).numpy(force=True)
        self.start = np.bincount(starts, minlength=observations.count) / len(starts)
        choices = expert.probabilities(observations.all_rows(), problem.actions)
        self.policy = choices.numpy(force=True)
        self.counts = np.bincount(pair, minlength=problem.pairs)
        self.seen = np.flatnonzero(self.counts)
        exploratory = (rows.exploratory | ~rows.exploratory.any()).numpy(force=True)

        replicates = []
        for replicate in range(uncertainty.BLOCKS, -1, -1):
            weights = uncertainty.replicate_weights(len(rows), replicate)
            self.real = self._table(
                replace(rows, weight=rows.weight * rows.weight.new_tensor(weights))
            )
            values = self.real.values(self.policy)
            explored = np.bincount(pair, weights * exploratory, problem.pairs)
            halves = [
                part.ravel()[self.seen] for part in (self.real.occupancy(self.policy), explored)
            ]
            nu = sum(half / (half.sum() or 1) for half in halves) / 2
            replicates.append((values, self.real.backup(values).ravel()[self.seen], nu))
        self.values, self.q, self.nu = (
            np.array(part[::-1]) for part in zip(*replicates, strict=True)
        )
        self.plan = Plan(expert, TableValue(problem, rows.reward.new_tensor(self.values[0])))
        self.variance = self._variance_of_means(rows)[self.seen]

    def ask(self, simulator: gym.Env | Model, rng: Rng) -> tuple[FiniteMDP, np.ndarray, str]:
        """The simulator's table; the sampling variance of each pair's backup, which is NaN for a
        pair that it never reached; and how they were found."""
        problem, exact = self.problem, np.zeros(self.problem.pairs)
        if isinstance(simulator, Model):
            return FiniteMDP.from_model(simulator, problem, self.start), exact, "model"
        try:
            return FiniteMDP.from_env(simulator, problem.gamma, start=self.start), exact, "table"
        except NoTableError:
            model = EnvModel(simulator, problem)
        if model.memory or not model.can_be_set(rng):
            method, rows = (
                "rollouts",
                roll_out(simulator, problem, self.expert, _SIMULATED_STEPS, rng),
            )
        else:
            shares = np.sqrt(self.nu[0]) / np.sqrt(self.nu[0]).sum()
            draws = 4 + (_SIMULATED_STEPS * shares).astype(int)
            obs, action = self._rows_of(self.seen.repeat(draws))
            method, rows = "paired", model.step(obs, action, rng, action[:, None][:, :0])
        return self._table(rows), self._variance_of_means(rows), method

    def measure(self, answers: list[tuple[FiniteMDP, np.ndarray, str]]) -> list[Measured]:
        return [self._measure(*answer) for answer in answers]

    def faults(self, answer: tuple[FiniteMDP, np.ndarray, str]) -> dict[str, list[Fault]]:
        deviation, variance, known = self._deviation(*answer[:2])
        errors, nu = uncertainty.absolute(deviation[0], variance), self.nu[0] * known
        obs, action = self._rows_of(self.seen)
        shown = (
            [", ".join(map(str, row)) for row in part.long().tolist()] for part in (obs, action)
        )
        names = [f"obs = {state} and action = {move}" for state, move in zip(*shown, strict=True)]
        return {
            "states": by_region(self.problem.observations, obs, nu, errors),
            "actions": by_region(self.problem.actions, action, nu, errors),
            "pairs": largest(names, nu * errors, nu),
        }

    def _measure(self, table: FiniteMDP, noise: np.ndarray, method: str) -> Measured:
        deviation, variance, known = self._deviation(table, noise)
        coverage = self.nu @ known / self.nu.sum(1)
        weights = table.horizon * self.nu * known / coverage[:, None].clip(min=1e-12)
        size = np.abs(deviation)
        terms = (
            uncertainty.absolute(deviation, variance),
            size - uncertainty.excess(deviation, variance),
            size,
        )
        occupancy = table.occupancy(self.policy).ravel()[self.seen] * known
        distance = abs(table.transitions - self.real.transitions).sum(1)
        distance += np.abs(table.ends - self.real.ends).ravel()
        return Measured(
            (np.array(terms) * weights).sum(-1),
            noise=float(np.sqrt(weights[0] ** 2 @ np.nan_to_num(noise[self.seen]))),
            rounding=uncertainty.rounding(self.q[0], table.horizon),
            signed=float(-table.horizon * occupancy @ deviation[0]),
            prediction_error=float(np.sum(weights[0] * distance[self.seen]) / weights[0].sum()),
            method=method,
            coverage=float(coverage[0]),
            regret=self._regret(table),
        )

    def _regret(self, table: FiniteMDP) -> float:
        """Of the simulator's optimal policy, in its own table as corrected by the real data."""
        real, corrected, seen = self.real, copy.copy(table), self.counts > 0
        corrected.transitions = sparse.csr_array(
            real.transitions * seen[:, None] + table.transitions * ~seen[:, None]
        )
        seen = seen.reshape(real.rewards.shape)
        corrected.rewards = np.where(seen, real.rewards, table.rewards)
        corrected.ends = np.where(seen, real.ends, table.ends)
        achieved = corrected.expected_return(table.solve(_TOLERANCE).policy)
        return max(round(corrected.solve(_TOLERANCE).optimal_return - achieved, 8), 0.0)

    def _deviation(self, table: FiniteMDP, noise: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each pair seen: D [replicates, pairs], its variance, and whether it is known."""
        backups = table.rewards.reshape(-1, 1) + table.gamma * (table.transitions @ self.values.T)
        own = noise[self.seen]
        return self.q - backups[self.seen].T, self.variance + np.nan_to_num(own), ~np.isnan(own)

    def _variance_of_means(self, rows: Transitions) -> np.ndarray:
        """Of each pair's mean r + γV(s′). The pooled variance stands in for one missing visit."""
        pair, pairs = self._pair(rows), self.problem.pairs
        returns = (
            observed_return(rows, self.plan.value, self.problem.gamma).double().numpy(force=True)
        )
        counts = np.bincount(pair, minlength=pairs)
        means = np.bincount(pair, returns, pairs) / counts.clip(min=1)
        squares = np.bincount(pair, (returns - means[pair]) ** 2, pairs)
        repeated = counts > 1
        pooled = (squares[repeated] / (counts[repeated] - 1)).sum() / max(repeated.sum(), 1)
        return (squares + pooled) / np.where(counts > 0, counts, np.nan) ** 2

    def _table(self, rows: Transitions) -> FiniteMDP:
        return FiniteMDP.from_model(CountTable(self.problem).added(rows), self.problem, self.start)

    def _pair(self, rows: Transitions) -> np.ndarray:
        states, actions = self.problem.observations, self.problem.actions
        return (states.index(rows.obs) * actions.count + actions.index(rows.action)).numpy(
            force=True
        )

    def _rows_of(self, pairs: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        problem, index = self.problem, torch.from_numpy(pairs).to(self.problem.device)
        count = problem.actions.count
        return problem.observations.rows(index // count), problem.actions.rows(index % count)
