"""Puts time-stamped rows in order, and finds those that lie one sampling period apart."""

from dataclasses import dataclass

import numpy as np

from mbrl_il.errors import InputError
from mbrl_il.logs.stamps import HOUR, Stamps, clocks_change

# In periods.
_EVEN = 0.2  # half of all intervals must be this close to the period
_LEAST_JITTER, _MOST_JITTER = 0.25, 0.5  # by which an interval may miss it


@dataclass(frozen=True)
class Timeline:
    """Rows are counted as in the file."""

    stamps: Stamps
    period: float
    before: np.ndarray  # the row that each step leaves, in order of time
    after: np.ndarray  # and the one that it reaches
    copies: int  # rows that repeat another
    clashes: np.ndarray  # rows that share their time with one that has other values
    gaps: int
    clock_changes: int


def timeline(stamps: Stamps, table: np.ndarray, sound: np.ndarray) -> Timeline:
    """The steps between the `sound` rows of `table` [rows, columns]."""
    rows = np.flatnonzero(np.isfinite(stamps.times))
    if np.sign(np.diff(stamps.times[rows])).sum() < 0:  # newest first
        rows = rows[::-1]
    times = stamps.times[rows]
    period, slack = _period(times)
    if stamps.kind == "clock" and (np.diff(times) < -slack).any():
        raise InputError(
            "its time stamps have no date, and start again. Map 'time' to the columns of both, "
            "as in ['Date', 'Time']."
        )
    changes = np.zeros(len(times) - 1)
    for by in (HOUR, -HOUR) if stamps.kind == "local" and slack < HOUR / 2 else ():
        if len(at := np.flatnonzero(np.abs(np.diff(times) - by - period) <= slack)):
            changes[at[clocks_change(times[at], times[at + 1], by)]] = by
    times = times - np.append(0, changes.cumsum())
    order = np.argsort(times, kind="stable")
    rows, times = rows[order], times[order]
    gaps = int((np.diff(times) > period + slack).sum())
    rows, times = rows[sound[rows]], times[sound[rows]]

    # Rows too close to be two samples form a slot. It gives one row if they agree, or else none.
    close = np.diff(times, prepend=-np.inf) < _MOST_JITTER * period
    slot, at = np.cumsum(~close), np.flatnonzero(close)
    clashing = np.isin(slot, slot[at[(table[rows[at]] != table[rows[at - 1]]).any(1)]])
    kept = ~close & ~clashing
    linked = np.abs(np.diff(times[kept]) - period) <= slack
    return Timeline(
        stamps,
        period,
        before=rows[kept][:-1][linked],
        after=rows[kept][1:][linked],
        copies=int((close & ~clashing).sum()),
        clashes=rows[clashing],
        gaps=gaps,
        clock_changes=int(np.count_nonzero(changes)),
    )


def _period(times: np.ndarray) -> tuple[float, float]:
    """The usual interval, and how far from it one may be that is not a gap."""
    intervals = np.diff(np.unique(times))
    if not len(intervals):
        raise InputError("all its rows have the same time stamp.")
    period = float(np.quantile(intervals, 0.5, method="lower"))
    if (jitter := np.quantile(np.abs(intervals / period - 1), 0.5, method="lower")) > _EVEN:
        low, high = np.quantile(intervals, [0.1, 0.9])
        raise InputError(
            f"its rows are not evenly spaced in time: the longer intervals are {high / low:.3g} "
            "times the shorter ones. Export values that are interpolated at one fixed interval, "
            "and not the raw or compressed ones."
        )
    slack = period * float(np.clip(4 * jitter, _LEAST_JITTER, _MOST_JITTER))
    return float(intervals[np.abs(intervals - period) <= slack].mean()), slack
