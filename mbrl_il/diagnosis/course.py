"""How the real rewards have changed over a run. No model takes part."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from mbrl_il.core import Policy
from mbrl_il.data import Transitions
from mbrl_il.regret.coverage import recent

FEWEST_RECENT = 40  # on-policy steps, from which anything is concluded
_FIRST = 0.1  # of the data
_BLOCK, _MOST_TOLD = 10, 30_000  # steps
_CLEAR = 0.8  # of the way from the first rounds to the best rewards


class Course(NamedTuple):
    """Each figure is a step's reward."""

    first: float  # the mean in the first rounds
    now: float  # that of the recent on-policy steps
    good_now: float  # what the best tenth of those reach
    best_before: float  # what the best hundredth of all the steps before them reached
    best: float

    @staticmethod
    def of(rows: Transitions) -> "Course | None":
        """None if the policy has hardly played."""
        if len(places := recent(rows).numpy(force=True)) < FEWEST_RECENT:
            return None
        reward = rows.reward.numpy(force=True).astype(float)
        going = reward[~rows.terminated.numpy(force=True)]
        best = (
            np.quantile(reward[places], 0.9),
            np.quantile(reward[: places[0]], 0.99),
            reward.max(),
        )
        # Where every step pays alike until the end, the rewards show no progress.
        alike = len(going) and going.min() == going.max()
        first = going[0] if alike else reward[: max(int(_FIRST * len(rows)), FEWEST_RECENT)].mean()
        return Course(*map(float, (first, reward[places].mean(), *best)))

    @property
    def clear_win(self) -> bool:
        """Whether the policy usually earns about as much as any step has."""
        return self.now - self.first > _CLEAR * (self.best - self.first) > 0


def with_own_steps(rows: Transitions, policy: Policy, told: int) -> Transitions:
    """A log does not say when the policy acted, so of the last `told` rows it is taken to have
    played the half in which the actions were nearest to its own. No reward has a say in that.
    """
    newest = rows[-min(told, _MOST_TOLD) :]
    away = (newest.action - policy.act(newest.obs)).abs() / newest.action.std(0).clamp(min=1e-30)
    blocks = functional.avg_pool1d(away.sum(-1)[None], _BLOCK, ceil_mode=True)[0]
    far = (blocks > blocks.median()).repeat_interleave(_BLOCK)[: len(newest)]
    earlier = rows.exploratory[: -len(newest)]
    return replace(rows, exploratory=torch.cat([earlier, newest.exploratory & far]))
