"""Whether the past predicts what the present does not, and how much of it is needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import cache, partial

import numpy as np

from mbrl_il.data import Transitions
from mbrl_il.identification.dependence import OUTCOME, Dependence
from mbrl_il.identification.held_out import Lags, Sample, by_block, improvement
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.window import Window

LONGEST = 16  # steps, of a window that is chosen by itself
MOST_PAIRS = 500_000  # of a table with a window
_ROWS_PER_STEP = 25  # of past observations, since few rows favour a long window by chance
_LEAST_IN_NOISE = 4
_LADDER = (1, 2, 3, 4, 6, 8, 12, LONGEST)
# Shares of a target's variance: one that is worth a window, and one that is worth a longer one.
_NOTABLE, _FINE = 0.01, 0.001
_ALIKE, _BETTER, _FAR_BETTER = 1.1, 1.25, 3.0  # factors on a held-out error
_MOST_NETWORKS = 2
_COUNTED_ROWS, _SHRINKAGE, _COUNTED_BETTER = 6000, 2.0, 1.05


class Evidence(ABC):
    """What a run's rows say of the past."""

    @abstractmethod
    def lacks(self, lags: Lags) -> bool:
        """Whether a longer past predicts clearly better."""

    def prefers(self, longer: Lags, held: Lags) -> bool:
        """Whether a run that has memory should learn again with more."""
        return self.lacks(held)

    @abstractmethod
    def shortest(self) -> Lags:
        """The shortest window that predicts as well as any that can be had."""

    def hints(self) -> bool:
        """Whether the past helps at all, which is less than `lacks` asks."""
        return self.lacks(Lags())

    def delays(self) -> dict[int, int]:
        """For each column of the action that shows late in the observations, by how many steps."""
        return {}


class Regressed(Evidence):
    """From regressions. A fit to the present that is merely poor errs alike in successive steps,
    so the past helps it too. The past must therefore beat a polynomial and a network, and either
    by far, or also the run's own model on the rows that it was trained on.

    Args:
        ignored: Columns whose prediction does not matter.
        model_errors: Gives `Dependence.model_errors` of that model.
    """

    def __init__(
        self,
        dependence: Dependence,
        ignored: Collection[int],
        model_errors: Callable[[], np.ndarray],
        rng: Rng,
    ) -> None:
        self.dependence, self._model_errors = dependence, cache(model_errors)
        columns = dependence.columns[: dependence.predicted]
        self.targets = [target for target, column in enumerate(columns) if column not in ignored]
        self._network_errors = cache(partial(dependence.network_errors, rng=rng))

    def lacks(self, lags: Lags, floor: float = _NOTABLE) -> bool:
        suspects = []
        for target, factor in self._helped(lags, floor).items():
            best = self._errors(target, self.dependence.deepest)
            beats_model = improvement(self._model_errors()[target], best, floor) > _BETTER
            if factor > (needed := _BETTER if beats_model else _FAR_BETTER):
                suspects.append((factor / needed, target, needed))
        return any(
            improvement(
                self._network_errors(target, lags),
                self._errors(target, self.dependence.deepest),
                floor,
            )
            > needed
            for _, target, needed in sorted(suspects, reverse=True)[:_MOST_NETWORKS]
        )

    def shortest(self) -> Lags:
        if not (targets := self._helped(Lags(), _NOTABLE)):
            return Lags()

        def errors(seen: int, taken: int) -> np.ndarray:
            return np.array([self._errors(target, Lags(seen, taken)) for target in targets])

        seen = 0
        if self._helped(Lags(0, self.dependence.deepest.actions), _NOTABLE):
            # Each further observation averages out only a little noise, so no proof is asked.
            counts = [n for n in _LADDER if n * _ROWS_PER_STEP <= len(self.dependence.rows)]
            scores = np.array([np.log(errors(n, LONGEST) + _FINE).mean() for n in counts])
            seen = counts[int(np.argmax(scores <= scores.min() + np.log(_ALIKE)))]
            # Nor can few rows show all that averaging is worth, where there is noise to average.
            noisy = scores.min() > np.log(_NOTABLE)
            seen = max(seen, _LEAST_IN_NOISE) if noisy else seen
        # A state follows from past observations only with the actions between them.
        for taken in range(seen, LONGEST):
            pairs = zip(errors(seen, taken), errors(seen, LONGEST), strict=True)
            if all(improvement(*pair, _FINE) <= _BETTER for pair in pairs):
                return Lags(seen, taken)
        return Lags(seen, LONGEST)

    def prefers(self, longer: Lags, held: Lags) -> bool:
        if not held.observations:  # the first past observation needs the full case
            return self.lacks(held, _NOTABLE if longer.observations else _FINE)
        pairs = ((self._errors(t, held), self._errors(t, longer)) for t in self.targets)
        notable = any(improvement(*pair, _NOTABLE) > _ALIKE for pair in pairs)
        return notable or self.lacks(held, _FINE)

    def hints(self) -> bool:
        return bool(self._helped(Lags(), _NOTABLE))

    def delays(self) -> dict[int, int]:
        dependence = self.dependence
        worth = np.zeros((2, dependence.problem.actions.width, dependence.deepest.actions + 1))
        helped = self._helped(Lags(), _NOTABLE)
        for target in (t for t in self.targets if dependence.columns[t] != OUTCOME):
            found = dependence.finding(target, dependence.deepest if target in helped else Lags())
            for half, shares in zip(worth, found.worth(lambda variable: variable), strict=True):
                for variable in (each for each in shares if each.acts):
                    half[variable.column, variable.lag] += shares[variable]
        first = (worth > np.maximum(worth.max(-1, keepdims=True) / 4, _FINE)).argmax(-1)
        return {column: int(a) for column, (a, b) in enumerate(first.T) if a and a == b}

    def _helped(self, lags: Lags, floor: float) -> dict[int, float]:
        """The targets that a polynomial predicts better with more past, and by what factor."""
        factors = {
            target: improvement(errors, self._errors(target, self.dependence.deepest), floor)
            for target in self.targets
            if improvement(errors := self._errors(target, lags), 0 * errors, floor) > _BETTER
        }
        return {target: factor for target, factor in factors.items() if factor > _BETTER}

    def _errors(self, target: int, lags: Lags) -> np.ndarray:
        return self.dependence.finding(target, lags).errors


class Counted(Evidence):
    """From the counts of a finite problem, which have no misfit to be mistaken for memory.

    What followed the same window in the other half is shrunk toward what followed the same pair.
    """

    def __init__(self, rows: Transitions, problem: Problem) -> None:
        self.problem, self.sample = problem, Sample(rows, _COUNTED_ROWS)
        index, ages, sampled = self.sample.index, self.sample.ages, self.sample.of(rows)
        numbers = problem.observations.index(rows.obs), problem.actions.index(rows.action)
        self._past = [
            [
                np.where(ages >= lag, 1 + series[index - np.minimum(lag, ages)], 0)
                for lag in range(5)
            ]
            for series in (each.numpy(force=True) for each in numbers)
        ]
        reached = 2 * problem.observations.index(sampled.next_obs) + sampled.terminated
        self._outcome = reached.numpy(force=True)
        reward = sampled.reward.double().numpy(force=True)
        self._reward = reward / (reward.std() or 1)
        self._windows = [Lags(), *(Lags(seen, k) for k in range(1, 5) for seen in (0, k))]
        self._errors = cache(self._score)

    def lacks(self, lags: Lags) -> bool:
        own = Lags(*(min(count, 4) for count in lags))
        if self._errors(own).mean() < _FINE:
            return False
        longer = (each for each in self._windows if any(np.greater(each, own)))
        return any(self._improvement(own, each) > _COUNTED_BETTER for each in longer)

    def shortest(self) -> Lags:
        best, problem = Lags(), self.problem
        for lags in self._windows[1:]:
            window = Window(problem.observations, problem.actions, *lags)
            fits = problem.through(window).pairs <= MOST_PAIRS
            best = lags if fits and self._improvement(best, lags) > _COUNTED_BETTER else best
        return best

    def _improvement(self, before: Lags, after: Lags) -> float:
        """A plain mean, less three standard errors: a geometric one rewards false certainty."""
        old, new = self._errors(before), self._errors(after)
        fall = (old - new).mean(1) - 3 * (old - new).std(1, ddof=1) / old.shape[1] ** 0.5
        return 1 + float((fall / (new.mean(1) + _NOTABLE)).max())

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
