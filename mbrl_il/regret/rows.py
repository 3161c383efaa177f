"""What a tracker is, and how its figures are written so that a row stays valid JSON."""

import math
from abc import ABC, abstractmethod

from mbrl_il.data import Dataset
from mbrl_il.randomness import Rng
from mbrl_il.trainer import Round

Row = dict[str, float | str | bool | None]


class Tracker(ABC):
    """Watches rounds. It takes no real step, and changes nothing that it is shown."""

    @abstractmethod
    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        """Figures for the round's row. `data` already holds the round's batch."""


def finite(number: float) -> float | None:
    """JSON has no infinity or NaN."""
    return float(number) if math.isfinite(number) else None


def labelled(key: str, bound: float, useful_below: float) -> Row:
    """A bound, and beside it whether it says anything."""
    if not math.isfinite(bound):
        return {key: None, f"{key}_status": "infinite"}
    return {
        key: float(bound),
        f"{key}_status": "informative" if bound < useful_below else "vacuous",
    }
