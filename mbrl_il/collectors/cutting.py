"""When a training episode may be cut short.

A system that has fallen over, or has reached its goal, shows the same thing for the rest of the
episode. A reset would show more. But a payout, a failure or a whole range of states may come only
late, so an episode is cut only where whole ones have shown that none does, and whole ones go on
being played.
"""

import torch
from torch import Tensor

from mbrl_il.data import Dataset, Transitions

_SHORTEST = 50  # steps
_STEPS_PER_STEP = 100  # real steps that add one to the shortest cut: a better policy gets further
_LEAST_LATE, _LATE_SHARE = 300, 0.2  # steps that must lie past the cut, and their share of all
_NEW = 0.3  # of the range; a reading that far beyond all those of earlier steps is new
_WITNESSES = 5  # the latest whole episodes, which show how one usually goes
_USUAL = 0.1  # the share of an episode that its usual range leaves out at each end


def cut_length(data: Dataset) -> int | None:
    """The length at which episodes may be cut now, or None if they must be played whole."""
    rows = _finished(data.all()) if len(data) else None
    if not rows:
        return None
    cut = max(_SHORTEST, len(data) // _STEPS_PER_STEP, 2 * _last_news(rows), 2 * _last_usual(rows))
    shown = (rows.step >= cut).sum() >= max(_LEAST_LATE, _LATE_SHARE * len(data))
    # A cut must save more steps than it keeps, to be worth a reset.
    return cut if shown and rows.step.max() >= 2 * cut else None


def _finished(rows: Transitions) -> Transitions:
    """The rows whose place in an episode is known, less those of the episode that is open."""
    later_ends = (rows.terminated | rows.truncated).flip(0).cumsum(0).flip(0)
    return rows[(rows.step >= 0) & (later_ends > 0)]


def _last_news(rows: Transitions) -> int:
    """How long an episode must be to show the best and the worst rewards, and a termination.

    While every step pays alike, it must show the extremes of each observed column instead.
    """
    alike = rows.reward.min() == rows.reward.max() and not rows.terminated.any()
    watched = rows.next_obs if alike else rows.reward[:, None]
    set_aside = rows.weight == 0  # a payout passes for a wild reading until it has recurred
    extremes = _near_extremes(watched, *watched.aminmax(dim=0))
    return _last_first(rows, torch.column_stack([extremes, rows.terminated, set_aside]))


def _last_usual(rows: Transitions) -> int:
    """How long an episode must be to show what whole ones usually do: each column's range, as of a
    shaft that turns slowly, and the failure that ends them.
    """
    whole = rows.terminated | (rows.step == rows.step.max())
    ends = (whole & (rows.step >= _SHORTEST)).nonzero()[-_WITNESSES:, 0]
    if not len(ends):
        return 0
    shares = rows.obs.new_tensor([_USUAL, 1 - _USUAL])
    episodes = (rows.next_obs[max(end - rows.step[end], 0) : end + 1] for end in ends)
    low, high = torch.stack([seen.quantile(shares, 0) for seen in episodes], 1)
    usual = _near_extremes(rows.next_obs, -(-low).median(0).values, high.median(0).values)
    return max(_last_first(rows, usual), int((rows.step * rows.terminated)[ends].median()))


def _near_extremes(columns: Tensor, low: Tensor, high: Tensor) -> Tensor:
    near = _NEW * (high - low)
    return torch.column_stack([columns >= high - near, columns <= low + near])


def _last_first(rows: Transitions, news: Tensor) -> int:
    """The step by which each kind of `news` [B, kinds] that ever came has come in some episode."""
    firsts = torch.where(news, rows.step[:, None], rows.step.max()).amin(0)
    return int(firsts[news.any(0)].max())
