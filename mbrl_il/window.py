"""A state for a system whose observation is not one: the observation and the last few steps."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from mbrl_il.data import Transitions
from mbrl_il.spaces import Codec


class Window:
    """Builds rows that hold the observation, past observations and past actions, newest first.

    A past observation is held as its change to the next one, since successive levels are nearly
    collinear. A last column says how much of the window the episode has filled. On a finite
    problem the past is held as categories instead, so that a table can list it. In either form,
    what lies before the episode's start is 0.

    Args:
        past_observations: How many are held.
        past_actions: Likewise.
        columns: Those of the observation whose past is held. By default all.
        horizon: If every episode ends after this many steps, the last column counts up to it, as a
            clock. Not on a finite problem.
    """

    def __init__(
        self,
        observations: Codec,
        actions: Codec,
        past_observations: int,
        past_actions: int,
        columns: Sequence[int] | None = None,
        horizon: int = 0,
    ) -> None:
        self.observations, self.actions = observations, actions
        self.past_observations, self.past_actions = past_observations, past_actions
        self.columns = list(range(observations.width) if columns is None else columns)
        self.horizon, self.length = horizon, max(past_observations, past_actions, horizon)
        self.finite = observations.finite and actions.finite
        owners = range(observations.width) if self.finite else observations.feature_columns
        self._held = [place for place, column in enumerate(owners) if column in self.columns]
        action_width = actions.width if self.finite else actions.feature_width
        self._parts = [
            observations.width,
            past_observations * len(self._held),
            past_actions * action_width,
            int(not self.finite),
        ]
        self.width = sum(self._parts)
        self._held_index = torch.tensor(self._held, dtype=torch.long, device=observations.device)
        # From the newest changes to the continuous columns that they are of.
        continuous = len(observations.continuous)
        changed = [place for place in self._held if place < continuous and past_observations]
        self._changed = torch.eye(continuous, device=observations.device)[changed]

    def __deepcopy__(self, memo: dict) -> "Window":
        return self  # immutable, so snapshots share it

    @property
    def sizes(self) -> list:
        """The constructor's arguments after the codecs."""
        sizes = [self.past_observations, self.past_actions, self.columns]
        return [*sizes, self.horizon] if self.horizon else sizes

    @property
    def space(self) -> spaces.Space:
        """Of the states. A flat Box stays one, with the observation as its first numbers."""
        plain, extra = self.observations.space, self.width - self.observations.width
        if self.finite:
            sizes = [self.observations.sizes[column] for column in self.columns]
            sizes = sizes * self.past_observations + [*self.actions.sizes] * self.past_actions
            return spaces.Tuple((plain, spaces.MultiDiscrete(np.add(sizes, 1))))
        past = spaces.Box(-np.inf, np.inf, (extra,))
        if not isinstance(plain, spaces.Box):
            return spaces.Tuple((plain, past))
        low, high = (
            bound.numpy(force=True) for bound in (self.observations.low, self.observations.high)
        )
        return spaces.Box(np.r_[low, past.low], np.r_[high, past.high])

    def places(self, steps: int) -> tuple[list[int], list[int]]:
        """The columns of a state that hold its last `steps` changes, and as many actions."""
        first, second = self._parts[0], self._parts[0] + self._parts[1]
        changes, actions = steps * len(self._held), steps * self.actions.feature_width
        return list(range(first, first + changes)), list(range(second, second + actions))

    def emphasis(self) -> Tensor:
        """For the continuous columns, so that a channel's whole past counts as one input.

        At full scale, a network tells rows apart by the noise in their past, and learns that.
        Successive changes are alike and add up, whereas actions may be independent.
        """
        seen, taken = max(self.past_observations, 1), max(self.past_actions, 1)
        scales = torch.tensor([1, 1 / seen, taken**-0.5, 1 if self.horizon else 1 / self.length])
        counts = torch.tensor([len(self.observations.continuous), *self._parts[1:]])
        return scales.repeat_interleave(counts).to(self.observations.device)

    def begin(self, obs: Tensor) -> Tensor:
        """The state at an episode's start."""
        return functional.pad(obs, (0, self.width - self.observations.width))

    def advance(self, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """The state after a step. `state` and `action` broadcast against `next_obs`."""
        shape = next_obs.shape[:-1]
        obs, *past, filled = state.expand(*shape, -1).split_with_sizes(self._parts, -1)
        newest = self._entries(obs, action.expand(*shape, -1), next_obs)
        parts = [next_obs]
        for entry, older in zip(newest, past, strict=True):
            if older.shape[-1]:
                parts += [entry, older[..., : older.shape[-1] - entry.shape[-1]]]
        return torch.cat([*parts, (filled + 1 / self.length).clamp(max=1)], -1)

    def states(self, rows: Transitions) -> Tensor:
        """The state before each of `rows`. It starts afresh wherever a row follows no other."""
        index, age = torch.arange(len(rows), device=rows.obs.device), rows.ages()
        newest = self._entries(rows.obs, rows.action, rows.next_obs)
        parts = [rows.obs]
        for entry, count in zip(newest, (self.past_observations, self.past_actions), strict=True):
            for lag in range(1, count + 1):
                parts.append(entry[(index - lag).clamp(min=0)] * (age >= lag)[:, None])
        filled = (age / self.length).clamp(max=1)[:, None]
        return torch.cat([*parts, filled[:, : self._parts[-1]]], -1)

    def is_last(self, state: Tensor) -> Tensor:
        """Whether the step from `state` reaches the horizon."""
        return state[..., -1] * self.length > self.horizon - 1.5

    def trend(self, state: Tensor) -> Tensor:
        """The last change of each continuous column of the observation, or 0 if it is not held."""
        first, changed = self.observations.width, len(self._changed)
        return state[..., first : first + changed] @ self._changed

    def state_errors(self, errors: Tensor) -> Tensor:
        """What errors in the next observation's continuous columns do to those of the state."""
        if self.finite:
            return errors
        rest = self.width - self.observations.width - len(self._changed)
        return functional.pad(torch.cat([errors, errors @ self._changed.T], -1), (0, rest))

    def _entries(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """What a step adds to the past observations, and to the past actions."""
        observations, actions = self.observations, self.actions
        if self.finite:
            return (obs - observations.low + 1)[..., self._held], action - actions.low + 1
        change = observations.features(next_obs) - observations.features(obs)
        if len(self._held) < change.shape[-1]:
            change = change.index_select(change.dim() - 1, self._held_index)
        return change, actions.centred(action)
