"""One round of Theorem C.1, computed exactly: the chain of bounds on a policy's regret."""

from dataclasses import dataclass

import numpy as np

from mbrl_il.errors import InputError
from mbrl_il.tabular import FiniteMDP, span

LOSSES = ("absolute", "squared", "l1", "kl")
_NEGLIGIBLE = 1e-14  # an occupancy below this is the rounding error of a linear solve


@dataclass(frozen=True)
class Chain:
    """Each link, plus `planner`, bounds `regret`, and is at least the link before it."""

    regret: float
    planner: float  # H·E_{d*}[Q_model - V]
    links: dict[str, float]
    coverage: float  # c
    factor: float  # 2c, when half the samples are exploratory
    value_scale: float  # C
    reward_error: float  # e_r
    losses: dict[str, float]  # each of LOSSES, under `sampled`
    sampled: np.ndarray  # ρ: [S, A]
    values: np.ndarray  # V, the policy's in the model: [S]


def regret_chain(
    real: FiniteMDP,
    model: FiniteMDP,
    policy: np.ndarray,
    exploratory: np.ndarray | None,
    *,
    share: float = 0.5,
    known_rewards: bool = False,
    optimal_occupancy: np.ndarray | None = None,
) -> Chain:
    """Score `model` and its `policy` against the real MDP.

    Args:
        exploratory: ν, probabilities [S, A]; None if every sample is on-policy.
        share: The weight of ν in ρ; the policy's real occupancy has the rest.
        known_rewards: The model was given the reward of each transition, so the last two links
            charge wrong rewards to its dynamics.
        optimal_occupancy: d*, if it is at hand.
    """
    if not 0 <= share <= 1:
        raise InputError(f"share must be between 0 and 1, not {share}.")
    horizon, values, own = real.horizon, model.values(policy), real.occupancy(policy)
    best = optimal_occupancy
    if best is None:
        best = real.occupancy(real.solve(1e-10).policy)
    if exploratory is None or share == 0:
        exploratory, share = own, 1.0
    sampled = share * exploratory + (1 - share) * own
    coverage = max(1.0, _density_ratio(best, exploratory))
    # c·ν + d is at most factor·ρ, pair by pair.
    if share < 1:
        factor = max(coverage / share, 1 / (1 - share))
    else:
        factor = coverage + _density_ratio(own, exploratory)

    imagined = model.backup(values)
    deviation = real.backup(values) - imagined
    size = np.abs(deviation)
    reward_errors, l1, kl, value_scale = _distances(real, model, values, known_rewards)
    reward_error = _mean(sampled, reward_errors)
    per_pair = size, size**2, l1, np.where(sampled > 0, kl, 0)  # KL may be infinite
    losses = {name: _mean(sampled, loss) for name, loss in zip(LOSSES, per_pair, strict=True)}
    at_best, at_own = _mean(best, deviation), _mean(own, deviation)

    def through(loss: str) -> float:
        return _times(factor, deviation_bound(loss, losses[loss], reward_error, value_scale))

    links = {
        "exact": at_best - at_own,
        "signed": abs(at_best) + abs(at_own),
        "absolute": _mean(best, size) + _mean(own, size),
        "coverage": _times(coverage, _mean(exploratory, size)) + _mean(own, size),
        "advantage": through("absolute"),
        "l1": through("l1"),
        "kl": through("kl"),
    }
    return Chain(
        regret=horizon * _mean(best - own, real.rewards),
        planner=horizon * _mean(best, imagined - values[:, None]),
        links={name: horizon * link for name, link in links.items()},
        coverage=coverage,
        factor=factor,
        value_scale=value_scale,
        reward_error=reward_error,
        losses=losses,
        sampled=sampled,
        values=values,
    )


def theorem_c1(
    loss: str,
    *,
    planner: float,
    factor: float,
    horizon: float,
    epsilon: float,
    reward_error: float,
    value_scale: float,
) -> float:
    """The right side of Theorem C.1, which bounds the mean regret of the rounds so far.

    `planner`, `epsilon` (the loss) and `reward_error` are means over the rounds' chains; `factor`
    and `value_scale` are their maxima.
    """
    deviation = deviation_bound(loss, epsilon, reward_error, value_scale)
    return planner + horizon * _times(factor, deviation)


def deviation_bound(loss: str, epsilon: float, reward_error: float, value_scale: float) -> float:
    """B: what a mean loss of `epsilon` implies for the mean size of the deviation."""
    if loss not in LOSSES:
        raise InputError(f"Unknown loss {loss!r}. Choose from {', '.join(LOSSES)}.")
    if loss in ("absolute", "squared"):
        return epsilon if loss == "absolute" else epsilon**0.5
    return reward_error + _times(value_scale, epsilon if loss == "l1" else (2 * epsilon) ** 0.5)


def _times(first: float, second: float) -> float:
    """Infinity times 0 is infinite here: no loss is small enough where ν never looks."""
    return np.inf if np.inf in (first, second) else first * second


def _mean(weights: np.ndarray, per_pair: np.ndarray) -> float:
    return float(np.vdot(weights, per_pair))


def _density_ratio(target: np.ndarray, source: np.ndarray) -> float:
    reached = target > _NEGLIGIBLE
    with np.errstate(divide="ignore", over="ignore"):
        return float((target[reached] / source[reached]).max(initial=0))


def _distances(
    real: FiniteMDP, model: FiniteMDP, values: np.ndarray, known_rewards: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Each pair's reward error, ‖P - P̂‖₁ and KL(P‖P̂); and C, which turns L1 into value."""
    states, shape = real.states, real.rewards.shape
    keys = []
    for table in (real.outcomes, model.outcomes):
        # Where rewards sit on transitions, it matters in which state an episode ends.
        end = states + known_rewards * table.next_state
        keys.append(table.pair * 2 * states + np.where(table.terminated, end, table.next_state))
    cells, cell = np.unique(np.concatenate(keys), return_inverse=True)
    pair, successor = np.divmod(cells, 2 * states)
    first = np.flatnonzero(np.diff(pair, prepend=-1))
    sides = list(zip((real.outcomes, model.outcomes), np.split(cell, [len(keys[0])]), strict=True))
    true, predicted = (np.bincount(at, table.prob, len(cells)) for table, at in sides)

    def by_pair(per_cell: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_cell, first).reshape(shape)

    with np.errstate(all="ignore"):
        # Each term is at least 0, so rounding cannot cancel a small divergence.
        excess = predicted / true - 1
        kl = by_pair(np.where(true > 0, true * (excess - np.log1p(excess)), predicted))
    l1 = by_pair(np.abs(true - predicted))
    if not known_rewards:
        return np.abs(real.rewards - model.rewards), l1, kl, real.gamma * span(values) / 2
    paid, promised = (np.bincount(at, table.prob * table.reward, len(cells)) for table, at in sides)
    reward = np.where(true > 0, paid, promised) / np.where(true > 0, true, predicted)
    returns = reward + real.gamma * np.append(values, np.zeros(states))[successor]
    spans = np.maximum.reduceat(returns, first) - np.minimum.reduceat(returns, first)
    # This error is 0 unless the function that the user gave is wrong.
    return np.abs(by_pair(predicted * reward - promised)), l1, kl, float(spans.max() / 2)
