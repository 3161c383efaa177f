"""Transition noise of a stated size, for finite MDPs."""

import numpy as np

from mbrl_il.errors import InputError
from mbrl_il.tabular import FiniteMDP, OutcomeTable

_TRIED = 8  # states considered as each pair's false successor


def with_transition_noise(mdp: FiniteMDP, epsilon: float, seed: int = 0) -> FiniteMDP:
    """A copy in which ‖P − P̂‖₁ is exactly `epsilon` for each pair, so that ε_P = `epsilon`.

    Each pair leaks probability to one random state, the same for every `epsilon`. Entering a
    terminal state ends the episode and pays what it does elsewhere. Any other false step pays
    what the pair's true steps pay. The rows of terminal states are left alone.
    """
    if not 0 <= epsilon <= 2:
        raise InputError(f"transition_noise is an L1 distance, from 0 to 2, not {epsilon}.")
    table, pair, pairs = mdp.outcomes, mdp.outcomes.pair, np.arange(mdp.rewards.size)
    terminal = np.bincount(table.next_state, table.terminated, mdp.states) > 0
    terminal &= mdp.start == 0
    live = ~terminal[pairs // mdp.actions]

    first = np.random.default_rng(seed).integers(mdp.states, size=(len(pairs), 1))
    tried = (first + np.arange(_TRIED)) % mdp.states
    direct = mdp.transitions[pairs.repeat(_TRIED), tried.ravel()].reshape(tried.shape)
    overlap: np.ndarray = np.where(terminal[tried], mdp.ends.reshape(-1, 1), direct)
    target, room = tried[pairs, overlap.argmin(1)], 2 * (1 - overlap.min(1))
    if (short := live & (room < epsilon - 1e-12)).any():
        state, action = divmod(int(short.argmax()), mdp.actions)
        raise InputError(
            f"State {state}, action {action} has room for a transition_noise of "
            f"{room[short.argmax()]:.3g}, not {epsilon}."
        )
    leak = live * np.minimum(epsilon / room.clip(min=1e-300), 1)

    ending, going_on = (table.prob * live[pair] * f for f in (table.terminated, ~table.terminated))
    end_reward = _mean_reward(table, table.next_state, ending, mdp.states)
    step_reward = _mean_reward(table, pair, going_on, len(pairs))
    reward = np.where(terminal[target], end_reward[target], step_reward)
    kept = table.prob * (1 - leak[pair]), table.next_state, table.reward, table.terminated
    added = leak, target, reward, terminal[target]
    columns = (np.insert(a, table.offsets[1:], b) for a, b in zip(kept, added, strict=True))
    offsets = table.offsets + np.arange(len(table.offsets))
    noisy = OutcomeTable(mdp.states, mdp.actions, offsets, *columns)
    return FiniteMDP.from_outcomes(noisy, mdp.gamma, mdp.start)


def _mean_reward(table: OutcomeTable, group: np.ndarray, mass: np.ndarray, size: int) -> np.ndarray:
    """Of each group's entries; the mean over all entries for a group that has none."""
    total, overall = np.bincount(group, mass, size), mass @ table.reward / (mass.sum() or 1)
    sums = np.bincount(group, mass * table.reward, size)
    return np.divide(sums, total, out=np.full(size, overall), where=total > 0)
