"""Whether the past predicts what the present does not, and how much of it is needed."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from functools import cache, partial

import numpy as np

from mbrl_il.identification.dependence import OUTCOME, Dependence
from mbrl_il.identification.held_out import Lags, improvement
from mbrl_il.randomness import Rng

LONGEST = 16  # steps, of a window that is chosen by itself
_ROWS_PER_STEP = 25  # of past observations, since few rows favour a long window by chance
_ROWS_PER_COLUMN = 10  # with fewer, a fit to the present can miss even a linear law
_FEW_COLUMNS = 8  # of the observation and the action
_LEAST_IN_NOISE = 4
_LADDER = (1, 2, 3, 4, 6, 8, 12, LONGEST)
# Shares of a target's variance: one that is worth a window, and one that is worth a longer one.
NOTABLE, FINE = 0.01, 0.001
_ALIKE, BETTER, _FAR_BETTER = 1.1, 1.25, 3.0  # factors on a held-out error
_MOST_NETWORKS = 2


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

    def telling(self, columns: list[int], most: int) -> list[int]:
        """Of the `columns` of the observation, at `most` so many whose past tells the most."""
        return columns

    def delays(self) -> dict[int, int]:
        """For each column of the action that shows late in the observations, by how many steps."""
        return {}


class Regressed(Evidence):
    """From regressions. A fit to the present that is merely poor errs alike in successive steps,
    so the past helps it too. The past must therefore beat a polynomial and a network, and either
    also the run's own model on the rows that it was trained on, or all three by far on new rows.

    Args:
        model_errors: Gives `Dependence.model_errors` of that model.
        new_errors: Gives those of the model before it, on rows that it had not seen.
        skipped: Columns that are no evidence, however hard they are to predict.
    """

    def __init__(
        self,
        dependence: Dependence,
        model_errors: Callable[[], np.ndarray],
        new_errors: Callable[[], np.ndarray] | None,
        rng: Rng,
        skipped: Collection[int] = (),
    ) -> None:
        self.dependence, self._model_errors = dependence, cache(model_errors)
        self._new_errors = cache(new_errors) if new_errors else None
        predicted = enumerate(dependence.columns[: dependence.predicted])
        self.targets = [target for target, column in predicted if column not in skipped]
        self._network_errors = cache(partial(dependence.network_errors, rng=rng))

    def lacks(self, lags: Lags, floor: float = NOTABLE) -> bool:
        rows, problem = self.dependence.rows, self.dependence.problem
        varying = int((rows.obs != rows.obs[0]).any(0).sum()) + problem.actions.width
        if len(rows) < _ROWS_PER_COLUMN * varying:
            return False
        # Among many channels the past helps some one by chance, and a window dilutes all the rest.
        strictness = max(varying / _FEW_COLUMNS, 1) ** 0.5
        better, far_better = BETTER**strictness, _FAR_BETTER**strictness
        suspects = []
        for target in self.targets:
            own, model = self._errors(target, lags), self._model_errors()[target]
            # Most searches of the past can be spared, since not even a perfect fit would do.
            least = better if improvement(model, 0, floor) > better else far_better
            if improvement(own, 0, floor) > least:
                best = self._errors(target, self.dependence.deepest)
                needed = better if improvement(model, best, floor) > better else far_better
                factor = improvement(own, best, floor)
                if factor > needed and (needed == better or not self._rivals(target, best, floor)):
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
        if not (targets := self._helped(Lags())):
            return Lags()

        def errors(seen: int, taken: int) -> np.ndarray:
            return np.array([self._errors(target, Lags(seen, taken)) for target in targets])

        seen = 0
        if self._helped(Lags(0, self.dependence.deepest.actions)):
            # Each further observation averages out only a little noise, so no proof is asked.
            counts = [n for n in _LADDER if n * _ROWS_PER_STEP <= len(self.dependence.rows)]
            scores = np.array([np.log(errors(n, LONGEST) + FINE).mean() for n in counts])
            seen = counts[int(np.argmax(scores <= scores.min() + np.log(_ALIKE)))]
            # Nor can few rows show all that averaging is worth, where there is noise to average.
            noisy = scores.min() > np.log(NOTABLE)
            seen = max(seen, _LEAST_IN_NOISE) if noisy else seen
        # A state follows from past observations only with the actions between them.
        for taken in range(seen, LONGEST):
            pairs = zip(errors(seen, taken), errors(seen, LONGEST), strict=True)
            if all(improvement(*pair, FINE) <= BETTER for pair in pairs):
                return Lags(seen, taken)
        return Lags(seen, LONGEST)

    def prefers(self, longer: Lags, held: Lags) -> bool:
        if not held.observations:  # the first past observation needs the full case
            return self.lacks(held, NOTABLE if longer.observations else FINE)
        pairs = ((self._errors(t, held), self._errors(t, longer)) for t in self.targets)
        notable = any(improvement(*pair, NOTABLE) > _ALIKE for pair in pairs)
        return notable or self.lacks(held, FINE)

    def hints(self) -> bool:
        return bool(self._helped(Lags()))

    def telling(self, columns: list[int], most: int) -> list[int]:
        dependence, worth = self.dependence, Counter[int]()
        for target in self._helped(Lags()):
            worth[dependence.columns[target]] += 1  # its own past carries its trend
            for shares in dependence.finding(target, dependence.deepest).worth(lambda each: each):
                worth.update({v.column: shares[v] for v in shares if v.lag and not v.acts})
        return sorted(sorted(columns, key=lambda column: -worth[column])[:most])

    def delays(self) -> dict[int, int]:
        dependence = self.dependence
        worth = np.zeros((2, dependence.problem.actions.width, dependence.deepest.actions + 1))
        helped = self._helped(Lags())
        for target in (t for t in self.targets if dependence.columns[t] != OUTCOME):
            found = dependence.finding(target, dependence.deepest if target in helped else Lags())
            for half, shares in zip(worth, found.worth(lambda variable: variable), strict=True):
                for variable in (each for each in shares if each.acts):
                    half[variable.column, variable.lag] += shares[variable]
        first = (worth > np.maximum(worth.max(-1, keepdims=True) / 4, FINE)).argmax(-1)
        return {column: int(a) for column, (a, b) in enumerate(first.T) if a and a == b}

    def _rivals(self, target: int, best: np.ndarray, floor: float) -> bool:
        """Whether the run's model, on new rows, is not far behind the errors `best`."""
        if not (self._new_errors and len(new := self._new_errors()[target])):
            return False
        return np.log(new + floor).mean() - np.log(best + floor).mean() < np.log(_FAR_BETTER)

    def _helped(self, lags: Lags) -> list[int]:
        """The targets that a polynomial predicts better with more past."""
        return [
            target
            for target in self.targets
            if improvement(errors := self._errors(target, lags), 0, NOTABLE) > BETTER
            and improvement(errors, self._errors(target, self.dependence.deepest), NOTABLE) > BETTER
        ]

    def _errors(self, target: int, lags: Lags) -> np.ndarray:
        return self.dependence.finding(target, lags).errors
