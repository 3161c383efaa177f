"""A high-probability upper bound on a policy's regret, from counts alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import gammaln

from mbrl_il.core import Policy
from mbrl_il.data import Cursor, Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.masking.learning import MaskTable
from mbrl_il.metrics import Row, labelled
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.regret.tracker import Tracker
from mbrl_il.tabular.mdp import start_distribution
from mbrl_il.tabular.tabulate import chosen_actions
from mbrl_il.trainer import Round

_EVENTS = 4  # share the risk: optimistic backups, rewards, transitions and starts
_SWEEPS_PER_CHOICE = 16  # any offset is valid, so the best is sought only now and then
_MAX_SWEEPS = 4096  # every iterate is valid, so stopping early only loosens the bound
_ACCURACY = 1e-5  # of the values, as a share of their range
# How far η lies above the top of the range, as a share of the range. Small samples and rare
# outcomes are best served by a small offset, and large samples by a large one.
OFFSETS = 3.0 ** np.arange(-8, 8)
_NOVELTY = 0.1  # the weight that the Dirichlet mixture spreads over all outcomes


@dataclass(frozen=True)
class Certified:
    regret: float  # J* - J(π) is at most this
    optimal_high: float  # J* is at most this
    return_low: float  # J(π) is at least this


class Certificate(Tracker):
    """Bounds the regret of each round's deterministic policy, for all rounds at once.

    It assumes only that the observation is a Markov state, that each row of the data is a real step
    with noise of its own, and that the ranges below are true. Any state may follow any pair. With
    action masks, regret is against the best legal policy, and the state must decide its mask.

    Args:
        reward_range: The lowest and highest reward that any step can pay, seen or not.
        tolerance: Stop the run once the bound is at most this.
        confidence: The probability that the bound holds in every round of the run.
        return_range: The lowest and highest discounted return from any state, if that is narrower
            than the rewards imply. It tightens the bound.
        start: The start state's number, or the probability of each. By default the start
            distribution is bounded from the run's own resets, and never from logs.
    """

    transient = ("_tally", "_cursor")

    def __init__(
        self,
        problem: Problem,
        *,
        reward_range: tuple[float, float] | None = None,
        tolerance: float | None = None,
        confidence: float = 0.95,
        return_range: tuple[float, float] | None = None,
        start: int | list[float] | None = None,
    ) -> None:
        problem.require_table("The certificate")
        if reward_range is None:
            raise InputError(
                "The certificate needs reward_range, the lowest and highest reward that any step "
                "can pay, such as [0, 1]. Data alone cannot rule out a reward that it has not seen."
            )
        if not 0 < confidence < 1:
            raise InputError(f"confidence must be above 0 and below 1, not {confidence}.")
        if tolerance is not None and not tolerance > 0:
            raise InputError(f"The certificate's tolerance must be above 0, not {tolerance}.")
        self.problem, self.tolerance, self.risk = problem, tolerance, (1 - confidence) / _EVENTS
        # Rewards are stored as float32, so their limits must round the same way.
        self.rewards = np.array(_range("reward_range", reward_range), np.float32).astype(float)
        returns = np.array([min(self.rewards[0], 0), max(self.rewards[1], 0)]) / (1 - problem.gamma)
        if return_range is not None:
            returns = np.clip(_range("return_range", return_range), *returns)
        self.lowest, self.highest = map(float, returns)
        self.span = max(self.highest, 0) - min(self.lowest, 0) or 1.0
        states = problem.observations.count
        self.start = None if start is None else start_distribution(start, states)
        self.optimistic = np.full(states, self.highest)  # at least V*
        self.pessimistic = np.full(states, self.lowest)  # at most V of `actions`
        self.actions = np.zeros(states, np.int64)
        self._tally, self._cursor = _Tally(problem), Cursor()

    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        found = self.certify(round.plan.policy, data, logged=len(data) - round.real_steps)
        return labelled("certificate/regret", found.regret, self.highest - self.lowest) | {
            "certificate/optimal_high": found.optimal_high,
            "certificate/return_low": found.return_low,
            "certificate/met": self.tolerance is not None and found.regret <= self.tolerance,
        }

    @torch.no_grad()
    def certify(self, policy: Policy, data: Dataset, *, logged: int = 0) -> Certified:
        """Bound the regret of `policy.act(obs)`. Between calls, `data` may only grow.

        The first `logged` rows say nothing about the start distribution, since whoever recorded
        them may have chosen where their episodes began.
        """
        if len(data):
            if not (first := self._cursor.advance(data)):
                self._tally = _Tally(self.problem)
            self._tally.add(data.all()[first:], max(logged - first, 0))
            self._check_rewards()
            actions = chosen_actions(policy, self.problem)
            possible = np.ones((len(actions), self.problem.actions.count), bool)
            if data.masked:
                legal = self._seen_legal(data)
                possible = legal | ~legal.any(1, keepdims=True)
                # An action that may be masked may give way to any other, so it earns no credit.
                actions = np.where(legal[np.arange(len(actions)), actions], actions, -1)
            self._lower_optimistic(possible)
            self._raise_pessimistic(actions)
        gap = self.optimistic - self.pessimistic
        if gap.min() < -_ACCURACY * self.span:
            raise InputError(
                "The data contradicts the certificate's assumptions: return_range is too narrow, "
                "or the observations are not Markov states."
            )
        high, low = self._at_start(self.optimistic), -self._at_start(-self.pessimistic)
        return Certified(max(self._at_start(gap), 0.0), high, low)

    def _check_rewards(self) -> None:
        for seen in (self._tally.reward_low.min(), self._tally.reward_high.max()):
            if not self.rewards[0] <= seen <= self.rewards[1]:
                low, high = self.rewards
                raise InputError(
                    f"The env paid {seen:g}, outside the certificate's reward_range "
                    f"of {low:g} to {high:g}."
                )

    def _seen_legal(self, data: Dataset) -> np.ndarray:
        """[S, A]; all False in a state that has shown no mask."""
        shares = MaskTable.count(self.problem, data.all()).of_pairs().numpy(force=True)
        if (varied := (shares % 1).any(1)).any():
            raise InputError(
                f"The data contradicts the certificate's assumptions: state {varied.argmax()} has "
                "shown different action masks, so the observations are not Markov states."
            )
        return shares > 0

    def _lower_optimistic(self, possible: np.ndarray) -> None:
        """Only r + γV* needs a bound, and it is fixed in advance, so no bound pays for S."""
        problem, top = self.problem, self.highest
        cell, reward, samples = self._rewards_of(np.arange(len(self._tally.keys)))
        successor, slack = self._tally.successor[cell], samples.fixed_slack(self._pair_risk)
        # A state with an untried action keeps the highest value.
        states, first = np.unique(samples.groups // problem.actions.count, return_index=True)
        counted = possible.ravel()[samples.groups]
        tried = np.add.reduceat(counted, first, dtype=int)
        untried = np.where(tried < possible[states].sum(1), top, -np.inf)
        values = np.append(self.optimistic, 0.0)
        for choose in self._sweeps(values):
            returns = reward + problem.gamma * values[successor]
            if choose:
                offsets = samples.best_offsets(returns, top, self.span, slack)
            high = np.where(counted, samples.mean_high(returns, top, offsets, slack), -np.inf)
            best = np.maximum.reduceat(high, first)
            values[states] = np.minimum(values[states], np.maximum(best, untried))
        self.optimistic = values[:-1]

    def _raise_pessimistic(self, actions: np.ndarray) -> None:
        """The policy depends on the data, so its transitions need a set that suits every value."""
        problem, tally = self.problem, self._tally
        if not np.array_equal(actions, self.actions):
            self.actions, self.pessimistic = actions, np.full(len(actions), self.lowest)
        state, action = np.divmod(tally.pair, problem.actions.count)
        cells = np.flatnonzero(actions[state] == action)
        if not len(cells):
            return
        _, reward, paid = self._rewards_of(cells)
        low, high = self.rewards
        slack = paid.fixed_slack(self._pair_risk)
        reward_low = -paid.tightest_high(-reward, -low, high - low or 1.0, slack)
        samples, successor = Samples(state[cells], tally.count[cells]), tally.successor[cells]
        slack = samples.ball_slack(self._pair_risk, len(actions) + 1)
        values = np.append(self.pessimistic, 0.0)
        for choose in self._sweeps(values):
            costs, top = -values[successor], -values.min()
            if choose:
                offsets = samples.best_offsets(costs, top, self.span, slack)
            backup = reward_low - problem.gamma * samples.mean_high(costs, top, offsets, slack)
            values[samples.groups] = np.maximum(values[samples.groups], backup)
        self.pessimistic = values[:-1]

    def _rewards_of(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, "Samples"]:
        """Each cell's rewards, moved to its lowest and highest with their mean kept.

        The logarithm is concave, so this can only loosen a bound, and the rows are not needed.
        """
        tally = self._tally
        count, low, high = tally.count[cells], tally.reward_low[cells], tally.reward_high[cells]
        above = (tally.reward_sum[cells] - count * low) / np.where(high > low, high - low, np.inf)
        above = above.clip(0, count)
        counts = np.column_stack([count - above, above]).ravel()
        cell, reward = cells.repeat(2)[counts > 0], np.column_stack([low, high]).ravel()[counts > 0]
        return cell, reward, Samples(tally.pair[cell], counts[counts > 0])

    def _sweeps(self, values: np.ndarray) -> Iterator[bool]:
        """Run until `values`, changed in place, settles. Yields whether to choose offsets anew."""
        settled = _ACCURACY * self.span * (1 - self.problem.gamma) * _SWEEPS_PER_CHOICE
        for _ in range(_MAX_SWEEPS // _SWEEPS_PER_CHOICE):
            before = values.copy()
            yield from (sweep == 0 for sweep in range(_SWEEPS_PER_CHOICE))
            if np.abs(values - before).max() <= settled:
                return

    def _at_start(self, values: np.ndarray) -> float:
        """An upper bound on the mean of `values` over start states."""
        if self.start is not None:
            return float(self.start @ values)
        seen = np.flatnonzero(self._tally.starts)
        if not len(seen):
            return float(values.max())
        resets = Samples(np.zeros_like(seen), self._tally.starts[seen])
        slack = resets.ball_slack(self.risk, len(values))
        return float(resets.tightest_high(values[seen], values.max(), self.span, slack)[0])

    @property
    def _pair_risk(self) -> float:
        return self.risk / self.problem.pairs


def _range(name: str, given: tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise InputError(f"{name} must be two finite numbers, the lowest first, not {given!r}.")
    return low, high


class _Tally:
    """One cell for each observed (pair, successor). Successor S stands for the episode's end.

    Unlike a `CountTable`, it counts every row once whatever its weight in a loss, and keeps the
    range of each cell's rewards.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.keys = np.empty(0, np.int64)  # sorted: pair * (S + 1) + successor
        self.pair, self.successor = self.keys, self.keys
        self.count, self.reward_sum, self.reward_low, self.reward_high = np.empty((4, 0))
        self.starts = np.zeros(problem.observations.count)  # resets into each state

    def add(self, new: Transitions, logged: int) -> None:
        """Count `new`, whose first `logged` rows give no starts."""
        own = new[logged:]
        states, pair = self.problem.observations, self.problem.pair_index(new.obs, new.action)
        successor = states.index(new.next_obs).masked_fill(new.terminated, states.count)
        keys = (pair * (states.count + 1) + successor).numpy(force=True)
        self._make_room(np.union1d(self.keys, keys))
        cell, reward = np.searchsorted(self.keys, keys), new.reward.double().numpy(force=True)
        np.add.at(self.count, cell, 1.0)
        np.add.at(self.reward_sum, cell, reward)
        np.minimum.at(self.reward_low, cell, reward)
        np.maximum.at(self.reward_high, cell, reward)
        np.add.at(self.starts, states.index(own.obs[own.step == 0]).numpy(force=True), 1.0)

    def _make_room(self, keys: np.ndarray) -> None:
        columns = np.tile([[0], [0], [np.inf], [-np.inf]], len(keys))
        known = self.count, self.reward_sum, self.reward_low, self.reward_high
        columns[:, np.searchsorted(keys, self.keys)] = known
        self.count, self.reward_sum, self.reward_low, self.reward_high = columns
        self.keys = keys
        self.pair, self.successor = np.divmod(keys, self.problem.observations.count + 1)


class Samples:
    """Confidence sequences for the means of several samples, each a run of weighted outcomes.

    A bound is the dual of a KL ball (Honda and Takemura, 2010). Ville's inequality makes it hold at
    every sample size at once; docs/theory.md has the argument.

    Args:
        group: Sorted; the sample that each outcome belongs to.
        count: How often it occurred.
    """

    def __init__(self, group: np.ndarray, count: np.ndarray) -> None:
        self.groups, self.first, self.member = np.unique(
            group, return_index=True, return_inverse=True
        )
        self.count, self.size = count, np.add.reduceat(count, self.first)
        self.share = count / self.size[self.member]

    def fixed_slack(self, risk: float) -> np.ndarray:
        """For one function of the outcome that does not depend on the data."""
        return np.log(len(OFFSETS) / risk) / self.size

    def ball_slack(self, risk: float, outcomes: int) -> np.ndarray:
        """The radius of a KL ball around each sample, over `outcomes` possible ones."""
        prior = _NOVELTY / outcomes
        fit = self.count * np.log(self.share) - gammaln(prior + self.count) + gammaln(prior)
        overfit = np.add.reduceat(fit, self.first) + gammaln(_NOVELTY + self.size)
        return (overfit - gammaln(_NOVELTY) - np.log(risk)) / self.size

    def best_offsets(self, y: np.ndarray, top: float, span: float, slack: np.ndarray) -> np.ndarray:
        """The offset that gives each sample its lowest bound."""
        offsets = span * OFFSETS
        logs = self.share * np.log(offsets[:, None] + (top - y).clip(min=0))
        bounds = offsets[:, None] - np.exp(np.add.reduceat(logs, self.first, axis=1) - slack)
        return offsets[bounds.argmin(0)]

    def mean_high(
        self, y: np.ndarray, top: float, offsets: np.ndarray, slack: np.ndarray
    ) -> np.ndarray:
        """An upper bound on each mean, where no outcome, seen or not, exceeds `top`."""
        logs = self.share * np.log(offsets[self.member] + (top - y).clip(min=0))
        return top + (offsets - np.exp(np.add.reduceat(logs, self.first) - slack)).clip(max=0)

    def tightest_high(
        self, y: np.ndarray, top: float, span: float, slack: np.ndarray
    ) -> np.ndarray:
        return self.mean_high(y, top, self.best_offsets(y, top, span, slack), slack)
