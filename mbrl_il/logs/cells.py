"""Checks a log's numbers against the spaces, and names the first cell that does not fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from mbrl_il.errors import InputError
from mbrl_il.logs.formats import Sheet
from mbrl_il.spaces import Codec

_ROUNDING = 1e-5  # of an action's range: what printing a limit in few digits can add to it
_OFFSET = 0.01  # of an observation's range: how far off a sensor at its limit may read


class Cells:
    """The columns in use, as float32 numbers. If they must be `complete`, all are finite."""

    def __init__(self, sheet: Sheet, names: list[str], *, complete: bool = True) -> None:
        self.sheet = sheet
        with np.errstate(over="ignore"):
            read = [column.astype(np.float32, copy=False) for column in sheet.read(names)]
        self.columns = dict(zip(names, read, strict=True))
        if not len(read[0]):
            raise InputError("it has no rows.")
        self.rows = np.arange(len(read[0]))  # of the file
        for name, column in self.columns.items() if complete else ():
            self.require(name, np.isfinite(column), "a finite number")

    def keep(self, rows: np.ndarray) -> None:
        """Leave out all other rows."""
        self.columns = {name: column[rows] for name, column in self.columns.items()}
        self.rows = self.rows[rows]

    def outside(self, names: Sequence[str], codec: Codec) -> np.ndarray:
        """Whether each row holds an action or a category for which `vector` would refuse it."""
        found = np.zeros(len(self.rows), bool)
        for name, low, high, size in _limits(names, codec):
            if size or codec.role == "action":
                found |= _beyond(self.columns[name], low, high, size, _ROUNDING)
        return found

    def vector(self, names: Sequence[str], codec: Codec) -> np.ndarray:
        """Real readings stray beyond their Box, but most of a column does so only by mistake."""
        for name, low, high, size in _limits(names, codec):
            column = self.columns[name]
            if not size and low <= column.min() and column.max() <= high:
                continue
            if size or codec.role == "action":
                inside = ~_beyond(column, low, high, size, _ROUNDING)
                self.require(name, inside, f"in the {codec.role} space {codec.space}")
                self.columns[name] = column.clip(low, high)
            elif (outside := _beyond(column, low, high, size, _OFFSET).mean()) > 0.5:
                raise InputError(
                    f"{outside:.0%} of column {name!r} lies outside the env's limits for it, "
                    f"{low:g} to {high:g}. Convert it to the env's units, check the order of the "
                    "columns, or widen the env's observation space."
                )
        return np.column_stack([self.columns[name] for name in names])

    def scalar(self, ours: str, name: str) -> np.ndarray:
        column = self.columns[name]
        if ours == "episode_step":
            whole = (column >= -1) & (column % 1 == 0) & (column < 2.0**63)
            self.require(name, whole, "a count of steps, or -1")
            return column.astype(np.int64)
        if ours == "weight":
            self.require(name, column >= 0, "at least 0")
            if not column.any():
                raise InputError(
                    f"every weight in column {name!r} is 0, so nothing can be learned."
                )
        if ours in ("reward", "weight"):
            return column.copy()
        self.require(name, (column == 0) | (column == 1), "true, false, 1 or 0")
        return column > 0

    def require(self, name: str, good: np.ndarray, what: str) -> None:
        if not good.all():
            row = int(good.argmin())
            text = self.sheet.cell(name, int(self.rows[row])).strip()
            fault = f"holds {text[:40]!r}, which is not {what}." if text else "is empty."
            if np.isnan(self.columns[name][row]) and (advice := self.sheet.advice(text)):
                fault = f"holds {text[:40]!r}. {advice}"
            raise InputError(f"row {self.rows[row] + 1}, column {name!r} {fault}")


def _limits(names: Sequence[str], codec: Codec) -> Iterator[tuple[str, float, float, int]]:
    return zip(names, codec.low.tolist(), codec.high.tolist(), codec.sizes, strict=True)


def _beyond(column: np.ndarray, low: float, high: float, size: int, share: float) -> np.ndarray:
    """Whether each value is no category, or lies outside by more than a `share` of the range."""
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(column - (column.round() if size else column).clip(low, high))
    bounded = high - low < np.finfo(np.float32).max.item()
    return error > (share * (high - low) if bounded and not size else 0)
