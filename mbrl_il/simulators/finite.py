"""Scores on a finite problem, where repeated visits average out the real system's noise."""

import copy
from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import torch
from scipy import sparse

from mbrl_il.advantage import observed_return
from mbrl_il.core import Model, Plan, Policy
from mbrl_il.data import Transitions
from mbrl_il.models.table import CountTable
from mbrl_il.policies import TableValue
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.rules import ruled
from mbrl_il.simulators import uncertainty
from mbrl_il.simulators.candidates import known_table
from mbrl_il.simulators.env_model import EnvModel
from mbrl_il.simulators.expert import roll_out, start_rows
from mbrl_il.simulators.model_env import ModelEnv
from mbrl_il.simulators.ranking import Fault, by_region, largest
from mbrl_il.simulators.uncertainty import Measured
from mbrl_il.tabular import FiniteMDP
from mbrl_il.tabular.tabulate import as_transitions
from mbrl_il.view import View

_ROUNDING = 1e-9  # of a return, as a share of it
_SIMULATED_STEPS = 30_000  # in a simulator without a table


@dataclass(frozen=True)
class Answer:
    """What a simulator says of each pair that the real data holds."""

    table: FiniteMDP
    spread: np.ndarray  # the variance of r + γV(s′)
    noise: np.ndarray  # the variance of its mean from sampling; NaN for a pair never reached
    reach: float
    method: str


class FiniteScorer:
    """Each replicate of the data has its own table, expert's value and ν, so that the intervals
    hold the uncertainty of all three."""

    ignored = ()  # a table's value tells every state apart

    def __init__(self, problem: Problem, rows: Transitions, expert: Policy) -> None:
        self.problem, self.rows, self.expert = problem, rows, expert
        observations, pair = problem.observations, self._pair(rows)
        starts = start_rows(rows)
        first = observations.index(rows.obs[starts]).numpy(force=True)
        choices = expert.probabilities(observations.all_rows(), problem.actions)
        self.policy = choices.numpy(force=True)
        self.counts = np.bincount(pair, minlength=problem.pairs)
        self.seen = np.flatnonzero(self.counts)
        exploratory = (rows.exploratory | ~rows.exploratory.any()).numpy(force=True)

        replicates = []
        # Given its pair, a step owes nothing to earlier ones, so a block may end anywhere.
        for weights in uncertainty.replicate_weights(rows, 1)[::-1]:
            begun = np.bincount(first, weights[starts.numpy(force=True)], observations.count)
            self.start = begun / begun.sum()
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
        pair, surprises = self._surprises(rows)
        self.variance = self._variance_of_means(pair, surprises)[self.seen]
        self.largest_surprise = float(np.abs(surprises).max())

    def ask(self, simulator: gym.Env | Model, rng: Rng) -> Answer:
        problem = self.problem
        if problem.window:  # no table of plain observations lists its states, so it is played
            if isinstance(simulator, Model):
                starts = self.rows.obs[start_rows(self.rows), : problem.plain.observations.width]
                played = ModelEnv(simulator, View(problem.plain), starts)
                simulator = gym.wrappers.TimeLimit(played, int(self.rows.ages().max()) + 1)
        elif table := known_table(simulator, problem, self.start):
            return self._read(table, "model" if isinstance(simulator, Model) else "table")
        assert isinstance(simulator, gym.Env)
        model = EnvModel(simulator, problem.plain)
        if problem.window or model.memory or not model.can_be_set(rng):
            rows = roll_out(simulator, problem, self.expert, _SIMULATED_STEPS, rng)
            method = "rollouts"
        else:
            shares = np.sqrt(self.nu[0]) / np.sqrt(self.nu[0]).sum()
            draws = 4 + (_SIMULATED_STEPS * shares).astype(int)
            method, rows = "paired", model.step(*self._rows_of(self.seen.repeat(draws)), rng)
        rows = ruled(problem, rows)
        pair, surprises = self._surprises(rows)
        draws = np.bincount(pair, minlength=problem.pairs)
        answer = self._answer(self._table(rows), pair, 1 / draws[pair], surprises, method)
        return replace(answer, noise=self._variance_of_means(pair, surprises)[self.seen])

    def measure(self, answers: list[Answer]) -> list[Measured]:
        reach = max(answer.reach for answer in answers)
        return [self._measure(answer, reach) for answer in answers]

    def faults(self, answer: Answer) -> dict[str, list[Fault]]:
        deviation, variance, known = self._deviation(answer)
        errors, nu = uncertainty.absolute(deviation[0], variance), self.nu[0] * known
        obs, action = self._rows_of(self.seen)
        obs = obs[:, : self.problem.plain.observations.width]
        shown = (
            [", ".join(map(str, row)) for row in part.long().tolist()] for part in (obs, action)
        )
        names = [f"obs = {state} and action = {move}" for state, move in zip(*shown, strict=True)]
        return {
            "states": by_region(self.problem.plain.observations, obs, nu, errors),
            "actions": by_region(self.problem.actions, action, nu, errors),
            "pairs": largest(names, nu * errors, nu),
        }

    def _read(self, table: FiniteMDP, method: str) -> Answer:
        outcomes = table.outcomes
        if self.problem.reward or self.problem.terminated:  # the task's, whatever the table's are
            rows = ruled(self.problem, as_transitions(outcomes, self.problem, outcomes.prob))
            reward, ended = (
                rows.reward.double().numpy(force=True),
                rows.terminated.numpy(force=True),
            )
            outcomes = replace(outcomes, reward=reward, terminated=ended)
            table = FiniteMDP.from_outcomes(outcomes, table.gamma, table.start)
        after = self.values[0][outcomes.next_state] * (1.0 - outcomes.terminated)
        returns = outcomes.reward + table.gamma * after
        surprises = returns - outcomes.expect(returns).ravel()[outcomes.pair]
        return self._answer(table, outcomes.pair, outcomes.prob, surprises, method)

    def _answer(
        self,
        table: FiniteMDP,
        pair: np.ndarray,
        prob: np.ndarray,
        surprises: np.ndarray,
        method: str,
    ) -> Answer:
        spread = np.bincount(pair, prob * surprises**2, self.problem.pairs)[self.seen]
        reach = uncertainty.reach(self.largest_surprise, surprises, prob * self.counts[pair])
        return Answer(table, spread, np.zeros(len(self.seen)), reach, method)

    def _measure(self, answer: Answer, reach: float) -> Measured:
        table, (deviation, variance, known) = answer.table, self._deviation(answer)
        coverage = self.nu @ known / self.nu.sum(1)
        weights = table.horizon * self.nu * known / coverage[:, None].clip(min=1e-12)
        size = np.abs(deviation)
        terms = (
            uncertainty.absolute(deviation, variance),
            size - uncertainty.excess(deviation, variance),
            size,
        )
        occupancy = table.occupancy(self.policy).ravel()[self.seen] * known
        distance = table.distance(self.real)[self.seen]
        return Measured(
            (np.array(terms) * weights).sum(-1),
            noise=float(np.sqrt(weights[0] ** 2 @ np.nan_to_num(answer.noise))),
            unseen=uncertainty.unseen(reach, weights[0], self.counts[self.seen]),
            rounding=uncertainty.rounding(self.q[0], table.horizon),
            signed=float(-table.horizon * occupancy @ deviation[0]),
            prediction_error=float(np.sum(weights[0] * distance) / weights[0].sum()),
            method=answer.method,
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
        best, achieved = (
            corrected.expected_return(mdp.optimal_policy()) for mdp in (corrected, table)
        )
        return 0.0 if best <= achieved + _ROUNDING * abs(achieved) else best - achieved

    def _deviation(self, answer: Answer) -> tuple[np.ndarray, ...]:
        """For each pair seen: D [replicates, pairs], its variance, and whether it is known.

        If the simulator is right, the real steps vary as its own do, though few may not show it.
        """
        table = answer.table
        backups = table.rewards.reshape(-1, 1) + table.gamma * (table.transitions @ self.values.T)
        real = np.maximum(self.variance, answer.spread / self.counts[self.seen])
        variance = real + np.nan_to_num(answer.noise)
        return self.q - backups[self.seen].T, variance, ~np.isnan(answer.noise)

    def _surprises(self, rows: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """Each row's pair, and its r + γV(s′) less the mean of that pair."""
        pair, value = self._pair(rows), self.plan.value
        returns = observed_return(rows, value, self.problem.gamma).double().numpy(force=True)
        return pair, returns - np.bincount(pair, returns)[pair] / np.bincount(pair)[pair]

    def _variance_of_means(self, pair: np.ndarray, surprises: np.ndarray) -> np.ndarray:
        """For each pair. The pooled variance stands in for one missing visit."""
        counts, squares = (np.bincount(pair, w, self.problem.pairs) for w in (None, surprises**2))
        repeated = counts > 1
        pooled = (squares[repeated] / (counts[repeated] - 1)).sum() / max(repeated.sum(), 1)
        return (squares + pooled) / np.where(counts > 0, counts, np.nan) ** 2

    def _table(self, rows: Transitions) -> FiniteMDP:
        return FiniteMDP.from_model(CountTable(self.problem).added(rows), self.problem, self.start)

    def _pair(self, rows: Transitions) -> np.ndarray:
        return self.problem.pair_index(rows.obs, rows.action).numpy(force=True)

    def _rows_of(self, pairs: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return self.problem.pair_rows(torch.from_numpy(pairs).to(self.problem.device))
