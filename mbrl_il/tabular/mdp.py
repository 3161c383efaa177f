"""A finite MDP, stored sparsely."""

from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from scipy import sparse

from mbrl_il.errors import InputError
from mbrl_il.tabular.solver import Solution, Solver, discounted_sum
from mbrl_il.tabular.tables import (
    SUM_TOLERANCE,
    OutcomeTable,
    TableEnv,
    read_table,
    require_exact_table,
)

if TYPE_CHECKING:
    from mbrl_il.core import Model
    from mbrl_il.problem import Problem

_TOLERANCE = 1e-12  # of `optimal_policy`, as a share of the largest reward
_NEGLIGIBLE = 1e-9  # the discount at which an episode is cut


class FiniteMDP:
    """States 0 to S - 1 and actions 0 to A - 1.

    A terminal transition enters an absorbing state of value 0, which has no number. A policy is
    an action for each state [S], or probabilities [S, A].

    Args:
        transitions: Probabilities: an array [S, A, S], a sparse matrix [S * A, S] whose row
            `s * A + a` belongs to (s, a), or a list of A sparse matrices [S, S].
        rewards: [S, A], or one for each transition, in any form that `transitions` takes.
        gamma: The discount, at least 0 and below 1.
        start: The start distribution [S], or one state. By default uniform.
        terminated: [S], true for the states whose entry ends the episode; or one flag for each
            transition.

    Attributes:
        transitions: Sparse [S * A, S], without the terminal transitions.
        ends: [S, A], the probability of a terminal transition, which each row above lacks.
        rewards: [S, A], expected.
        outcomes: Every transition, with its own reward and termination.
    """

    states: int
    actions: int
    gamma: float
    start: np.ndarray
    transitions: sparse.csr_array
    ends: np.ndarray
    rewards: np.ndarray
    outcomes: OutcomeTable

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        gamma: float = 0.99,
        start: Any = None,
        terminated: Any = None,
    ) -> None:
        self._adopt(_outcomes_of_arrays(transitions, rewards, terminated).checked(), gamma, start)

    @classmethod
    def from_outcomes(cls, outcomes: OutcomeTable, gamma: float, start: Any = None) -> "FiniteMDP":
        """From a list of outcomes, in which one (s, a, s′) may carry several rewards."""
        return cls.__new__(cls)._adopt(outcomes.checked(), gamma, start)

    @classmethod
    def from_env(
        cls, env: gym.Env | str, gamma: float = 0.99, *, start: Any = None, trust: bool = False
    ) -> "FiniteMDP":
        """From the table `env.unwrapped.P` and `initial_state_distrib`. It takes no step.

        Raises `NoTableError` if there is no table, or if a wrapper, a subclass or an option may
        make the env depart from it. `trust=True` vouches for all its wrappers and subclasses.
        """
        outcomes, start = read_table(env, start, trust)
        return cls.from_outcomes(outcomes, gamma, start)

    @classmethod
    def from_known_env(cls, env: gym.Env, gamma: float = 0.99, *, start: Any = None) -> "FiniteMDP":
        """`from_env` for when the user has not asked for a table to be read.

        The env must be a toy-text one or a `to_env`, or have `metadata["exact_table"]`.
        """
        require_exact_table(env)
        return cls.from_env(env, gamma, start=start)

    @classmethod
    def from_model(cls, model: "Model", problem: "Problem", start: Any = None) -> "FiniteMDP":
        """From a model's prediction for every pair, numbered by `Codec.index`."""
        from mbrl_il.tabular.tabulate import tabulate  # the rest of this class needs no torch

        return cls.__new__(cls)._adopt(tabulate(model, problem), problem.gamma, start)

    def to_env(self, max_episode_steps: int | None = None) -> gym.Env:
        """A Gymnasium env that samples this MDP, with the attributes of the toy-text envs."""
        env = TableEnv(self.outcomes, self.start)
        return gym.wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env

    def with_actions(self, actions: np.ndarray) -> "FiniteMDP":
        """The MDP in which action a in state s does what `actions[s, a]` does in this one."""
        table, pairs = self.outcomes, actions + self.actions * np.arange(self.states)[:, None]
        first, sizes = table.offsets[pairs.ravel()], np.diff(table.offsets)[pairs.ravel()]
        offsets = np.concatenate([[0], sizes.cumsum()])
        entries = np.repeat(first - offsets[:-1], sizes) + np.arange(offsets[-1])
        columns = table.prob, table.next_state, table.reward, table.terminated
        copied = OutcomeTable(self.states, self.actions, offsets, *(c[entries] for c in columns))
        return self.__new__(type(self))._adopt(copied, self.gamma, self.start)

    def __repr__(self) -> str:
        return f"FiniteMDP(states={self.states}, actions={self.actions}, gamma={self.gamma})"

    @property
    def horizon(self) -> float:
        """H = 1 / (1 - γ)."""
        return 1 / (1 - self.gamma)

    def backup(self, values: np.ndarray) -> np.ndarray:
        """r + γP·V: [S, A]."""
        return self.rewards + self.gamma * (self.transitions @ values).reshape(self.rewards.shape)

    def values(self, policy: Any) -> np.ndarray:
        """V^π: [S]."""
        table = self.policy_table(policy)
        return discounted_sum(self.chain(table), self.gamma, (table * self.rewards).sum(1))

    def expected_return(self, policy: Any) -> float:
        """J(π), the discounted return from the start distribution."""
        return float(self.start @ self.values(policy))

    def occupancy(self, policy: Any) -> np.ndarray:
        """d = (1 - γ) Σ γᵗ Pr(sₜ, aₜ): [S, A]. The absorbing state holds what it lacks of 1."""
        table = self.policy_table(policy)
        visits = discounted_sum(self.chain(table).T, self.gamma, self.start)
        return (1 - self.gamma) * visits.clip(min=0)[:, None] * table

    def solve(self, tolerance: float = 1e-6, initial: np.ndarray | None = None) -> Solution:
        """Values and a policy that are both within `tolerance` of optimal, in every state.

        `initial` is a guess at the values, such as those of a similar MDP.
        """
        if not tolerance > 0:
            raise InputError(f"tolerance must be above 0, not {tolerance}.")
        values = np.zeros(self.states) if initial is None else self.state_values(initial)
        solver = Solver(self.transitions, self.rewards, self.gamma, ending=bool(self.ends.any()))
        return solver.solve(tolerance, values, self.start)

    def optimal_policy(self) -> np.ndarray:
        """Actions [S], to an accuracy that follows the size of the rewards."""
        return self.solve(_TOLERANCE * (np.abs(self.rewards).max() or 1)).policy

    def distance(self, other: "FiniteMDP") -> np.ndarray:
        """‖P - P̂‖₁ for each pair, the absorbing state included: [S * A]."""
        moves, ends = self.transitions - other.transitions, self.ends - other.ends
        return abs(moves).sum(1) + abs(ends).ravel()

    def policy_table(self, policy: Any) -> np.ndarray:
        """Either form of a policy, as probabilities [S, A]."""
        given = numbers("The policy", policy)
        if given.shape == self.rewards.shape:
            return _distributions("action probabilities of state {}", given)
        if given.shape != (self.states,):
            raise InputError(
                f"The policy has shape {given.shape}; "
                f"expected {(self.states,)} or {self.rewards.shape}."
            )
        table = given[:, None] == np.arange(self.actions)
        if not (legal := table.any(1)).all():
            raise InputError(
                f"The policy takes action {given[legal.argmin()]:g} in state {legal.argmin()}; "
                f"the actions are 0 to {self.actions - 1}."
            )
        return table.astype(float)

    def state_values(self, values: Any) -> np.ndarray:
        """`values` as a checked array [S]."""
        given = numbers("The values", values)
        if given.shape != (self.states,) or not np.isfinite(given).all():
            raise InputError(
                f"The values (shape {given.shape}) must be {self.states} finite numbers."
            )
        return given

    def chain(self, table: np.ndarray) -> sparse.csr_array:
        """The policy's state-to-state matrix [S, S]."""
        pairs = np.flatnonzero(table)
        offsets = np.searchsorted(pairs, np.arange(self.states + 1) * self.actions)
        choice = sparse.csr_array((table.ravel()[pairs], pairs, offsets), (self.states, table.size))
        return choice @ self.transitions

    def _adopt(self, outcomes: OutcomeTable, gamma: float, start: Any) -> "FiniteMDP":
        if not (isinstance(gamma, Real) and 0 <= gamma < 1):
            raise InputError(f"gamma must be at least 0 and below 1, not {gamma}.")
        self.outcomes, self.gamma = outcomes, float(gamma)
        self.states, self.actions = outcomes.states, outcomes.actions
        self.start = start_distribution(start, self.states)
        self.rewards = outcomes.expect(outcomes.reward)
        self.ends = outcomes.expect(outcomes.terminated)
        goes_on = outcomes.prob * ~outcomes.terminated
        indices = outcomes.next_state.astype(np.int32), outcomes.offsets.astype(np.int32)
        self.transitions = sparse.csr_array((goes_on, *indices), (self.rewards.size, self.states))
        self.transitions.sum_duplicates()
        self.transitions.eliminate_zeros()
        return self


def start_distribution(start: Any, states: int) -> np.ndarray:
    if start is None:
        return np.full(states, 1 / states)
    given = numbers("start", start)
    if given.ndim == 0:
        if not 0 <= given < states or given % 1:
            raise InputError(f"The start state {start} is not one of 0 to {states - 1}.")
        return (np.arange(states) == given).astype(float)
    if given.shape != (states,):
        raise InputError(f"start has shape {given.shape}; expected {(states,)}.")
    return _distributions("start probabilities", given[None])[0]


def _distributions(name: str, rows: np.ndarray) -> np.ndarray:
    """Checked, and normalised in float64."""
    sums = rows.sum(1)
    if not (rows.min() >= 0 and np.abs(sums - 1).max() <= SUM_TOLERANCE):
        row = ((rows >= 0).all(1) & (np.abs(sums - 1) <= SUM_TOLERANCE)).argmin()
        raise InputError(
            f"The {name.format(row)} must be at least 0 and sum to 1; "
            f"the least is {rows[row].min():.9g} and the sum is {sums[row]:.9g}."
        )
    return rows / sums[:, None]


def _outcomes_of_arrays(transitions: Any, rewards: Any, terminated: Any) -> OutcomeTable:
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


def resampled(mdp: FiniteMDP, samples: int, rng: np.random.Generator) -> FiniteMDP:
    """The frequencies of `samples` draws from each pair. The time does not grow with `samples`."""
    table = mdp.outcomes
    counts, sizes = np.empty(len(table.prob)), np.diff(table.offsets)
    for size in np.unique(sizes):
        entries = table.offsets[:-1][sizes == size, None] + np.arange(size)
        counts[entries] = rng.multinomial(samples, table.prob[entries])
    return FiniteMDP.from_outcomes(replace(table, prob=counts / samples), mdp.gamma, mdp.start)


def sample_returns(mdp: FiniteMDP, policy: Any, episodes: int, seed: int = 0) -> np.ndarray:
    """The discounted returns of `episodes` episodes, each followed until γᵗ is below 1e-9."""
    rng, table = np.random.default_rng(seed), mdp.outcomes
    # Each state's entries, weighted by the policy, fill one unit of this scale.
    ladder = np.cumsum(table.prob * mdp.policy_table(policy).ravel()[table.pair])
    returns, running, discount = np.zeros(episodes), np.arange(episodes), 1.0
    state = rng.choice(mdp.states, episodes, p=mdp.start)
    while len(running) and discount >= _NEGLIGIBLE:
        first, end = table.offsets[state * mdp.actions], table.offsets[(state + 1) * mdp.actions]
        entry = ladder.searchsorted(state + rng.random(len(state)), "right").clip(first, end - 1)
        returns[running] += discount * table.reward[entry]
        goes_on = ~table.terminated[entry]
        running, state = running[goes_on], table.next_state[entry[goes_on]]
        discount *= mdp.gamma
    return returns
