"""Tells categories from quantities in a log that has no env, and gives their spaces."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium import Space, spaces

from mbrl_il.errors import InputError
from mbrl_il.spaces import MAX_EXACT_INTEGER

_FEW = 6  # the highest of a few codes. Even as quantities, so few levels are learned one by one
_MANY = 32  # beyond this, whole numbers are too large for a list of choices
_MOST = 0.9
_MOVES_A_SIZE = 10  # with fewer, a size may be missing by chance
_WILD_SHARE = 0.02  # of the values at either end
_WILD_GAP = 3  # times the range of the rest


@dataclass
class Column:
    """An action's column, or an observation's with its `after` in next_obs."""

    name: str
    values: np.ndarray
    after: np.ndarray | None = None
    discrete: bool | None = None  # None while it could be either
    exact: bool = False  # whether no value can be wild

    @cached_property
    def seen(self) -> np.ndarray:
        """The distinct values in order, without the rare ones beyond a wide gap, such as -9999."""
        ordered = np.sort(self.values if self.after is None else np.append(self.values, self.after))
        rare = int(_WILD_SHARE * len(ordered))
        low, high = float(ordered[rare]), float(ordered[-1 - rare])
        seen = np.unique(ordered).astype(float)
        if self.exact or low == high:
            return seen
        below, above, gaps = seen[:-1], seen[1:], np.diff(seen)
        gaps[gaps <= _MANY] = 0  # a rare code, or a rare full stroke, is not wild
        first = above[(above <= low) & (gaps > _WILD_GAP * (high - above))].max(initial=-np.inf)
        last = below[(below >= high) & (gaps > _WILD_GAP * (below - low))].min(initial=np.inf)
        return seen[(seen >= first) & (seen <= last)]

    @property
    def few(self) -> bool:
        return bool(self.seen[0] >= -1 and self.seen[-1] <= _FEW)


def settle(obs: list[Column], actions: list[Column]) -> None:
    """Set `discrete` from the values where it is not known, or refuse where they allow either."""
    _agree(actions, [_is_discrete(column) for column in actions])
    steered = any(column.discrete is False for column in actions)
    _agree(obs, [False if steered and not c.few else _is_discrete(c) for c in obs])
    if all(column.discrete for column in obs):  # a finite problem may leave some actions untried
        _agree(actions, [c.few or None if c.discrete is None else c.discrete for c in actions])
    for role, columns in (("obs", obs), ("action", actions)):
        for column in (column for column in columns if column.discrete is None):
            raise InputError(
                f"column {column.name!r} holds whole numbers from {column.seen[0]:.0f} to "
                f"{column.seen[-1]:.0f}, which could be categories or quantities. List all that "
                f"are categories in `discrete`: [{role!r}], ['obs', 'action'], or [] for none."
            )


def _agree(columns: list[Column], verdicts: list[bool | None]) -> None:
    """One quantity makes a vector of quantities, where a network can still tell codes apart."""
    for column, verdict in zip(columns, verdicts, strict=True):
        column.discrete = False if False in verdicts else verdict


def _is_discrete(column: Column) -> bool | None:
    if column.discrete is not None:
        return column.discrete
    seen = column.seen
    low, high = seen[0], seen[-1]
    if (seen % 1).any():
        return False
    if column.few:
        return len(seen) == high - low + 1 or None
    large = max(-low, high) > _MANY
    if column.after is None:
        return False if large else None
    from_zero = -1 <= low <= high - low  # as codes count
    moves = column.after.astype(float) - column.values
    moves = moves[(moves != 0) & (np.abs(moves) <= high - low)].round()
    sizes = _common(np.abs(moves))
    if not len(sizes):
        return None if from_zero else False
    # A quantity that often moves by 1 and by 8 also moves by the amounts between. Numbered places
    # jump by exact amounts, and both ways, unlike a tank that fills fast and drains slowly.
    gaps = np.diff(sizes) // max(np.gcd.reduce(sizes), 1)
    if len(moves) >= _MOVES_A_SIZE * len(sizes) and gaps.sum() >= 2 * len(gaps) > 0:
        both_ways = sizes[-1] in moves and -sizes[-1] in moves
        return bool(from_zero and both_ways and gaps.min() > 1) or None
    gradual = large and sizes[-1] <= (high - low) / 2
    return False if gradual or not from_zero else None


def _common(sizes: np.ndarray) -> np.ndarray:
    """The fewest distinct values that make up most of `sizes`, in order."""
    distinct, counts = np.unique(sizes.clip(max=MAX_EXACT_INTEGER), return_counts=True)
    order = np.argsort(-counts, kind="stable")
    needed = np.searchsorted(counts[order].cumsum(), _MOST * len(sizes)) + 1
    return np.sort(distinct[order[:needed]]).astype(int)


def space_of(columns: list[Column]) -> Space:
    """Categories and actions span the values seen. Continuous observations have no limits."""
    low, high = (np.array([column.seen[end] for column in columns]) for end in (0, -1))
    discrete = [column.discrete for column in columns]
    if all(discrete):
        start, sizes = low.astype(int), (high - low).astype(int) + 1
        if len(sizes) == 1:
            return spaces.Discrete(sizes[0], start=start[0])
        return spaces.MultiDiscrete(sizes, start=start)
    if columns[0].after is None:
        if any(discrete):
            raise InputError("the action's columns must all be in `discrete`, or none of them.")
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    if any(discrete):
        reading = spaces.Box(-np.inf, np.inf, ())
        return spaces.Tuple(space_of([c]) if c.discrete else reading for c in columns)
    return spaces.Box(-np.inf, np.inf, low.shape)
