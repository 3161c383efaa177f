"""The empirical MDP of a generative model's samples."""

from dataclasses import replace

import numpy as np

from mbrl_il.tabular.mdp import FiniteMDP


def resampled(mdp: FiniteMDP, samples: int, rng: np.random.Generator) -> FiniteMDP:
    """The frequencies of `samples` draws from each pair. The time does not grow with `samples`."""
    table = mdp.outcomes
    counts, sizes = np.empty(len(table.prob)), np.diff(table.offsets)
    for size in np.unique(sizes):
        entries = table.offsets[:-1][sizes == size, None] + np.arange(size)
        counts[entries] = rng.multinomial(samples, table.prob[entries])
    return FiniteMDP.from_outcomes(replace(table, prob=counts / samples), mdp.gamma, mdp.start)
