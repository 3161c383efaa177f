"""Real transitions, and the append-only dataset that aggregates them."""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mbrl_il.randomness import Rng, integers

SCALAR_COLUMNS = ("reward", "terminated", "weight", "truncated", "step", "exploratory")
_COLUMNS = ("obs", "action", "next_obs", *SCALAR_COLUMNS)


@dataclass(frozen=True)
class Transitions:
    """A batch of B steps. Observations and actions are rows of their `Codec`."""

    obs: Tensor  # [B, obs width]
    action: Tensor  # [B, action width]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, obs width]
    terminated: Tensor  # [B] bool; a time limit is not a termination
    weight: Tensor  # [B], the row's weight in a loss
    truncated: Tensor = None  # type: ignore[assignment]  # [B] bool; by default False
    step: Tensor = None  # type: ignore[assignment]  # [B] steps since the reset; by default -1
    exploratory: Tensor = None  # type: ignore[assignment]  # [B] bool; by default False
    notes: dict[str, Tensor] = field(default_factory=dict)  # per-row values that a loss caches
    action_mask: Tensor | None = None  # [B, flags] bool, of `obs`; all False where it is not known

    def __post_init__(self) -> None:
        for name, default in (("truncated", False), ("step", -1), ("exploratory", False)):
            if getattr(self, name) is None:
                filled = torch.full(self.reward.shape, default, device=self.reward.device)
                object.__setattr__(self, name, filled)

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: slice | Tensor) -> "Transitions":
        return self.map(lambda column: column[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Transitions":
        """Apply `change` to every column."""
        columns = {name: change(getattr(self, name)) for name in _columns(self)}
        return Transitions(**columns, notes={k: change(note) for k, note in self.notes.items()})

    def masked_like(self, other: "Transitions") -> "Transitions":
        """With unknown masks, if `other` has masks and these rows have none."""
        if self.action_mask is not None or other.action_mask is None:
            return self
        unknown = other.action_mask.new_zeros(len(self), other.action_mask.shape[1])
        return replace(self, action_mask=unknown)

    def noted(self, **notes: Tensor) -> "Transitions":
        return replace(self, notes=self.notes | notes)

    def follows(self) -> Tensor:
        """Whether each row continues the episode of the row before it: [B]."""
        linked = (self.next_obs[:-1] == self.obs[1:]).all(-1) & (self.step[1:] != 0)
        ended = (self.terminated | self.truncated)[:-1]
        return torch.cat([torch.zeros_like(self.terminated[:1]), linked & ~ended])

    def ages(self) -> Tensor:
        """How many rows lead up to each one without a break: [B]."""
        index = torch.arange(len(self), device=self.reward.device)
        return index - (index * ~self.follows()).cummax(0).values

    def to_matrix(self) -> Tensor:
        """One float32 row a step: obs, action, next_obs, then the scalar columns."""
        return torch.column_stack([getattr(self, name).float() for name in _COLUMNS])

    @staticmethod
    def from_matrix(matrix: Tensor, obs_width: int) -> "Transitions":
        """The inverse of `to_matrix`."""
        action_width = matrix.shape[1] - 2 * obs_width - len(SCALAR_COLUMNS)
        obs, action, next_obs, scalars = matrix.split(
            [obs_width, action_width, obs_width, len(SCALAR_COLUMNS)], dim=1
        )
        reward, terminated, weight, truncated, step, exploratory = scalars.unbind(1)
        flags = truncated > 0, step.long(), exploratory > 0
        return Transitions(obs, action, reward, next_obs, terminated > 0, weight, *flags)

    @staticmethod
    def concatenate(batches: Sequence["Transitions"]) -> "Transitions":
        like = max(batches, key=lambda batch: batch.action_mask is not None)
        batches = [batch.masked_like(like) for batch in batches]
        columns: dict[str, Any] = {
            name: torch.cat([getattr(batch, name) for batch in batches]) for name in _columns(like)
        }
        return Transitions(**columns)


class Dataset:
    """D of Algorithm 1: every round's batch, in order. Appending costs only the new rows."""

    _replaced: tuple[Tensor, Transitions] | None = None  # the places and rows that `mend` covers

    def __init__(self, *batches: Transitions) -> None:
        self.offsets = [0]  # batch i is rows offsets[i] to offsets[i + 1]
        self._store: Transitions
        for batch in batches:
            self.append(batch)

    def __len__(self) -> int:
        return self.offsets[-1]

    @property
    def rounds(self) -> int:
        return len(self.offsets) - 1

    @property
    def masked(self) -> bool:
        """Whether any batch came with action masks."""
        return self.rounds > 0 and self._store.action_mask is not None

    def append(self, batch: Transitions) -> None:
        start, end = len(self), len(self) + len(batch)
        if self.rounds:
            self._store, batch = self._store.masked_like(batch), batch.masked_like(self._store)
        if not self.rounds or end > len(self._store):
            like = self._store if self.rounds else replace(batch, notes={})
            grown = like.map(lambda column: column.new_empty((2 * end, *column.shape[1:])))
            _copy(like[:start], grown[:start])
            self._store = grown
        _copy(batch, self._store[start:end])
        self.offsets.append(end)

    def follow(self, source: "Dataset", after: int = 0) -> None:
        """Hold the rounds of `source`, mended as they are now, `after` this many of its own."""
        for index in range(self.rounds - after, source.rounds):
            self.append(source.batch(index))
        if source._replaced:
            places, originals = source._replaced
            self._put(places + self.offsets[after], originals)
            self.mend(places + self.offsets[after], source._store[places])

    def mend(self, places: Tensor, stand_ins: Transitions) -> None:
        """Show `stand_ins` at the sorted `places`, and every other row as it was appended."""
        if self._replaced:
            self._put(*self._replaced)
        self._replaced = places, self._store[places]
        self._put(places, stand_ins)

    def showing(self, rows: Transitions) -> "Dataset":
        """These rounds, with `rows` in the place of `all`. Do not append to it."""
        other = copy.copy(self)
        other._store, other.offsets = rows, list(self.offsets)
        return other

    def edition(self, rows: int) -> int:
        """A number that changes when `mend` changes any of the first `rows` rows; at first 0.

        Whatever reads each row only once should start again when it does.
        """
        if not self._replaced:
            return 0
        places = self._replaced[0][self._replaced[0] < rows]
        parts = places, self._store.reward[places], self._store.obs[places]
        return zlib.crc32(b"".join(part.numpy(force=True).tobytes() for part in parts))

    def all(self) -> Transitions:
        """A view of every row. Do not write to it."""
        return self._store[: len(self)]

    def batch(self, index: int) -> Transitions:
        """The rows of one round, counted from 0."""
        return self._store[self.offsets[index] : self.offsets[index + 1]]

    def latest(self) -> Transitions:
        return self.batch(self.rounds - 1)

    def sample(self, n: int, rng: Rng) -> Transitions:
        """`n` rows, uniformly and with replacement."""
        return self._store[integers(len(self), (n,), rng)]

    def pool(self, limit: int, rng: Rng) -> Transitions:
        """Every row, or `limit` of them in order, so that a round's cost stops growing."""
        if len(self) <= limit:
            return self.all()
        return self._store[self.pool_index(limit, rng)]

    def pool_index(self, limit: int, rng: Rng) -> Tensor:
        """The places of the rows that `pool` would give."""
        if len(self) <= limit:
            return torch.arange(len(self), device=rng.device)
        return integers(len(self), (limit,), rng).sort().values

    def starts(self) -> Tensor:
        """The first observation of each episode."""
        rows = self.all()
        return rows.obs[rows.step == 0]

    def _put(self, places: Tensor, rows: Transitions) -> None:
        rows = rows.masked_like(self._store)
        for name in _columns(self._store):
            column = getattr(self._store, name)
            column[places] = getattr(rows, name).to(column)


class Cursor:
    """A reader's place in a dataset, so that it reads each row once."""

    def __init__(self) -> None:
        self.read = self.edition = 0

    def advance(self, data: Dataset) -> int:
        """The first row not yet read. It is 0 again after a row that was read has been mended."""
        first = self.read if data.edition(self.read) == self.edition else 0
        self.read, self.edition = len(data), data.edition(len(data))
        return first


def _columns(rows: Transitions) -> tuple[str, ...]:
    return _COLUMNS if rows.action_mask is None else (*_COLUMNS, "action_mask")


def _copy(source: Transitions, target: Transitions) -> None:
    for name in _columns(target):
        getattr(target, name).copy_(getattr(source, name))
