"""Gymnasium spaces as rows of float32 columns, the one form that every component sees."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from mbrl_il.errors import InputError
from mbrl_il.randomness import Rng, uniform

MAX_COLUMNS = 2048
MAX_FEATURES = 16_384  # a network's inputs: one for each number, or each value of a discrete one
MAX_EXACT_INTEGER = 2**24  # float32 holds every integer up to here
_SMALL = 4  # values of a column, up to which one gather beats an operation for each column

Path = tuple[int | str, ...]


class Codec:
    """Converts between the values of a space and rows [..., width].

    A column holds one number in the space's own units. A `Discrete(3, start=10)` is one column
    that holds 10, 11 or 12. `sizes` has the number of values of each column, or 0 for a `Box`
    and for the `quantities`: discrete columns that are treated as numbers, and rounded on leaving.
    """

    emphasis: Tensor | float = 1.0  # the scale of each continuous column as a network's input

    def __init__(
        self,
        space: spaces.Space,
        role: str = "obs",
        device: str = "cpu",
        quantities: Sequence[int] = (),
    ) -> None:
        self.space, self.role, self.device = space, role, device
        self.quantities = list(quantities)
        self._leaves = list(_leaves(space, (), role))
        self.width = sum(math.prod(_shape(leaf)) for _, leaf in self._leaves)
        if not 0 < self.width <= MAX_COLUMNS:
            raise InputError(
                f"The {role} space has {self.width} numbers; 1 to {MAX_COLUMNS} are supported."
            )
        low, high, sizes = np.concatenate([_bounds(leaf) for _, leaf in self._leaves], axis=1)
        if np.abs([low, high])[:, sizes > 0].max(initial=0) > MAX_EXACT_INTEGER:
            raise InputError(f"The {role} space {space} has integers beyond {MAX_EXACT_INTEGER}.")
        sizes[self.quantities] = 0
        limits: Any = _within(low, high) if role == "action" else (low, high)
        self._low, self._high = limits
        self.low = torch.tensor(self._low, dtype=torch.float32, device=device)
        self.high = torch.tensor(self._high, dtype=torch.float32, device=device)
        middle = np.where(sizes > 0, 0, np.nan_to_num(low) / 2 + np.nan_to_num(high) / 2)
        self._middle = torch.tensor(middle, dtype=torch.float32, device=device)
        self.sizes = tuple(int(size) for size in sizes)
        self.names = tuple(name for leaf in self._leaves for name in _names(role, *leaf))
        self.continuous = [column for column, size in enumerate(self.sizes) if not size]
        self.categorical = [column for column, size in enumerate(self.sizes) if size]
        self.finite = not self.continuous
        self.count = math.prod(self.sizes)  # the number of distinct values; 0 unless finite
        self._one_hot = None  # for many small columns: each feature's column and value
        if len(self.categorical) > 2 and sum(self.sizes) <= _SMALL * len(self.categorical):
            pairs = [(c, value) for c in self.categorical for value in range(self.sizes[c])]
            self._one_hot = tuple(
                torch.tensor(each, device=device) for each in zip(*pairs, strict=True)
            )

    @cached_property
    def feature_width(self) -> int:
        width = len(self.continuous) + sum(self.sizes)
        if width > MAX_FEATURES:
            raise InputError(
                f"The {self.role} space {self.space} would give a network {width:,} inputs, one "
                f"for each value of each discrete column; {MAX_FEATURES:,} are supported. If the "
                "values are quantities, such as a converter's counts, declare them as a Box."
            )
        return width

    @property
    def feature_columns(self) -> list[int]:
        """The column behind each of the `features`."""
        return self.continuous + [c for c in self.categorical for _ in range(self.sizes[c])]

    def __deepcopy__(self, memo: dict) -> "Codec":
        return self  # immutable, so snapshots share it

    def encode(self, value: Any) -> np.ndarray:
        """A fresh array: [width] for one value, or [B, width] for a batch as vector envs give."""
        parts = []
        for path, leaf in self._leaves:
            part = value
            for key in path:
                part = part[key]
            part, shape = np.array(part, dtype=np.float32), _shape(leaf)
            batch_axes = part.ndim - len(shape)
            if batch_axes not in (0, 1) or part.shape[batch_axes:] != shape:
                raise InputError(f"Got {self.role} of shape {part.shape} for the space {leaf}.")
            parts.append(part.reshape(*part.shape[:batch_axes], math.prod(shape)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def decode(self, rows: np.ndarray) -> Any:
        """The inverse of `encode`, in the space's own dtypes. An action is kept in its space."""
        acting = self.role == "action"

        def convert(part: np.ndarray, leaf: spaces.Space) -> Any:
            floating = leaf.dtype is not None and leaf.dtype.kind == "f"
            value = (part if floating else part.round()).astype(leaf.dtype)
            if acting and isinstance(leaf, spaces.Box) and value.dtype != np.float32:
                value = value.clip(leaf.low, leaf.high)  # its limits may hold no float32 at all
            return value[()]

        legal = np.minimum(np.maximum(rows, self._low), self._high) if acting else rows
        return self._assemble(legal, convert)

    def structure(self, rows: Tensor) -> Any:
        """Rows as tensors shaped like the space: int64 where it is discrete."""
        return self._assemble(
            rows, lambda part, leaf: part if isinstance(leaf, spaces.Box) else part.round().long()
        )

    def index(self, rows: Tensor) -> Tensor:
        """Each row's number, from 0 to `count` - 1. Finite spaces only."""
        digits = (rows - self.low).long()
        index = digits[..., 0]
        for column in range(1, self.width):
            index = index * self.sizes[column] + digits[..., column]
        return index

    def rows(self, index: Tensor) -> Tensor:
        """The inverse of `index`."""
        digits = []
        for size in self.sizes[:0:-1]:
            digits.append(index % size)
            index = index // size
        return torch.stack([index, *digits[::-1]], dim=-1) + self.low

    def all_rows(self) -> Tensor:
        """Every value of a finite space, in the order of `index`."""
        return self.rows(torch.arange(self.count, device=self.device))

    def features(self, rows: Tensor) -> Tensor:
        """Network inputs [..., feature_width]: the continuous columns, then one-hot blocks."""
        if not self.categorical:
            return rows
        parts = [rows[..., self.continuous]] if self.continuous else []
        digits = rows - self.low
        if self._one_hot:
            columns, values = self._one_hot
            parts.append((digits.index_select(digits.dim() - 1, columns) == values).to(rows.dtype))
        else:
            for column in self.categorical:
                values = torch.arange(self.sizes[column], device=rows.device)
                parts.append((digits[..., column, None] == values).to(rows.dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def centred(self, rows: Tensor) -> Tensor:
        """The `features` of a bounded space, less the middle of each continuous column."""
        return self.features(rows - self._middle)

    def sample(self, shape: tuple[int, ...], rng: Rng) -> Tensor:
        """Uniform rows [*shape, width] of a bounded space."""
        discrete = torch.tensor(self.sizes, device=self.device) > 0
        offset = uniform((*shape, self.width), rng) * (self.high - self.low + discrete)
        return torch.minimum(self.low + torch.where(discrete, offset.floor(), offset), self.high)

    def example(self, n: int) -> Tensor:
        """`n` equal rows that lie in the space, even if it is unbounded."""
        return self.low.new_ones(n, self.width).clamp(self.low, self.high)

    def _assemble(self, rows: Any, convert: Callable[[Any, spaces.Space], Any]) -> Any:
        start = 0

        def build(space: spaces.Space) -> Any:
            nonlocal start
            if isinstance(space, spaces.Dict):
                return {key: build(child) for key, child in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(build(child) for child in space)
            first, start = start, start + math.prod(_shape(space))
            return convert(rows[..., first:start].reshape(rows.shape[:-1] + _shape(space)), space)

        return build(self.space)


def action_codec(space: spaces.Space, device: str = "cpu") -> Codec:
    """The codec of an action space, which must be flat and bounded."""
    if isinstance(space, spaces.Tuple | spaces.Dict):
        raise InputError(f"Actions must be Discrete, MultiDiscrete or a bounded Box, not {space}.")
    codec = Codec(space, "action", device)
    if not bool((codec.high - codec.low).isfinite().all()):
        raise InputError(f"The action space {space} is unbounded. Exploration needs finite limits.")
    return codec


def _shape(leaf: spaces.Space) -> tuple[int, ...]:
    return leaf.shape or ()


def _leaves(space: spaces.Space, path: Path, role: str) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _leaves(child, (*path, key), role)
    elif isinstance(space, spaces.Box) and _is_image(space):
        raise InputError(
            f"The {role} space, a Box of shape {space.shape}, looks like an image. "
            "Images are not supported: wrap the env so that it returns a vector of features."
        )
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield path, space
    else:
        raise InputError(
            f"The {role} space {space} is not supported. Use Discrete, Box, MultiDiscrete, "
            "MultiBinary, or a Tuple or Dict of these."
        )


def _is_image(box: spaces.Box) -> bool:
    axes, size = len(box.shape), math.prod(box.shape)
    if box.dtype is not None and box.dtype.kind != "f" and box.high.max(initial=0) < 255:
        return False  # a board
    return (axes >= 2 and box.dtype == np.uint8 and size >= 64) or (axes >= 3 and size > 256)


def _within(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The widest float32 limits inside these, or the nearest where there are none."""
    with np.errstate(over="ignore"):
        near_low, near_high = low.astype(np.float32), high.astype(np.float32)
    inner_low = np.where(near_low < low, np.nextafter(near_low, near_high), near_low)
    return inner_low, np.where(near_high > high, np.nextafter(near_high, inner_low), near_high)


def _bounds(leaf: spaces.Space) -> np.ndarray:
    """The lowest value, highest value and number of values of each column: [3, columns]."""
    if isinstance(leaf, spaces.Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel(), np.zeros(leaf.low.size)], float)
    if isinstance(leaf, spaces.Discrete):
        low, size = np.ravel(leaf.start), np.ravel(leaf.n)
    elif isinstance(leaf, spaces.MultiDiscrete):
        low, size = leaf.start.ravel(), leaf.nvec.ravel()
    else:
        size = np.full(math.prod(_shape(leaf)), 2)
        low = 0 * size
    return np.array([low, low.astype(float) + size - 1, size], float)


def _names(role: str, path: Path, leaf: spaces.Space) -> list[str]:
    stem = "_".join([role, *map(str, path)])
    return [f"{stem}_{i}" for i in range(math.prod(_shape(leaf)))] if _shape(leaf) else [stem]
