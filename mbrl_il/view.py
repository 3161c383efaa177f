"""What the components see of a system: states, made from its plain observations."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mbrl_il.data import Dataset, Transitions
from mbrl_il.problem import Problem
from mbrl_il.window import Window


class View:
    """Holds the `ignored` columns of each observation constant, and adds the window, if any.

    Args:
        problem: As the components get it, with the window.
        ignored: For each such column, the value to hold it at.
    """

    def __init__(self, problem: Problem, ignored: Mapping[int, float] | None = None) -> None:
        self.problem, self.window, self.ignored = problem, problem.window, dict(ignored or {})
        columns, device = range(problem.plain.observations.width), problem.device
        self._hidden = torch.tensor([column in self.ignored for column in columns], device=device)
        self._held = torch.tensor([self.ignored.get(c, 0.0) for c in columns], device=device)
        # What a controller carries between steps: its state, its action, and that it has begun.
        self._carried = [problem.observations.width, problem.actions.width, 1]
        self.carried_width = sum(self._carried) if self.window else 0

    @staticmethod
    def from_json(plain: Problem, described: Mapping[str, Any] | None) -> "View":
        """The inverse of `as_json`. None gives the plain observations."""
        if not described:
            return View(plain)
        plain, sizes = plain.counting(*described.get("quantities", ())), described["window"]
        window = Window(plain.observations, plain.actions, *sizes) if sizes else None
        return View(plain.through(window), dict(described["ignored"]))

    def as_json(self) -> dict[str, Any]:
        window = self.window.sizes if self.window else None
        described = {"window": window, "ignored": [list(each) for each in self.ignored.items()]}
        columns, action = self.problem.quantities
        return described | ({"quantities": [list(columns), action]} if columns or action else {})

    @property
    def is_plain(self) -> bool:
        return not (self.window or self.ignored)

    @property
    def only_counts(self) -> bool:
        """Whether the window holds a clock and nothing of the past."""
        window = self.window
        return bool(window and not (window.past_observations or window.past_actions))

    def midway(self, obs: Tensor) -> Tensor:
        """What `recall` takes for the middle of an episode, if the window `only_counts`."""
        state = torch.cat([obs, torch.full_like(obs[:, :1], 0.5)], -1)
        return self.carry(state, self.problem.actions.example(len(obs)))

    def begin(self, obs: Tensor) -> Tensor:
        """The state at an episode's start."""
        return self.window.begin(self._gated(obs)) if self.window else self._gated(obs)

    def advance(self, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """The state after a step that led to the plain `next_obs`."""
        shown = self._gated(next_obs)
        return self.window.advance(state, action, shown) if self.window else shown

    def recall(self, obs: Tensor, carried: Tensor) -> Tensor:
        """The state, from what the last step's `carry` gave. Zeros begin an episode."""
        if not self.window:
            return self._gated(obs)
        state, action, begun = carried.split_with_sizes(self._carried, -1)
        return torch.where(begun > 0, self.advance(state, action, obs), self.begin(obs))

    def carry(self, state: Tensor, action: Tensor) -> Tensor:
        """What the next `recall` needs: [B, carried_width]."""
        if not self.window:
            return state[:, :0]
        return torch.cat([state, action, torch.ones_like(action[:, :1])], -1)

    def states(self, rows: Transitions) -> Transitions:
        """Plain `rows`, in the order in which they were taken, with states as observations."""
        if self.is_plain:
            return rows
        rows = replace(rows, obs=self._gated(rows.obs), next_obs=self._gated(rows.next_obs))
        if not self.window:
            return rows
        state = self.window.states(rows)
        reached = self.window.advance(state, rows.action, rows.next_obs)
        if self.window.horizon:  # `apply_rules` ends the episode there, so that is no failure
            last = self.window.is_last(state)
            rows = replace(
                rows, terminated=rows.terminated & ~last, truncated=rows.truncated | last
            )
        return replace(rows, obs=state, next_obs=reached)

    def _gated(self, obs: Tensor) -> Tensor:
        return torch.where(self._hidden, self._held, obs) if self.ignored else obs


def plain_rows(problem: Problem, rows: Transitions) -> Transitions:
    """`rows` of the states of `problem`, with only the observation of each."""
    width = problem.plain.observations.width
    return replace(rows, obs=rows.obs[:, :width], next_obs=rows.next_obs[:, :width])


class Viewed(Dataset):
    """The rounds of a dataset of plain rows, as states."""

    def __init__(self, view: View) -> None:
        super().__init__()
        self.view, self._source, self._edition = view, Dataset(), 0

    def of(self, source: Dataset) -> Dataset:
        """`source` as it is now. Only its new rows are converted, unless earlier ones changed."""
        if self.view.is_plain:
            return source
        if source.edition(len(self)) != self._edition:
            self.offsets = [0]
        reach = self.view.window.length if self.view.window else 0
        while self.rounds < source.rounds:
            start, end = source.offsets[self.rounds : self.rounds + 2]
            first = max(start - reach, 0)
            self.append(self.view.states(source.all()[first:end])[start - first :])
        self._source, self._edition = source, source.edition(len(source))
        return self

    def edition(self, rows: int) -> int:
        """It also changes with the columns that are ignored."""
        ignored = repr(self.view.ignored).encode() if self.view.ignored and rows else b""
        return zlib.crc32(ignored, self._source.edition(rows))
