"""What the data cannot show, whatever is fitted to it."""

import math

import torch
from torch import Tensor

from mbrl_il.data import Transitions
from mbrl_il.masking.learning import MaskTable
from mbrl_il.problem import MAX_TABLE_PAIRS, Problem
from mbrl_il.spaces import Codec

ROWS = 384  # that a search for neighbours takes
_ROUNDING = 1e-4  # of the largest reward


def lacks_signal(rows: Transitions, problem: Problem) -> bool:
    """Whether no state has paid more than another: the reward is at most a price on the action."""
    if rows.terminated.any() and rows.reward.any():  # an end then changes the return
        return False
    return all(_prices_action(some, problem.actions) for some in (spaced(rows, ROWS), rows))


def _prices_action(rows: Transitions, actions: Codec) -> bool:
    reward = rows.reward.double()
    if reward.min() == reward.max():
        return True
    if reward.max() > 0:
        return False
    action = actions.centred(rows.action).double()
    action = action / action.abs().amax(0).clamp(min=1e-30)
    terms = torch.column_stack([torch.ones_like(reward), action, action.abs(), action.square()])
    fitted = terms @ (torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ reward))
    return bool((fitted - reward).abs().max() <= _ROUNDING * reward.abs().max())


def untried(rows: Transitions, problem: Problem) -> tuple[int, int]:
    """Of the legal pairs in the states reached: how many were never tried, and how many there are.

    Both are 0 unless the problem has few enough pairs to try.
    """
    if not 0 < problem.pairs <= MAX_TABLE_PAIRS:
        return 0, 0
    legal = rows.terminated.new_zeros(problem.observations.count, problem.actions.count)
    for obs in (rows.obs, rows.next_obs[~rows.terminated]):
        legal[problem.observations.index(obs)] = True
    if rows.action_mask is not None:
        shares = MaskTable.count(problem, rows).of_pairs()
        legal &= (shares > 0) | ~shares.any(1, keepdim=True)
    pairs = int(legal.sum())
    legal.view(-1)[problem.pair_index(rows.obs, rows.action)] = False
    return int(legal.sum()), pairs


def action_spread(rows: Transitions, problem: Problem) -> float:
    """How much the actions vary in a given state, where uniform ones give 1."""
    rows, actions = spaced(rows, ROWS), problem.actions
    action = actions.features(rows.action).double()
    nearest = distances(rows.obs, problem.observations).argmin(1)
    state = problem.observations.features(rows.obs).double()
    state = (state - state.mean(0)) / state.std(0).clamp(min=1e-30)
    centred = action - action.mean(0)
    # Neighbours are far apart among many columns, and a line misses a curve, so take the lesser.
    residuals = [(action - action[nearest]) / math.sqrt(2)]
    if len(rows) > 4 * state.shape[1]:
        residuals.append(centred - state @ (torch.linalg.pinv(state) @ centred))
    if actions.finite:
        usual = action.new_tensor([(n - 1) / n**2 for n in actions.sizes for _ in range(n)])
    else:
        usual = (actions.high - actions.low).square() / 12
    varies = usual > 0
    shares = ((each.square().mean(0) / usual)[varies].mean() for each in residuals)
    return math.sqrt(min(shares)) if varies.any() else 1.0


def recent(rows: Transitions) -> Tensor:
    """The places of the newest third of the on-policy steps."""
    places = (~rows.exploratory).nonzero()[:, 0]
    return places[len(places) - len(places) // 3 :]


def distances(rows: Tensor, codec: Codec) -> Tensor:
    """Between rows, squared and in standard units; infinite from a row to itself."""
    found = torch.diag(rows.new_full((len(rows),), math.inf))
    for column in codec.categorical:
        found += 2 * (rows[:, column, None] != rows[:, column])
    if codec.continuous:
        deviation, mean = torch.std_mean(rows[:, codec.continuous], dim=0)
        standard = (rows[:, codec.continuous] - mean) / deviation.clamp(min=1e-30)
        found += torch.cdist(standard, standard).square()
    return found


def spaced(rows: Transitions, most: int) -> Transitions:
    """All of `rows`, or this many, evenly spaced."""
    count = min(most, len(rows))
    return rows[torch.arange(count, device=rows.reward.device) * len(rows) // count]
