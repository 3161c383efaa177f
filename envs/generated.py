"""Finite problems of any size, each fixed by a seed."""

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from scipy import sparse

from mbrl_il import FiniteMDP


def lake(size: int, frozen: float = 0.97, seed: int = 0) -> gym.Env:
    """A slippery FrozenLake of `size` by `size` cells, with a path to the goal."""
    rows = generate_random_map(size, frozen, seed)
    return gym.make("FrozenLake-v1", desc=rows, max_episode_steps=25 * size)


def random_mdp(
    states: int,
    actions: int,
    successors: int,
    gamma: float = 0.99,
    *,
    terminal_share: float = 0.0,
    seed: int = 0,
) -> FiniteMDP:
    """Uniform successors, Dirichlet probabilities, and rewards uniform between -1 and 1."""
    rng, pairs = np.random.default_rng(seed), states * actions
    prob = rng.dirichlet(np.ones(successors), pairs).ravel()
    layout = rng.integers(states, size=len(prob)), np.arange(pairs + 1) * successors
    transitions = sparse.csr_array((prob, *layout), (pairs, states))
    rewards = rng.uniform(-1, 1, (states, actions))
    return FiniteMDP(transitions, rewards, gamma, terminated=rng.random(states) < terminal_share)
