"""ν of Theorem C.1: the distribution that a round's exploratory samples came from."""

import numpy as np

from mbrl_il.core import Policy, Problem
from mbrl_il.tabular import FiniteMDP
from mbrl_il.trainer import Round

_DENSE_STATES = 128
# Larger tables follow an episode only so far. The theorem holds for any ν.
_MAX_STEPS, _MAX_PRODUCTS = 5000, 200_000_000
_STEPS_PER_CHECK = 50


def exploratory_distribution(
    round: Round, real: FiniteMDP, problem: Problem
) -> tuple[np.ndarray | None, float]:
    """ν [S, A], which is None if nothing was exploratory, and its share of the samples."""
    exploration, batch = round.exploration, round.batch
    if exploration is not None and exploration.share == 0:
        return None, 0.0
    if exploration is None or (exploration.policy is None and exploration.pairs is None):
        # Of logs, or a collector that does not describe itself, we know what it sampled.
        pairs = problem.pair_index(batch.obs, batch.action).numpy(force=True)
        return np.bincount(pairs, None, problem.pairs).reshape(real.states, -1) / len(pairs), 0.5
    if exploration.policy is None:
        assert exploration.pairs is not None
        weights = exploration.pairs.double().numpy(force=True)
    elif exploration.episode_limit is None:
        weights = real.occupancy(action_probabilities(exploration.policy, problem))
    else:
        table = action_probabilities(exploration.policy, problem)
        weights = episode_visits(real, table, exploration.episode_limit)
    return weights / weights.sum(), exploration.share


def action_probabilities(policy: Policy, problem: Problem) -> np.ndarray:
    """[S, A]."""
    table = policy.probabilities(problem.observations.all_rows(), problem.actions).double()
    return (table / table.sum(1, keepdim=True)).numpy(force=True)


def episode_visits(real: FiniteMDP, table: np.ndarray, limit: int) -> np.ndarray:
    """The expected visits to each pair in an episode of at most `limit` steps: [S, A]."""
    step, visits, present = real.chain(table).T, np.zeros(real.states), real.start
    if real.states <= _DENSE_STATES:
        power, partial = step.toarray(), real.start  # a stride of steps, and the visits within it
        for bit in f"{limit:b}"[::-1]:
            if bit == "1":
                visits = partial + power @ visits
            partial, power = partial + power @ partial, power @ power
        return visits[:, None] * table
    step = step.tocsr()
    for taken in range(min(limit, _MAX_STEPS, 1 + _MAX_PRODUCTS // (step.nnz + 1))):
        visits += present
        present = step @ present
        if taken % _STEPS_PER_CHECK == 0 and present.sum() < 1e-30:
            break
    return visits[:, None] * table
