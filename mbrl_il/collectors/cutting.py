"""When a training episode may be cut short.

A system that has fallen over, or has reached its goal, shows the same thing for the rest of the
episode. A reset would show more. But the best or the worst may also come late, so an episode is cut
only where whole ones have shown that it does not, and whole ones go on being played.
"""

import torch

from mbrl_il.data import Dataset, Transitions

_SHORTEST = 50  # steps
_STEPS_PER_STEP = 100  # real steps that add one to the shortest cut: a better policy gets further
_LEAST_LATE, _LATE_SHARE = 300, 0.2  # steps that must lie past the cut, and their share of all
_NEW = 0.3  # of the range; a reading that far beyond all those of earlier steps is new


def cut_length(data: Dataset) -> int | None:
    """The length at which episodes may be cut now, or None if they must be played whole."""
    rows = _finished(data.all()) if len(data) else None
    if not rows:
        return None
    cut = max(_SHORTEST, len(data) // _STEPS_PER_STEP, 2 * _last_news(rows))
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
    low, high = watched.aminmax(dim=0)
    near = _NEW * (high - low)
    set_aside = rows.weight == 0  # a payout passes for a wild reading until it has recurred
    extremes = watched >= high - near, watched <= low + near
    news = torch.column_stack([*extremes, rows.terminated, set_aside])
    firsts = torch.where(news, rows.step[:, None], rows.step.max()).amin(0)
    return int(firsts[news.any(0)].max())
