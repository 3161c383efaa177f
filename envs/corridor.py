"""A corridor crossed with a clock that does not matter."""

import gymnasium as gym
import numpy as np

from mbrl_il.tabular import FiniteMDP

GAMMA = 0.9  # with the default sizes, J* = 4.079
_SUCCESS, _COST_OF_RIGHT, _TIME_LIMIT = 0.8, 0.02, 50


def corridor_mdp(cells: int = 5, phases: int = 8) -> FiniteMDP:
    """State `cell * phases + phase`; actions left and right. The last cell pays 1 a step.

    A move that fails goes the other way. The clock is easier to predict than the cell, so a small
    model that maximises the likelihood spends itself on the clock.
    """
    cell = np.arange(cells)
    left, right = (np.eye(cells)[(cell + move).clip(0, cells - 1)] for move in (-1, 1))
    moves = [_SUCCESS * to + (1 - _SUCCESS) * away for to, away in ((left, right), (right, left))]
    tick = np.roll(np.eye(phases), 1, axis=1)
    transitions = np.stack([np.kron(move, tick) for move in moves], axis=1)
    rewards = (cell == cells - 1).repeat(phases)[:, None] - np.array([0, _COST_OF_RIGHT])
    return FiniteMDP(transitions, rewards, GAMMA, start=(cell == 0).repeat(phases) / phases)


def corridor(cells: int = 5, phases: int = 8) -> gym.Env:
    """`corridor_mdp` as an env."""
    return corridor_mdp(cells, phases).to_env(_TIME_LIMIT)
