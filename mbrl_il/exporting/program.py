"""What an exported file computes: one step of a policy, guarded against any input."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbrl_il.errors import InputError
from mbrl_il.exporting.noise import Noise
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.spaces import Codec
from mbrl_il.view import View

_LARGEST = torch.finfo(torch.float32).max
_TOLERANCE = 1e-3  # of an action's range; far above rounding, and far below another decision
_TIES = 0.02  # the share of rows in which rounding may tip a choice


class Program:
    """Maps rows of each input to the action's rows, and with a `state`, to the next state.

    Args:
        step: A pure function that takes the inputs by name, and gives the action and next state.
        examples: Rows of each input, by name: `obs`, and any of `state` and `action_mask`.
        name: Of the policy, for errors.
        optional: The inputs that an ONNX file may be run without. They are then zeros.
        rng: The generator that `step` draws from, if it explores.
        view: The one whose memory is the first part of `state`, if any.
    """

    def __init__(
        self,
        step: Callable[..., tuple[Tensor, Tensor]],
        problem: Problem,
        examples: dict[str, Tensor],
        *,
        name: str,
        optional: Sequence[str] = (),
        rng: Rng | None = None,
        view: View | None = None,
    ) -> None:
        self.step, self.problem, self.examples, self.name = step, problem, examples, name
        self.noise, self.optional = Noise(rng), optional
        self.outputs = ["action", "next_state"] if "state" in examples else ["action"]
        self._discrete, self._low, self._high = _bounds(problem.observations)
        self._typical = examples["obs"].median(0).values
        self._middle = problem.actions.low.lerp(problem.actions.high, 0.5)
        self._memory = view.carried_width if view else 0
        if "state" in examples:
            self._state_bounds = _state_bounds(view, examples["state"])

    def __call__(self, obs: Tensor, *others: Tensor) -> list[Tensor]:
        inputs = dict(zip(self.examples, (obs, *others), strict=True))
        if (state := inputs.get("state")) is not None:
            inputs["state"] = state = _within(_finite(state), *self._state_bounds)
        inputs["obs"] = self._readings(obs, state)
        with self.noise:
            action, carried = self.step(**inputs)
        actions = self.problem.actions
        action = torch.where(action == action, action.float(), self._middle)
        action = _within(action, actions.low, actions.high)
        if actions.space.dtype is None or actions.space.dtype.kind != "f":
            action = action.round()
        return [action] if state is None else [action, _finite(carried)]

    def _readings(self, obs: Tensor, state: Tensor | None) -> Tensor:
        """A failed reading counts as the last good one, or with no memory as a typical one."""
        codec, instead = self.problem.observations, self._typical
        if state is not None and self._memory:
            begun = state[:, self._memory - 1 : self._memory] > 0
            instead = torch.where(begun, state[:, : codec.width], instead)
        if not codec.categorical:
            return _finite(obs, instead)
        obs = torch.where(self._discrete, obs.round(), obs)
        return torch.where((obs >= self._low) & (obs <= self._high), obs, instead)

    def sample(self, rows: int) -> list[Tensor]:
        """Inputs for a batch of this size."""
        return [each[torch.arange(rows) % len(each)] for each in self.examples.values()]

    def check(self, traced: Callable[..., Sequence[Tensor]]) -> None:
        """Refuse a trace that has taken a branch, a batch size or a memory for a constant."""
        actions = self.problem.actions
        span = torch.ones_like(actions.low) if actions.finite else actions.high - actions.low
        for rows in (1, max(len(self.examples["obs"]), 3)):
            inputs = self.sample(rows)
            found, wanted = traced(*inputs)[0], self(*inputs)[0]
            found = found.reshape(len(found), -1).to(wanted)
            alike = found.shape == wanted.shape
            if alike and not self.noise.rng and rows > 1:
                alike = bool(((found - wanted).abs() > _TOLERANCE * span).float().mean() <= _TIES)
            if not (alike and self._is_pure(inputs)):
                raise InputError(
                    f"The policy {self.name} acts differently once traced, so it is not exported."
                )

    def _is_pure(self, inputs: list[Tensor]) -> bool:
        """Whether equal inputs and draws give equal actions, as they must in a file."""
        with torch.random.fork_rng([]):
            first = self(*inputs)[0]
        return self.problem.device != "cpu" or first.equal(self(*inputs)[0])


def _bounds(codec: Codec) -> tuple[Tensor, Tensor, Tensor]:
    """Which columns are discrete, and the limits of each. Real readings may leave their Box."""
    discrete = torch.tensor(codec.sizes, device=codec.device) > 0
    return discrete, codec.low.where(discrete, -_LARGEST), codec.high.where(discrete, _LARGEST)


def _state_bounds(view: View | None, example: Tensor) -> tuple[Tensor, Tensor]:
    """Of what `View.carry` lays out, so that no state indexes beyond a table, or stays wrong."""
    low, high = (torch.full_like(example[0], limit) for limit in (-_LARGEST, _LARGEST))
    if view and view.window:
        states, actions = view.problem.observations, view.problem.actions
        _, least, most = _bounds(states)
        least[-1] = 0  # a past action's number, or how full the window is
        low[: view.carried_width - 1] = torch.cat([least, actions.low])
        high[: view.carried_width - 1] = torch.cat([most, actions.high])
    return low, high


def _finite(rows: Tensor, instead: Tensor | float = 0.0) -> Tensor:
    return torch.where(rows.abs() <= _LARGEST, rows, instead)  # `isfinite` is slower in ONNX


def _within(rows: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return rows.maximum(low).minimum(high)
