"""Finds the steps of a log that an earlier log has already given.

Equal steps need not be the same steps: a finite problem repeats them all the time. So two logs
share steps only where they can be laid over each other and agree, by more than chance explains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from mbrl_il.data import Transitions
from mbrl_il.problem import Problem

_SURPRISE = 25.0  # nats: chance gives such an agreement once in 10¹¹ tries
_AGREEMENT = 0.9  # of the overlap; the rest may have been corrected
_SHORT = 20  # rows; two logs of a finite problem may begin with fewer that are alike
_HABIT = 8  # rows
_DIGITS = 1e-5  # of a column's size: what printing it with six digits can change


@dataclass(frozen=True)
class Log:
    name: str | None  # of its file
    rows: Transitions


def new_rows(log: Log, earlier: Sequence[Log], problem: Problem) -> np.ndarray:
    """Whether each row of `log` is in none of the `earlier` ones: [rows]."""
    new, steps = np.ones(len(log.rows), bool), _steps(log.rows)
    sizes = (*problem.observations.sizes, *problem.actions.sizes, *problem.observations.sizes, 0)
    slack = _DIGITS * np.median(np.abs(steps), 0) * (np.array(sizes) == 0)
    relative = _DIGITS * (np.array(sizes) == 0)
    for other in earlier:
        theirs = _steps(other.rows)
        ids, surprise = _identify(steps, theirs, problem)
        for shift in _shifts(ids, surprise, len(steps)):
            start, end = max(shift, 0), min(len(theirs) + shift, len(steps))
            ours = steps[start:end]
            error = np.abs(ours.astype(float) - theirs[start - shift : end - shift])
            agree = (error <= slack + relative * np.abs(ours)).all(1)
            if shift == 0 and agree.all() and _is_edition(log, other, problem):
                new[:end] = False
            elif agree.mean() >= _AGREEMENT:
                shared = _proven(agree, surprise[start:end])
                new[start : start + shared] &= ~agree[:shared]
        if not problem.observations.finite:
            new &= ~_twins(ids, surprise, len(steps))
    return new


def _twins(ids: np.ndarray, surprise: np.ndarray, split: int) -> np.ndarray:
    """The first log's rows that each log holds once, if most of either log's rows are such.

    Continuous readings do not recur like that, so rows were only deleted, inserted or sorted.
    """
    ours, theirs = (np.bincount(part, minlength=len(ids)) for part in np.split(ids, [split]))
    twins = ((ours == 1) & (theirs == 1))[ids[:split]]
    most = 2 * twins.sum() > min(split, len(ids) - split)
    return twins & most & (surprise[:split][twins].sum() >= _SURPRISE)


def _proven(agree: np.ndarray, surprise: np.ndarray) -> int:
    """Where the last stretch of agreement ends that chance does not explain."""
    stretch = np.cumsum(~agree)
    unlikely = np.bincount(stretch, surprise * agree)[stretch] >= _SURPRISE
    return int(np.flatnonzero(unlikely).max(initial=-1)) + 1


def _is_edition(log: Log, other: Log, problem: Problem) -> bool:
    """Of two logs that are alike until one ends: whether that shows them to be one log."""
    ours, theirs = len(log.rows), len(other.rows)
    grown = log.name is not None and log.name == other.name and ours > theirs
    return grown or ours == theirs or min(ours, theirs) >= _SHORT or not problem.observations.finite


def _steps(rows: Transitions) -> np.ndarray:
    """Without the flags, which a format may lack, or a logger may set only later."""
    steps = torch.column_stack([rows.obs, rows.action, rows.next_obs, rows.reward])
    return steps.numpy(force=True) + np.float32(0)  # −0 becomes 0


def _identify(first: np.ndarray, second: np.ndarray, problem: Problem) -> tuple[np.ndarray, ...]:
    """For the steps of both logs: a number for each distinct one, and each one's surprise."""
    steps = np.concatenate([first, second])
    ids, counts = _distinct(steps)
    among: Any = len(steps)
    if problem.observations.finite:  # a state mostly follows from the step before
        among = _distinct(steps[:, : problem.observations.width])[1]
    # A habit surprises only once in a log, however often it is repeated.
    padded = (np.pad(part, (_HABIT - 1, 0), "wrap") for part in np.split(ids, [len(first)]))
    repeats = [_distinct(sliding_window_view(part, _HABIT))[1] for part in padded]
    return ids, np.log(among / counts) / np.concatenate(repeats)


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    whole = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    _, ids, counts = np.unique(whole, return_inverse=True, return_counts=True)
    return ids, counts[ids]


def _shifts(ids: np.ndarray, surprise: np.ndarray, split: int) -> set[int]:
    """Where the second log may begin in the first: at its start, or so that one holds the other's
    end. The first log's rows are those before `split`.
    """
    shifts, logs = {0}, (slice(0, split), slice(split, None))
    for sign, (inner, outer) in ((-1, logs), (1, logs[::-1])):
        length = int(np.searchsorted(surprise[inner][::-1].cumsum(), _SURPRISE)) + 1
        if length <= len(ids[inner]):
            found = _text(ids[outer]).find(_text(ids[inner][-length:]))
            if found >= 0:
                shifts.add(sign * (found // 8 + length - len(ids[inner])))
    return shifts


def _text(ids: np.ndarray) -> bytes:
    """Eight bytes for each, with a mark at the end so that a match cannot straddle two."""
    return (ids | -(1 << 56)).astype("<i8").tobytes()
