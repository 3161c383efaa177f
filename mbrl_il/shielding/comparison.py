"""The gain over a baseline, told without any further real step."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mbrl_il.data import Transitions
from mbrl_il.gain import Gain
from mbrl_il.intervals import MIN_SAMPLES
from mbrl_il.randomness import uniform
from mbrl_il.shielding.baseline import Copier
from mbrl_il.shielding.replay import Replay, player
from mbrl_il.shielding.shield import DITHER, Shield, distance


def replayed_gain(replay: Replay, act: Callable[[Tensor], Tensor], copier: Copier) -> Gain:
    """Of `act`, from the real starts."""
    own, usual = replay.play([act, player(copier.alone)])
    return replay.gain(own, [usual])


def copy_gain(replay: Replay, copier: Copier) -> Gain:
    """Of the baseline's copy, whose controller may be off it by the copy's error either way."""
    actions, error = replay.problem.actions, copier.error

    def off(side: int) -> Callable[[Tensor], Tensor]:
        copy = player(copier.alone)

        def act(state: Tensor) -> Tensor:
            if not actions.finite:
                return copy(state) + side * error * (actions.high - actions.low)
            swap = uniform((len(state), 1), replay.rng) < 2 * error * abs(side)
            return actions.sample((len(state),), replay.rng).where(swap, copy(state))

        return act

    played = replay.play([off(side) for side in (0, -1, 1)])
    return replay.gain(played[0], played)


def real_gain(rows: Transitions, shield: Shield, steps: int) -> Gain:
    """The return of the newest training episodes less that of the baseline's, by Welch's test."""
    ended = (rows.terminated | rows.truncated) & (rows.step == rows.ages())
    ends = ended.nonzero()[:, 0] + 1

    def totals(column: Tensor) -> np.ndarray:
        summed = torch.cat([column.new_zeros(1), column]).double().cumsum(0)
        return (summed[ends] - summed[ends - 1 - rows.step[ends - 1]]).numpy(force=True)

    returns, lengths = totals(rows.reward), totals(torch.ones_like(rows.reward))
    its_own = totals(distance(shield, rows.obs, rows.action)) <= DITHER * lengths
    recent = ~its_own & (ends > 2 * len(rows) // 3).numpy(force=True)
    if (on_policy := recent & (totals(rows.exploratory) == 0)).sum() >= MIN_SAMPLES:
        recent = on_policy
    new, old = returns[recent], returns[its_own]
    if min(len(new), len(old)) < 2:
        return Gain(math.nan, steps=steps)
    ours, theirs = ((x.mean(), x.std(ddof=1), len(x)) for x in (new, old))
    return Gain.between(ours, theirs, steps)
