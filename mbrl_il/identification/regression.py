"""Sparse polynomial regression, judged on held-out rows.

Terms are added one at a time by orthogonal forward regression, as in NARMAX identification. As in
MARS, a new term is a variable times a term that is already there, so that high powers are reached
without listing them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mbrl_il.identification.held_out import by_block

_MOST_TERMS = 24
_EXACT = 1e-5  # a share of the variance that is not worth explaining
_ROUNDING = 1e-4  # of a squared length, in float32
_LIMIT = 5.0  # deviations, beyond which a power would run away
_PRODUCTS = 2048  # that are tried from the start, which bounds the cost on wide systems


@dataclass(frozen=True)
class Fit:
    """A polynomial. Its rows are the training rows, and then the held-out ones."""

    terms: list[tuple[int, ...]]  # the variables that each multiplies
    columns: list[np.ndarray]  # each term's values
    target: np.ndarray
    errors: np.ndarray  # squared, of each held-out row

    def worth(self, group_of: Callable[[int], Any]) -> dict[Any, float]:
        """What the held-out error rises by without each group of variables, less two standard
        errors. A group that may be idle is left out.

        The other terms are refitted, since a later term can make an early one idle.
        """
        if not self.terms:
            return {}
        target, n = self.target, len(self.target) - len(self.errors)
        design = np.vstack([np.ones(len(target)), standardised(np.array(self.columns, float))])
        inverse = np.linalg.inv(design[:, :n] @ design[:, :n].T + 1e-7 * np.eye(len(design)))
        weights = [inverse @ (design[:, :n] @ target[:n])]
        groups: dict[Any, list[int]] = {}
        for place, term in enumerate(self.terms, 1):
            for group in dict.fromkeys(map(group_of, term)):
                groups.setdefault(group, []).append(place)
        for its in groups.values():
            change = inverse[:, its] @ np.linalg.solve(inverse[its][:, its], weights[0][its])
            weights.append(weights[0] - change)
        predicted = (np.array(weights) @ design[:, n:]).clip(target.min(), target.max())
        errors = (predicted - target[n:]) ** 2
        rises = by_block(errors[1:] - errors[0])
        least = rises.mean(1) - 2 * rises.std(1, ddof=1) / rises.shape[1] ** 0.5
        return {group: float(rise) for group, rise in zip(groups, least, strict=True) if rise > 0}


class Regression:
    """Fits any number of targets to the same standardised `variables` [V, n].

    Args:
        train: Marks the rows to fit on. The others are held out.
        mixed: Only this many variables, from the first, are multiplied with others.
        factors: Any of those may be multiplied from the start by these first few.
    """

    def __init__(self, variables: np.ndarray, train: np.ndarray, mixed: int, factors: int) -> None:
        self.order, self.n = np.argsort(~train, kind="stable"), int(train.sum())
        self.x = variables.take(self.order, axis=1).clip(-_LIMIT, _LIMIT)
        self.mixed, self.factors = mixed, min(factors, max(_PRODUCTS // mixed, 1))
        self._own = own = np.ascontiguousarray(self.x[:, : self.n])
        self._squared = own[:mixed] ** 2
        products = self._squared[: self.factors] @ self._squared.T
        self._sizes = np.r_[np.einsum("vn,vn->v", own, own), products.ravel()]
        self._sums = self._with_each(np.ones(self.n, own.dtype), own[: self.factors])

    def fit(self, target: np.ndarray, barred: Sequence[int] = ()) -> Fit:
        """`target` [n] is standardised. The held-out rows decide how many terms are kept.

        The variables in `barred`, which must not be mixed ones, are not used.
        """
        n, singles, mixed, target = self.n, len(self.x), self.mixed, target[self.order]
        names: list[tuple[int, ...]]
        parents, names = self._own[: self.factors], [(v,) for v in range(self.factors)]
        residual, basis = target - target[:n].mean(), np.full((1, len(target)), n**-0.5, "f")
        # Each candidate's squared length outside the basis, and its product with the residual.
        left, rounding = self._sizes - self._sums**2 / n, _ROUNDING * (self._sizes + 1)
        left[list(barred)] = np.inf
        along = self._with_each(residual[:n], parents)
        # A product must earn more than a single variable, since there are more of them to try.
        price = 2 * np.log([singles + 1, singles + (self.factors + _MOST_TERMS) * mixed]) / n
        terms: list[tuple[int, ...]] = []
        residuals, columns = [residual], []
        while len(terms) < min(_MOST_TERMS, n // 3):
            unexplained, gains = residual[:n] @ residual[:n], along**2 / np.maximum(left, rounding)
            gains[singles:] -= (price[1] - price[0]) * unexplained
            best = int(gains.argmax())
            if gains[best] <= max(price[0] * unexplained, _EXACT * n):
                break
            parent, variable = divmod(best - singles, mixed)
            term = (best,) if best < singles else (*names[parent], variable)
            column = self.x[list(term)].prod(0)
            new = column - (basis[:, :n] @ column[:n]) @ basis
            new /= np.linalg.norm(new[:n])
            weight, shared = new[:n] @ residual[:n], self._with_each(new[:n], parents)
            residual, basis = residual - weight * new, np.vstack([basis, new])
            left, along = left - shared**2, along - weight * shared
            if term not in names:
                own = column[:n]
                products = (np.vstack([residual[:n], basis[:, :n]]) * own) @ self._own[:mixed].T
                sizes = self._squared @ own**2
                left = np.append(left, sizes - (products[1:] ** 2).sum(0))
                rounding, along = (
                    np.append(rounding, _ROUNDING * (sizes + 1)),
                    np.append(along, products[0]),
                )
                parents, names = np.vstack([parents, own]), [*names, term]
            residuals.append(residual)
            terms.append(term)
            columns.append(column)
        held_out = target[n:]
        predicted = (held_out - np.array(residuals)[:, n:]).clip(target.min(), target.max())
        errors = (predicted - held_out) ** 2
        kept = int(errors.sum(1).argmin())
        return Fit(terms[:kept], columns[:kept], target, errors[kept])

    def _with_each(self, vector: np.ndarray, parents: np.ndarray) -> np.ndarray:
        """The product of `vector` with each candidate: the variables, then each parent's."""
        products = (parents * vector) @ self._own[: self.mixed].T
        return np.concatenate([self._own @ vector, products.ravel()])


def standardised(rows: np.ndarray) -> np.ndarray:
    """Each row with mean 0 and deviation 1, or all 0 where the only change is rounding."""
    return (rows - rows.mean(-1, keepdims=True)) * gain(rows)


def gain(rows: np.ndarray) -> np.ndarray:
    """What `standardised` multiplies each row by."""
    deviation, size = rows.std(-1, keepdims=True), np.abs(rows.mean(-1, keepdims=True))
    return 1 / np.where(deviation > 2e-7 * size, deviation, np.inf)
