"""Whether the past matters on a finite problem."""

from functools import cache

import numpy as np

from mbrl_il.data import Transitions
from mbrl_il.identification.held_out import Lags, Sample, by_block
from mbrl_il.identification.memory import FINE, NOTABLE, Evidence
from mbrl_il.problem import Problem
from mbrl_il.window import Window

_LONGEST, _MOST_PAIRS = 4, 500_000  # of a window, and of a table with one
_ROWS = 6000
_SHRINKAGE = 2.0  # in rows
_BETTER = 1.05  # a factor on a held-out error


class Counted(Evidence):
    """From the counts of a finite problem, which have no misfit to be mistaken for memory.

    What followed the same window in the other half is shrunk toward what followed the same pair.
    """

    def __init__(self, rows: Transitions, problem: Problem) -> None:
        self.problem, self.sample = problem, Sample(rows, _ROWS)
        index, ages, sampled = self.sample.index, self.sample.ages, self.sample.of(rows)
        numbers = problem.observations.index(rows.obs), problem.actions.index(rows.action)
        self._past = [
            [
                np.where(ages >= lag, 1 + series[index - np.minimum(lag, ages)], 0)
                for lag in range(_LONGEST + 1)
            ]
            for series in (each.numpy(force=True) for each in numbers)
        ]
        reached = 2 * problem.observations.index(sampled.next_obs) + sampled.terminated
        self._outcome = reached.numpy(force=True)
        reward = sampled.reward.double().numpy(force=True)
        self._reward = reward / (reward.std() or 1)
        self._windows = [
            Lags(),
            *(Lags(seen, k) for k in range(1, _LONGEST + 1) for seen in (0, k)),
        ]
        self._errors = cache(self._score)

    def lacks(self, lags: Lags) -> bool:
        own = Lags(*(min(count, _LONGEST) for count in lags))
        if self._errors(own).mean() < FINE:
            return False
        longer = (each for each in self._windows if any(np.greater(each, own)))
        return any(self._improvement(own, each) > _BETTER for each in longer)

    def shortest(self) -> Lags:
        best, problem = Lags(), self.problem
        for lags in self._windows[1:]:
            window = Window(problem.observations, problem.actions, *lags)
            fits = problem.through(window).pairs <= _MOST_PAIRS
            best = lags if fits and self._improvement(best, lags) > _BETTER else best
        return best

    def _improvement(self, before: Lags, after: Lags) -> float:
        """A plain mean, less three standard errors: a geometric one rewards false certainty."""
        old, new = self._errors(before), self._errors(after)
        fall = (old - new).mean(1) - 3 * (old - new).std(1, ddof=1) / old.shape[1] ** 0.5
        return 1 + float((fall / (new.mean(1) + NOTABLE)).max())

    def _score(self, lags: Lags) -> np.ndarray:
        """The log loss of the outcome, and the squared error of the reward: [2, blocks]."""
        pair = _numbered(self._past[0][0], self._past[1][0])
        past = (
            column for kind, n in zip(self._past, lags, strict=True) for column in kind[1 : n + 1]
        )
        window, errors = _numbered(pair, *past), []
        for half in self.sample.halves:
            counts, hits, rewards = self._totals(pair, half)
            chance, reward = hits / counts.clip(min=1), rewards / counts.clip(min=1)
            if any(lags):
                counts, hits, rewards = self._totals(window, half)
                chance = (hits + _SHRINKAGE * chance) / (counts + _SHRINKAGE)
                reward = (rewards + _SHRINKAGE * reward) / (counts + _SHRINKAGE)
            # What the other half never showed says nothing for or against a window.
            surprise = -np.log(np.where(chance > 0, chance, 1))
            errors.append([surprise, (chance > 0) * (reward - self._reward[~half]) ** 2])
        return by_block(np.array([self.sample.joined(e) for e in zip(*errors, strict=True)]))

    def _totals(self, context: np.ndarray, half: np.ndarray) -> list[np.ndarray]:
        """For each held-out row: the rows of `half` with its context, those that also had its
        outcome, and their rewards.
        """
        keys = (
            (context, half),
            (_numbered(context, self._outcome), half),
            (context, half * self._reward),
        )
        return [np.bincount(key, weights)[key[~half]] for key, weights in keys]


def _numbered(*columns: np.ndarray) -> np.ndarray:
    """The same small number for rows that are alike in all of `columns`."""
    numbers = columns[0]
    for column in columns[1:]:
        numbers = np.unique(numbers * (column.max() + 1) + column, return_inverse=True)[1]
    return numbers
