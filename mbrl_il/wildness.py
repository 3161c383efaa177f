"""Tells a wild reading from a rare real one, by the data alone.

A reading is suspect if it lies far from the bulk of its column, and no ordinary steps lead there.
A faulty sensor strikes anywhere, while a real event has a cause and effects. So suspects are
cleared if they recur in one place and, up to a modest size, if their place is new or they jolt
another column.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy  # its parts load on first use, which clean data never comes to

from mbrl_il.data import Transitions
from mbrl_il.problem import Problem

_SAMPLE = 2048  # rows that scales and distances are measured on
_CHUNK = 4096  # rows at a time, which stay in the cache
_QUERIES = 64  # suspects that speak for those of their size
_TAIL, _LEAST_TAIL = 0.025, 5  # the share and the number of rows on each side of the bulk
_ENOUGH = 100  # rows; fewer have shown only part of what is usual, so margins widen
_FAR = 1.0  # widths of the bulk
_LEAP = 3.0  # times the bulk's largest step
_GROWTH = 3.0  # a step may multiply the distance from the bulk by this
_ABSURD = 1e19  # its square overflows float32
_NEW = 0.9  # the quantile above which a place counts as lonely, or a step as lively
_BONUS, _BONUS_WIDTHS = 1000.0, 100.0  # the largest reward that is believed when seen once
_FEW = 4  # visits, which may be too few to show that they recur
_LASTING = 0.8  # visits for each paid step; a stray reading seldom follows another
_LUCK = 2e-3  # that wild readings lie as close together as real ones must
_CLOSE = 2.5  # the least mean surprise; a bad hour's readings lie a little closer than chance
_NARROW = 0.1  # the share of the rows that a trigger's range may hold
_USUAL = 0.25  # the share of a finite outcome's visits above which a reward is its own


class _Bulk(NamedTuple):
    """What is usual in a column, or in each of several."""

    low: Any
    high: Any
    width: Any
    step: Any
    rests: Any

    def fences(self) -> tuple[Any, Any]:
        """The readings beyond which one is far."""
        margin = _FAR * self.width
        return np.maximum(self.low - margin, -_ABSURD), np.minimum(self.high + margin, _ABSURD)


class Readings:
    """The numbers of some rows, and what is wild among them."""

    def __init__(self, rows: Transitions, problem: Problem) -> None:
        self.problem, self.sample = problem, _spread(len(rows), _SAMPLE)
        columns = rows.obs, rows.action, rows.next_obs, rows.reward, rows.terminated
        self.obs, self.action, self.next_obs, self.reward, self.ended = (
            column.numpy(force=True) for column in columns
        )
        self.step = rows.step.numpy(force=True)
        self.slack = max(1, _ENOUGH / len(rows))
        self.suspects: dict[int, tuple[np.ndarray, _Bulk]] = {}  # a column's suspect values
        self.steps = np.full(self.obs.shape[1], np.inf)  # the largest usual change of each column
        if problem.observations.continuous:
            self._find_suspects()

    def wild_observations(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """For each column with wild readings: its name, their rows, and the readings."""
        codec = self.problem.observations
        for column, (values, bulk) in self.suspects.items():
            before, after = self.obs[:, column], self.next_obs[:, column]
            left, reached = _holding(before, values), _holding(after, values)
            sizes = values.astype(float) - (bulk.low + bulk.high) / 2
            modest = _modest(sizes, bulk.width)
            held = values.searchsorted(np.concatenate([before[left], after[reached]]))
            jolts = np.bincount(held, self._jolted(np.concatenate([left, reached])))
            real = modest & (2 * jolts >= np.bincount(held))
            entered = np.setdiff1d(reached, left)
            at = values.searchsorted(after[entered])
            real[at[self._real(entered, sizes[at], modest[at] & bulk.rests)]] = True
            real[at[modest[at] & self._shaken(entered, sizes[at])]] = True
            inner = np.intersect1d(left, reached)
            inner = inner[~_leaps(before[inner], after[inner], bulk)]
            parts = _parts(len(values), values.searchsorted([before[inner], after[inner]]))
            real = np.isin(parts, parts[real])  # where a real jump leads is real too
            # A sentinel for "over range" has a cause as well, but the space does not allow it.
            low, high = codec.low[column].item(), codec.high[column].item()
            real &= (values >= max(low, -_ABSURD)) & (values <= min(high, _ABSURD))
            for prefix, rows, readings in (("", left, before), ("next_", reached, after)):
                wild = rows[np.isin(readings[rows], values[~real])]
                yield prefix + codec.names[column], wild, readings[wild]

    def wild_rewards(self, skipped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose rewards are wild, and rewards to take their place.

        The observations of the rows `skipped` are wild, so they show nothing about any place.
        """
        reward = self.reward
        low, high = _bulk(reward[self.sample])
        if self.problem.pairs:
            suspects = (_beyond(reward, low, high) > _FAR * (high - low)).nonzero()[0]
        else:
            before = np.concatenate([reward[1:2], reward[:-1]]) if len(reward) > 1 else reward
            step, rests = _steps(before[self.sample], reward[self.sample])
            width = self.slack * (high - low)
            bulk = _Bulk(low, high, width, width if rests else self.slack * step, rests)
            odd = _odd(before[:, None], reward[:, None], bulk)
            values = _suspects(before, reward, odd, bulk)
            suspects = _holding(reward, values)
        if not len(suspects):
            return suspects, reward[suspects]
        sizes = reward[suspects] - (low + high) / 2
        typical = np.sort(reward[self.sample])[len(self.sample) // 2].clip(low, high)
        modest = _modest(reward[suspects], max(high, -low))
        if self.problem.pairs:
            return self._wild_on_outcomes(suspects, sizes, modest, typical)
        placed = ~np.isin(suspects, skipped)
        real = np.zeros_like(placed)
        # A false bonus draws the visits that refute it, but a false penalty keeps them away. And a
        # rig whose other readings are wild gets the benefit of the doubt only at a termination.
        credible = modest & (self.ended[suspects] | (sizes > 0) & (not len(skipped)))
        real[placed] = self._real(suspects[placed], sizes[placed], credible[placed])
        real |= placed & modest & self._jolted(suspects)
        unpaid = low == high and not self.ended.any()
        asked = np.flatnonzero(placed & modest)
        for own, alike in _by_size(sizes[asked]):
            paid, bonus = suspects[asked[alike]], sizes[asked[own]][0] > 0
            real[asked[own]] |= self._timed(paid) or (bonus and self._earned(paid, unpaid))
        real &= np.abs(sizes) < _ABSURD
        wild, sound = suspects[~real], np.setdiff1d(self.sample, np.union1d(suspects, skipped))
        if not (len(wild) and len(sound)):
            return wild, np.full(len(wild), typical)
        parts = np.array_split(wild, 1 + len(wild) // _SAMPLE)
        nearest = np.concatenate([self._distances(part, sound).argmin(1) for part in parts])
        return wild, reward[sound[nearest]]

    def mends_exactly(self) -> bool:
        """Whether a like step's reward is the true one, and no mere guess."""
        low, high = _bulk(self.reward[self.sample])
        return bool(self.problem.pairs or low == high)

    def _find_suspects(self) -> None:
        codec = self.problem.observations
        low, high = _bulk(self.next_obs[self.sample])
        steps, rests = _steps(self.obs[self.sample], self.next_obs[self.sample])
        self.steps = self.slack * steps
        # A column that mostly rests at one value has no scale of its own, so it borrows one.
        quartiles = np.quantile(self.next_obs[self.sample], [0.25, 0.5, 0.75], 0, method="lower")
        flat = rests & (quartiles[1:] == quartiles[:-1]).any(0)
        allowed = codec.high.numpy(force=True).astype(float) - codec.low.numpy(force=True)
        borrowed = np.where(allowed < _ABSURD, allowed, max((high - low).max(), 1))
        width = np.maximum(self.slack * (high - low), flat * borrowed)
        bulks = _Bulk(low, high, width, np.where(rests, width, self.steps), rests)
        odd = _odd(self.obs, self.next_obs, bulks)
        for column in codec.continuous if len(odd) else ():
            bulk = _Bulk(*(part[column] for part in bulks))
            values = _suspects(self.obs[:, column], self.next_obs[:, column], odd, bulk)
            if len(values):
                self.suspects[column] = values, bulk

    def _jolted(self, rows: np.ndarray) -> np.ndarray:
        """Whether a column that is not suspect leaps in each row, if such rows are rare."""
        asked, usual = (each.max(1) > _LEAP for each in (self._shocks(rows), self._usual_shocks))
        return asked & (usual.sum() <= 4 * _tail(len(usual)))

    def _shaken(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Whether most suspects of each one's size come while the other columns are lively."""
        asked, usual = (np.square(each).sum(1) for each in (self._shocks(rows), self._usual_shocks))
        lively, shaken = asked > np.quantile(usual, _NEW), np.zeros(len(rows), bool)
        for own, alike in _by_size(sizes):
            hits, count = lively[alike].sum(), alike.sum()
            chance = scipy.special.bdtrc(hits - 1, count, 1 - _NEW)
            shaken[own] = 2 * hits > count and chance < _LUCK
        return shaken

    @cached_property
    def _usual_shocks(self) -> np.ndarray:
        return self._shocks(self.sample)

    def _shocks(self, rows: np.ndarray) -> np.ndarray:
        """Each column's change over its usual largest, or 0 for a suspect reading."""
        before, after = self.obs[rows], self.next_obs[rows]
        shocks = np.abs(after.astype(float) - before) / np.maximum(self.steps, 1 / _ABSURD)
        for column, (values, _) in self.suspects.items():
            for readings in (before, after):
                shocks[_holding(readings[:, column], values), column] = 0
        return shocks

    def _wild_on_outcomes(
        self, suspects: np.ndarray, sizes: np.ndarray, modest: np.ndarray, typical: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """On a finite problem, a place is one exact (s, a, s′), and its other visits decide."""
        parts = np.column_stack([self.obs, self.action, self.next_obs, self.ended])
        places = (parts * np.random.default_rng(0).random(parts.shape[1])).sum(1)  # a hash
        known, place = np.unique(places[suspects], return_inverse=True)
        visiting = _holding(places, known)
        visited = known.searchsorted(places[visiting])
        visits, (sure, new) = np.bincount(visited), np.zeros((2, len(suspects)), bool)
        classes = list(_by_size(sizes))
        for own, alike in classes:
            paid = np.bincount(place[alike], minlength=len(known))
            usual = paid > _USUAL * visits
            believed = modest[own] & (2 * usual[place[alike]].sum() > alike.sum())
            runs = place[alike][np.diff(suspects[alike], prepend=-2) > 1]
            repeats = np.bincount(runs, minlength=len(known)) - 1
            chance = len(runs) * scipy.special.bdtrc(
                repeats - 1, len(runs) - 1, visits / len(places)
            )
            at, often = place[own], usual | (paid > np.maximum(1, _USUAL * visits / 2))
            new[own] = often[at] & believed
            sure[own] = (chance[at] * len(classes) < _LUCK) | new[own] & (len(runs) > 1)
        real = self._with_doubts(suspects, sure, new) & (np.abs(sizes) < _ABSURD)
        wild = suspects[~real]
        sound = ~np.isin(visiting, wild)
        mended = np.full(len(known), typical)
        paying, first = np.unique(visited[sound], return_index=True)
        mended[paying] = self.reward[visiting[sound][first]]
        return wild, mended[place[~real]]

    def _real(self, suspects: np.ndarray, sizes: np.ndarray, modest: np.ndarray) -> np.ndarray:
        """Which suspects are real: those of one size lie together, or are `modest` and new."""
        sure, new = np.zeros((2, len(suspects)), bool)
        others = np.setdiff1d(self.sample, suspects)
        classes = list(_by_size(sizes)) if len(others) > 1 else []
        for own, alike in classes:
            visits = self._visits(suspects[alike])
            visits = visits[_spread(len(visits), _QUERIES)]
            apart = self._distances(visits, others)
            if _chance_to_gather(self._distances(visits, visits), apart) * len(classes) < _LUCK:
                sure[own] = True
            elif modest[own].any():
                new[own] = modest[own] & (np.median(apart.min(1)) > self._lonely(others))
        return self._with_doubts(suspects, sure, new)

    def _timed(self, paid: np.ndarray) -> bool:
        """Whether the rows `paid` all come at one step of their episodes, as a payout does."""
        steps = self.step[paid]
        return len(steps) > 1 and steps.min() == steps.max() >= 0

    def _earned(self, paid: np.ndarray, unpaid: bool) -> bool:
        """Whether the bonuses in the rows `paid` have a cause. `unpaid` if nothing else pays."""
        visits = self._visits(paid)
        if unpaid and len(visits) <= max(_FEW, _LASTING * len(paid)):  # there is nothing to spoil
            return True
        # A speed or a distance that pays is one column, which distances over all of them miss.
        others, reached = self.next_obs[self.sample], self.next_obs[visits]
        between = (others >= reached.min(0)) & (others <= reached.max(0))
        share = ((between.sum(0) + 1) / (len(others) + 1)).min()
        chance = scipy.special.bdtrc(len(visits) - 2, len(visits), share)
        return bool(chance * others.shape[1] < _LUCK and share < _NARROW)

    def _with_doubts(self, suspects: np.ndarray, sure: np.ndarray, new: np.ndarray) -> np.ndarray:
        """A sensor that is wild elsewhere gets the benefit of the doubt only at a termination."""
        return sure | new & (self.ended[suspects] | (sure | new).all())

    def _lonely(self, rows: np.ndarray) -> float:
        """A distance to the nearest other row that few of `rows` exceed."""
        apart = self._distances(rows[_spread(len(rows), _QUERIES)], rows)
        return np.quantile(np.partition(apart, 1, axis=1)[:, 1], _NEW)

    def _visits(self, rows: np.ndarray) -> np.ndarray:
        """The first row of each run of steps among `rows`, which may have been shuffled."""
        reached = {row.tobytes() for row in self.next_obs[rows]}
        first = [row.tobytes() not in reached for row in self.obs[rows]]
        return rows[first] if any(first) else rows[np.diff(rows, prepend=-2) > 1]

    def _distances(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Between the places where steps were taken. An ending is far from all that go on."""
        places = (self._places(each) * self._gain for each in (rows, others))
        squares = scipy.spatial.distance.cdist(*places, "sqeuclidean")
        return squares + len(self._gain) * (self.ended[rows, None] != self.ended[others])

    def _places(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([self.obs[rows], self.action[rows]])

    @cached_property
    def _gain(self) -> np.ndarray:
        low, high = _bulk(self._places(self.sample))
        return 1 / np.where(high > low, high - low, np.inf)


def _chance_to_gather(among: np.ndarray, apart: np.ndarray) -> float:
    """That rows drawn at random lie this close: from their distances to each other and the rest."""
    count, others = apart.shape
    if count < 2:
        return 1.0
    fellow = np.partition(among, 1, axis=1)[:, 1:2]
    nearer = ((apart < fellow).sum(1) + (apart <= fellow).sum(1) + 1) / 2
    surprise = -np.log(-np.expm1(-(count - 1) * nearer / others))
    # Fisher's method, at half the count since neighbours come in pairs.
    return (
        scipy.special.gammaincc(count / 2, surprise.sum() / 2) if surprise.mean() > _CLOSE else 1.0
    )


def _odd(before: np.ndarray, after: np.ndarray, bulk: _Bulk) -> np.ndarray:
    """The rows with a far reading or a long step: one quick pass, which leaves few to examine."""
    found = []
    with np.errstate(over="ignore"):
        least, most, leap = np.array([*bulk.fences(), _LEAP * bulk.step], np.float32)
        for first in range(0, len(after), _CHUNK):
            start, end = before[first : first + _CHUNK], after[first : first + _CHUNK]
            far = (np.minimum(start, end) < least) | (np.maximum(start, end) > most)
            found.append(first + np.flatnonzero(far | (np.abs(end - start) > leap)) // end.shape[1])
    return np.unique(np.concatenate(found))


def _suspects(before: np.ndarray, after: np.ndarray, odd: np.ndarray, bulk: _Bulk) -> np.ndarray:
    """A column's suspect values, from its readings at the two ends of each step."""
    ends = before[odd], after[odd]
    spikes = after[:0] if bulk.rests else _spikes(*ends, bulk)
    if len(spikes):  # a value that ordinary steps reach too is a real one, such as an end stop
        held = np.union1d(_holding(before, spikes), _holding(after, spikes))
        start, end = before[held], after[held]
        ordinary = ~_leaps(start, end, bulk) & (start != end)
        spikes = np.setdiff1d(spikes, [start[ordinary], end[ordinary]])
    return np.union1d(_stranded(*ends, bulk), spikes)


def _stranded(before: np.ndarray, after: np.ndarray, bulk: _Bulk) -> np.ndarray:
    """The values far from the bulk that no chain of ordinary steps joins to it."""
    least, most = bulk.fences()
    rows = (np.minimum(before, after) < least) | (np.maximum(before, after) > most)
    if not rows.any():
        return after[:0]
    ends = np.stack([before[rows], after[rows]])
    values, nodes = np.unique(ends, return_inverse=True)
    near = (least <= values) & (values <= most)
    nodes = np.where(near[nodes], len(values), nodes).reshape(ends.shape)
    leaps = _leaps(ends[0], ends[1], bulk)
    parts = _parts(len(values) + 1, nodes[:, ~leaps])
    # An episode may start and stay at another operating point.
    apart = _modest(values, bulk.width) & ~np.isin(parts[:-1], parts[nodes[:, leaps]])
    apart &= bulk.rests | (np.bincount(parts)[parts[:-1]] > 1)
    return values[~near & ~apart & (parts[:-1] != parts[-1]) | (np.abs(values) > _ABSURD)]


def _spikes(before: np.ndarray, after: np.ndarray, bulk: _Bulk) -> np.ndarray:
    """The values that are reached by a leap, and left by a leap back."""
    least, most = bulk.fences()
    # Between two far readings, a sound one would look like a spike.
    near = (np.minimum(before, after) >= least) & (np.maximum(before, after) <= most)
    leaps = near & _leaps(before, after, bulk)
    if leaps.sum() < 2:
        return after[:0]
    start, end = before[leaps], after[leaps]
    up = end > start
    return np.union1d(np.intersect1d(end[up], start[~up]), np.intersect1d(end[~up], start[up]))


def _parts(nodes: int, edges: np.ndarray) -> np.ndarray:
    """The connected component of each node."""
    graph = scipy.sparse.coo_array((np.ones(edges.shape[1]), edges), shape=(nodes, nodes))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _holding(readings: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows that read one of the sorted `values`. `np.isin` would sort all the readings."""
    if not len(values):
        return np.empty(0, int)
    return np.flatnonzero(values[values[:-1].searchsorted(readings)] == readings)


def _leaps(before: np.ndarray, after: np.ndarray, bulk: _Bulk) -> np.ndarray:
    out = np.minimum(_beyond(before, bulk.low, bulk.high), _beyond(after, bulk.low, bulk.high))
    return np.abs(after.astype(float) - before) > _LEAP * bulk.step + (_GROWTH - 1) * out


def _modest(sizes: np.ndarray, scale: float) -> np.ndarray:
    return np.abs(sizes) <= max(_BONUS, _BONUS_WIDTHS * scale)


def _beyond(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.abs(values.astype(float) - values.clip(low, high))


def _bulk(values: np.ndarray) -> tuple[Any, Any]:
    """The least and the greatest of each column, without its tails."""
    ordered = np.sort(np.where(np.abs(values) > _ABSURD, 0, values), axis=0).astype(float)
    tail = min(_tail(len(values)), len(values) // 4)
    return ordered[tail], ordered[-1 - tail]


def _steps(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest usual change of each column, and whether it mostly rests."""
    moves = np.sort(np.abs(after.astype(float) - before), axis=0)
    return moves[-1 - min(2 * _tail(len(moves)), len(moves) // 4)], moves[len(moves) // 2] == 0


def _tail(rows: int) -> int:
    return max(_LEAST_TAIL, round(_TAIL * rows))


def _by_size(sizes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Masks of the suspects of each size, and of those within a class of it."""
    classes = np.floor(np.log2(np.abs(sizes) + 1e-300)) + 1e4 * np.sign(sizes)
    for size in np.unique(classes):
        yield classes == size, np.abs(classes - size) <= 1


def _spread(n: int, most: int) -> np.ndarray:
    """At most `most` of `n` places, evenly but with no period for a fault to fall in with."""
    if n <= most:
        return np.arange(n)
    edges = np.arange(most + 1) * n // most
    return edges[:-1] + (np.arange(most) ** 2 * 0.618034 % 1 * np.diff(edges)).astype(int)
