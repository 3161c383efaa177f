"""When a training episode may be cut short.

A system that has fallen over, or has reached its goal, shows the same thing for the rest of the
episode. A reset would show more. But the best or the worst may also come late, so an episode is cut
only where whole ones have shown that it does not, and whole ones go on being played.
"""

import torch
from torch import Tensor

from mbrl_il.data import Dataset, Transitions

_SHORTEST = 50  # steps
_STEPS_PER_STEP = 40  # real steps that add one to the shortest cut: a better policy gets further
_LEAST_LATE, _LATE_SHARE = 300, 0.2  # steps that must lie past the cut, and their share of all
_NEW = 0.3  # of the rewards' range; a reward that far beyond all the earlier ones is new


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
    """How long an episode must be to show the best and the worst rewards, and a termination."""
    low, high = rows.reward.aminmax()
    near = _NEW * (high - low)
    news: list[Tensor] = [rows.reward >= high - near, rows.reward <= low + near, rows.terminated]
    if low == high and not rows.terminated.any():  # all that matters is still to be found
        return int(rows.step.max())
    return int(torch.stack([rows.step[each].min() for each in news if each.any()]).max())
