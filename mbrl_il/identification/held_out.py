"""Two halves of a run's rows, each of which judges what was fitted to the other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mbrl_il.data import Transitions

BLOCK = 12  # successive rows are alike, so they are held out together
_RARE_SHARE = 0.05


class Lags(NamedTuple):
    """A number of past observations and of past actions."""

    observations: int = 0
    actions: int = 0


class Sample:
    """About `most` of `rows`: blocks spread over all of them, and rare events that those miss.

    Attributes:
        index: Their places in `rows`.
        ages: How many rows lead up to each without a break.
        halves: Two masks over them, of alternate blocks.
    """

    def __init__(self, rows: Transitions, most: int) -> None:
        self.index = np.arange(len(rows))
        if len(rows) > most:
            starts = np.linspace(0, len(rows) - BLOCK, most // BLOCK).astype(int)
            reward, rare = rows.reward.numpy(force=True), int(_RARE_SHARE * most)
            unusual = np.argpartition(-np.abs(reward - np.median(reward)), rare)[:rare]
            ends = np.flatnonzero(rows.terminated.numpy(force=True))[-rare:]
            self.index = np.union1d(starts[:, None] + np.arange(BLOCK), np.r_[unusual, ends])
        self.ages = rows.ages().numpy(force=True)[self.index]
        half = np.arange(len(self.index)) // BLOCK % 2 == 0
        self.halves = half, ~half

    def of(self, rows: Transitions) -> Transitions:
        return rows[torch.from_numpy(self.index)]

    def joined(self, errors: Sequence[np.ndarray]) -> np.ndarray:
        """Each row's error, from those that the fit to each half makes on the other."""
        whole = np.empty(len(self.index))
        for half, part in zip(self.halves, errors, strict=True):
            whole[~half] = part
        return whole


def by_block(errors: np.ndarray) -> np.ndarray:
    """The mean of each whole block along the last axis."""
    whole = errors.shape[-1] // BLOCK * BLOCK
    return errors[..., :whole].reshape(*errors.shape[:-1], -1, BLOCK).mean(-1)


def improvement(before: np.ndarray, after: np.ndarray | float, floor: float) -> float:
    """The factor by which the errors of the blocks fall, less two standard errors.

    It is a geometric mean, so a few blocks with a crash in them do not decide it. An error below
    `floor` is as good as none.
    """
    logs = np.log((before + floor) / (after + floor))
    return float(np.exp(logs.mean() - 2 * logs.std(ddof=1) / len(logs) ** 0.5))
