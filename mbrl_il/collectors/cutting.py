"""When a training episode may be cut short.

A system that has fallen over, or has reached its goal, shows the same thing for the rest of the
episode. A reset would show more. But a payout, a failure or a whole range of states may come only
late, so an episode is cut only where whole ones have shown that none does, and whole ones go on
being played.
"""

import torch
from torch import Tensor

from mbrl_il.data import Dataset, Transitions
from mbrl_il.recipe import RECIPE


def cut_length(data: Dataset) -> int | None:
    """The length at which episodes may be cut now, or None if they must be played whole."""
    rows = _finished(data.all()) if len(data) else None
    if not rows:
        return None
    least = max(RECIPE.shortest_cut, len(data) // RECIPE.steps_per_cut_step)
    cut = max(least, 2 * _last_news(rows), 2 * _last_usual(rows))
    shown = (rows.step >= cut).sum() >= max(RECIPE.least_late, RECIPE.late_share * len(data))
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
    extremes = _near_extremes(watched)
    return _last_first(rows, torch.column_stack([extremes, rows.terminated, set_aside]))


def _last_usual(rows: Transitions) -> int:
    """How long an episode must be to show what whole ones usually do: the failure that ends them,
    and the range of each column that runs the same course in them, as a shaft or a batch does.
    """
    whole = rows.terminated | (rows.step == rows.step.max())
    ends = (whole & (rows.step >= RECIPE.shortest_cut)).nonzero()[-RECIPE.witnesses :, 0]
    if len(ends) < 2:  # what one alone did may have been an accident
        return 0
    last = rows.step[ends[-2:]]
    places = (ends[-2:] - last)[:, None] + torch.arange(int(last.min()), device=ends.device)
    courses = rows.next_obs[places.clamp(min=0)]
    first, second = courses - courses.mean(1, keepdim=True)
    timed = rows.next_obs[:, torch.cosine_similarity(first, second, dim=0) > RECIPE.same_course]
    shown = _last_first(rows, _near_extremes(timed)) if timed.numel() else 0
    return max(shown, int((rows.step * rows.terminated)[ends].median()))


def _near_extremes(columns: Tensor) -> Tensor:
    low, high = columns.aminmax(dim=0)
    near = RECIPE.near * (high - low)
    return torch.column_stack([columns >= high - near, columns <= low + near])


def _last_first(rows: Transitions, news: Tensor) -> int:
    """The step by which each kind of `news` [B, kinds] that ever came has come in some episode."""
    firsts = torch.where(news, rows.step[:, None], rows.step.max()).amin(0)
    return int(firsts[news.any(0)].max())
