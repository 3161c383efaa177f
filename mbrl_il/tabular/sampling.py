"""Samples from a finite MDP, many at a time."""

from dataclasses import replace
from typing import Any

import numpy as np

from mbrl_il.tabular.mdp import FiniteMDP

_NEGLIGIBLE = 1e-9  # the discount at which an episode is cut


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
