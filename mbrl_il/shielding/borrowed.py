"""Baselines that are tensor code already, and so need no copy: agents and SB3 models."""

from functools import cached_property
from typing import Any

from torch import Tensor

from mbrl_il.core import Policy
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.shielding.pid import Carrier
from mbrl_il.view import View

_LARGEST = 1e15  # an imagined state may diverge, and SB3 refuses what is not finite


class Borrowed(Policy):
    """The `policy` of an agent with no memory, which takes the states of `view`."""

    transient = ("view",)

    def __init__(self, policy: Policy, view: View) -> None:
        self.policy, self.problem, self.ignored = policy, view.problem, view.ignored

    @cached_property
    def view(self) -> View:
        return View(self.problem, self.ignored)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        plain = obs[:, : self.problem.plain.observations.width]
        return self.policy.act(self.view.begin(plain.nan_to_num(0).clamp(-_LARGEST, _LARGEST)))


class BorrowedWithMemory(Carrier):
    """An agent that carries its own window, whatever the run's is."""

    def __init__(self, borrowed: Borrowed, windowed: Policy) -> None:
        self.borrowed, self.windowed = borrowed, windowed
        self.memory_width = borrowed.view.carried_width

    def step(self, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        view, codec = self.borrowed.view, self.borrowed.problem.actions
        own = view.recall(state[:, : view.problem.plain.observations.width], memory)
        action = self.borrowed.policy.act(own).clamp(codec.low, codec.high)
        return action, view.carry(own, action)


class EnvTerms:
    """The adapter of an SB3 policy that was trained on the env's own spaces."""

    def __init__(self, problem: Problem, *, squashed: bool) -> None:
        self.observations, self.actions = problem.observations, problem.actions
        self.squashed = squashed

    def inputs(self, obs: Tensor) -> Any:
        return self.observations.structure(obs)

    def real_actions(self, action: Tensor) -> Tensor:
        low, high, action = (
            self.actions.low,
            self.actions.high,
            action.reshape(-1, self.actions.width),
        )
        if self.actions.finite:
            return action + low
        return (low.lerp(high, (action + 1) / 2) if self.squashed else action).clamp(low, high)
