"""What an exported file computes: one step of a policy, guarded against any input."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbrl_il.errors import InputError
from mbrl_il.exporting.noise import Noise
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng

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
    ) -> None:
        self.step, self.problem, self.examples, self.name = step, problem, examples, name
        self.noise, self.optional = Noise(rng), optional
        self.outputs = ["action", "next_state"] if "state" in examples else ["action"]
        codec, actions = problem.observations, problem.actions
        self._discrete = torch.tensor(codec.sizes, device=problem.device) > 0
        self._low = torch.where(self._discrete, codec.low, -_LARGEST)
        self._high = torch.where(self._discrete, codec.high, _LARGEST)
        self._typical = examples["obs"].median(0).values
        self._middle = actions.low.lerp(actions.high, 0.5)

    def __call__(self, obs: Tensor, *others: Tensor) -> list[Tensor]:
        inputs = dict(zip(self.examples, (obs, *others), strict=True))
        if self.problem.observations.categorical:
            obs = torch.where(self._discrete, obs.round(), obs)
            read = (obs >= self._low) & (obs <= self._high)
        else:
            read = _is_finite(obs)
        inputs["obs"] = torch.where(read, obs, self._typical)
        if (state := inputs.get("state")) is not None:
            inputs["state"] = state = torch.where(_is_finite(state), state, 0.0)
        with self.noise:
            action, carried = self.step(**inputs)
        actions = self.problem.actions
        action = torch.where(action == action, action.float(), self._middle)
        action = action.maximum(actions.low).minimum(actions.high)
        if actions.space.dtype is None or actions.space.dtype.kind != "f":
            action = action.round()
        if state is None:
            return [action]
        # A step with a failed reading is not remembered.
        sound = torch.cat([read, _is_finite(carried)], 1).float().amin(1, keepdim=True) > 0
        return [action, torch.where(sound, carried, state)]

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


def _is_finite(rows: Tensor) -> Tensor:
    return rows.abs() <= _LARGEST  # fewer operations in ONNX than `isfinite`
