"""Columns that go round, such as an encoder's angle, which jumps from π to −π.

A Gaussian cannot follow the jump. It would blur the column, and could stop it at the edge.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.nn.networks import inverse

_TURNS = (2 * math.pi, 360.0)
_COVERED = 0.9  # of a turn, that the readings must span


class Wrapping(nn.Module):
    """A column wraps if it spans a whole turn or its whole space, and each step moves it by either
    less than a quarter of that or more than three quarters.
    """

    period: Tensor  # of each column, and 0 where it does not wrap; then 0 for the reward
    frequency: Tensor
    middle: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        for name in ("period", "frequency", "middle"):
            self.register_buffer(name, torch.zeros(columns + 1))
        self.found = False

    def fit(self, before: Tensor, after: Tensor, least: Tensor, most: Tensor) -> None:
        """From each step's two readings [B, columns], and the bounds of their space."""
        low, high = torch.cat([before, after]).aminmax(dim=0)
        span, middle = high - low, (low + high) / 2
        period = torch.zeros_like(span)
        for turn in (*_TURNS, most - least):
            period = torch.where((_COVERED * turn < span) & (span <= 1.001 * turn), turn, period)
        moves = (after - before).abs() * inverse(period)
        jumps = (moves > 0.75).any(0) & ~((moves - 0.5).abs() <= 0.25).any(0)
        turns = ((after - middle).abs() < period / 4).any(0)  # a switch has no values in between
        self.period.copy_(functional.pad(period * (jumps & turns), (0, 1)))
        self.frequency.copy_(inverse(self.period))
        self.middle.copy_(functional.pad(middle, (0, 1)))
        self.found = bool(self.period.any())

    def shortest(self, change: Tensor) -> Tensor:
        """Each column's change [..., columns], the short way round."""
        if not self.found:
            return change
        return change - self.period[:-1] * (change * self.frequency[:-1]).round()

    def wrapped(self, drawn: Tensor) -> Tensor:
        """Readings and a reward [..., columns + 1], brought back within one turn."""
        if not self.found:
            return drawn
        return drawn - self.period * ((drawn.detach() - self.middle) * self.frequency).round()
