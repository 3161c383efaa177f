"""What is known of a task in advance."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from gymnasium import Env, Space
from torch import Tensor

from mbrl_il.errors import InputError
from mbrl_il.goals import Goal
from mbrl_il.spaces import Codec, action_codec
from mbrl_il.window import Window

MAX_TABLE_PAIRS = 5_000_000

Rule = Callable[[Any, Any, Any], Any]  # batches of (s, a, s'), shaped like their spaces -> [B]


class Quantities(NamedTuple):
    """What is declared as discrete, and is treated as numbers."""

    observations: tuple[int, ...] = ()  # columns
    action: bool = False


@dataclass(frozen=True)
class Problem:
    """All that a component may know in advance. It never holds the true dynamics."""

    observation_space: Space
    action_space: Space
    gamma: float = 0.99
    reward: Rule | None = None
    terminated: Rule | None = None
    _: KW_ONLY
    device: str = "cpu"
    window: Window | None = None  # with one, the observation space is that of its states
    quantities: Quantities = Quantities()
    goal: Goal | None = field(default=None, repr=False, compare=False)  # not stored
    observations: Codec = field(init=False, repr=False, compare=False)
    actions: Codec = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.gamma < 1:
            raise InputError(f"gamma must be at least 0 and below 1, not {self.gamma}.")
        columns, acts = self.quantities
        actions = action_codec(self.action_space, self.device)
        if acts:
            actions = Codec(self.action_space, "action", self.device, actions.categorical)
        object.__setattr__(
            self, "observations", Codec(self.observation_space, "obs", self.device, columns)
        )
        object.__setattr__(self, "actions", actions)
        if self.window and not self.window.finite:
            self.observations.emphasis = self.window.emphasis()

    def __deepcopy__(self, memo: dict) -> "Problem":
        return self  # immutable, so snapshots share it

    @property
    def plain(self) -> "Problem":
        """The problem as the env poses it, with no window."""
        return self._plain if self.window else self

    @cached_property
    def _plain(self) -> "Problem":
        assert self.window
        return replace(self, observation_space=self.window.observations.space, window=None)

    def through(self, window: Window | None) -> "Problem":
        """The problem whose observations are the states of `window`."""
        if window is None:
            return self.plain
        return replace(self, observation_space=window.space, window=window)

    def counting(self, columns: Sequence[int] = (), action: bool = False) -> "Problem":
        """The plain problem, with these `Quantities`."""
        wanted = Quantities(tuple(columns), action)
        return self.plain if wanted == self.quantities else replace(self.plain, quantities=wanted)

    @property
    def pairs(self) -> int:
        """The number of state-action pairs; 0 unless both spaces are finite."""
        return self.observations.count * self.actions.count

    def suits_table(self, steps: int = 0) -> bool:
        """A table suits states that have no parts to generalise over, or few enough to visit."""
        visitable = self.observations.width == 1 or self.pairs <= max(2000, steps)
        return 0 < self.pairs <= MAX_TABLE_PAIRS and visitable

    def require_table(self, who: str) -> None:
        """Raise unless every state and action can be listed."""
        if not self.pairs:
            raise InputError(
                f"{who} needs finite observation and action spaces, "
                f"not {self.observation_space} and {self.action_space}."
            )
        if self.pairs > MAX_TABLE_PAIRS:
            raise InputError(
                f"{who} takes at most {MAX_TABLE_PAIRS:,} state-action pairs, not {self.pairs:,}."
            )

    def require_spaces(self, other: "Env | Problem") -> None:
        """Refuse spaces whose rows would mean something else than ours. Box limits may differ."""
        for ours, space in (
            (self.observations, other.observation_space),
            (self.actions, other.action_space),
        ):
            its, discrete = Codec(space, ours.role, self.device), ours.categorical
            same_columns = (its.names, its.sizes) == (ours.names, ours.sizes)
            if not (same_columns and its.low[discrete].equal(ours.low[discrete])):
                raise InputError(
                    f"Its {ours.role} space is {space}, but the agent needs the {ours.role} "
                    f"space {ours.space}."
                )

    def pair_index(self, obs: Tensor, action: Tensor) -> Tensor:
        """Each pair's number, from 0 to `pairs` - 1. Finite spaces only."""
        return self.observations.index(obs) * self.actions.count + self.actions.index(action)

    def pair_rows(self, pair: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `pair_index`: observations and actions."""
        count = self.actions.count
        return self.observations.rows(pair // count), self.actions.rows(pair % count)
