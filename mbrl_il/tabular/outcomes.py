"""The outcomes of every state and action, in flat arrays, and the checks that they must pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from mbrl_il.errors import InputError

SUM_TOLERANCE = 2e-6  # admits probabilities that were rounded to float32


@dataclass(frozen=True)
class OutcomeTable:
    """Pair `state * actions + action` has the entries `offsets[pair]` to `offsets[pair + 1]`.

    A next state may repeat within a pair, with another reward or termination.
    """

    states: int
    actions: int
    offsets: np.ndarray
    prob: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray

    @property
    def pair(self) -> np.ndarray:
        """The pair of each entry."""
        return np.repeat(np.arange(self.states * self.actions), np.diff(self.offsets))

    def expect(self, per_entry: np.ndarray) -> np.ndarray:
        """The expectation of one number an entry: [S, A]."""
        sums = np.add.reduceat(self.prob * per_entry, self.offsets[:-1])
        return sums.reshape(self.states, self.actions)

    def checked(self, tolerance: float = SUM_TOLERANCE) -> "OutcomeTable":
        """A valid copy: each pair sums to 1 in float64, and has no entry of probability 0."""
        prob, reward, next_state = self.prob, self.reward, self.next_state
        self._refuse(~(prob >= 0), "the probability {}, which is negative or NaN", prob)
        self._refuse(~np.isfinite(reward), "the reward {}, which is not finite", reward)
        outside = (next_state < 0) | (next_state >= self.states)
        self._refuse(outside, f"next state {{}}, outside 0 to {self.states - 1}", next_state)
        pair, pairs = self.pair, self.states * self.actions
        sums = np.bincount(pair, prob, pairs)
        if (wrong := np.flatnonzero(np.abs(sums - 1) > tolerance)).size:
            raise InputError(
                f"The probabilities of {self._name(wrong[0])} sum to {sums[wrong[0]]:.9g}, not 1."
            )
        kept = prob > 0
        offsets = np.concatenate([[0], np.cumsum(kept)])[self.offsets]
        columns = prob / sums[pair], next_state, reward, self.terminated
        return OutcomeTable(self.states, self.actions, offsets, *(c[kept] for c in columns))

    def _refuse(self, bad: np.ndarray, message: str, column: np.ndarray) -> None:
        if bad.any():
            entry = bad.argmax()
            where = self._name(self.pair[entry])
            raise InputError(f"An outcome of {where} has {message.format(column[entry])}.")

    def _name(self, pair: int) -> str:
        return "state {}, action {}".format(*divmod(int(pair), self.actions))


def outcomes_of_arrays(transitions: Any, rewards: Any, terminated: Any) -> OutcomeTable:
    """Read the array forms that `FiniteMDP` documents."""
    matrix = _matrix("transitions", transitions)
    pairs, states = matrix.shape
    if not pairs or not states or pairs % states:
        raise InputError(f"transitions has shape {matrix.shape}; expected (S * A, S) or (S, A, S).")
    actions = pairs // states
    pair, next_state = np.repeat(np.arange(pairs), np.diff(matrix.indptr)), matrix.indices

    def per_entry(name: str, given: Any, short_shape: tuple[int, ...], index: np.ndarray) -> Any:
        if not _is_sparse(given):
            given = numbers(name, given)
            if given.shape == short_shape:
                return given.ravel()[index]
            if given.shape != (states, actions, states):
                raise InputError(
                    f"{name} has shape {given.shape}; "
                    f"expected {short_shape} or {(states, actions, states)}."
                )
        full = _matrix(name, given)
        if full.shape != matrix.shape:
            raise InputError(f"{name} has shape {full.shape}; expected {matrix.shape}.")
        return full[pair, next_state]

    reward = per_entry("rewards", rewards, (states, actions), pair)
    ends = np.zeros(states) if terminated is None else terminated
    ended = per_entry("terminated", ends, (states,), next_state)
    if not ((ended == 0) | (ended == 1)).all():
        raise InputError("terminated must hold only True and False.")
    return OutcomeTable(states, actions, matrix.indptr, matrix.data, next_state, reward, ended > 0)


def numbers(name: str, given: Any) -> np.ndarray:
    """`given` as a float64 array."""
    try:
        return np.asarray(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None


def _is_sparse(given: Any) -> bool:
    listed = isinstance(given, list | tuple) and len(given) > 0
    return all(map(sparse.issparse, given if listed else [given]))


def _matrix(name: str, given: Any) -> sparse.csr_array:
    """[S * A, S], from that, from [S, A, S], or from one sparse [S, S] matrix for each action."""
    if sparse.issparse(given):
        return sparse.csr_array(given, dtype=float)
    if _is_sparse(given):
        states = given[0].shape[0]
        if (shapes := {part.shape for part in given}) != {(states, states)}:
            raise InputError(f"{name} lists matrices of shapes {shapes}; each must be (S, S).")
        by_action = sparse.csr_array(sparse.vstack(given), dtype=float)
        return by_action[np.arange(by_action.shape[0]).reshape(-1, states).T.ravel()]
    dense = numbers(name, given)
    if dense.ndim != 3 or dense.shape[0] != dense.shape[2] or not dense.size:
        raise InputError(f"{name} has shape {dense.shape}; expected (S, A, S).")
    return sparse.csr_array(dense.reshape(-1, dense.shape[2]))
