"""The copy of the controller that wrote some logs, and a policy that is kept near it."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.core import Policy
from mbrl_il.masks import of_action
from mbrl_il.nn.networks import MLP, inverse, moments
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.shielding.pid import Carrier
from mbrl_il.view import View

FIRST, SATURATED, RUNNING = MODES = range(3)  # of a loop, for each action
FULL = 1 - 1e-5  # of half an action's range: it is saturated from here on
_FADE = 0.15  # of a column's logged range, beyond which the copy acts alone


class Copy(Policy):
    """It takes the states of `problem`, whose window is its own."""

    problem: Problem

    def support(self, state: Tensor) -> Tensor:
        """How well the logs show each value of a discrete action, from 0 to 1: [B, features]."""
        raise NotImplementedError

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        actions = self.problem.actions
        each = self.support(obs).split_with_sizes(actions.sizes, -1)
        return torch.stack([scores.argmax(-1) for scores in each], -1) + actions.low


class TableCopy(Copy):
    """Takes each state's most frequent action. `table` holds the support."""

    def __init__(self, problem: Problem, table: Tensor) -> None:
        self.problem, self.table = problem, table

    def support(self, state: Tensor) -> Tensor:
        return self.table[self.problem.observations.index(state)]


class FittedCopy(Copy, nn.Module):
    """A linear map, or a network beyond `radius` of where the logged `states` rest.

    With a window, the map is a PID loop's velocity form. That says nothing of an episode's first
    step, nor of what the integrator holds after saturation, so each has a map of its own.
    """

    def __init__(self, problem: Problem, states: Tensor) -> None:
        super().__init__()
        self.problem, actions = problem, problem.actions
        self.middle, self.swing = (actions.low + actions.high) / 2, (actions.high - actions.low) / 2
        self.centre, deviation = moments(problem.observations.features(states))
        self.gain = inverse(deviation)
        modes = len(MODES) if problem.window else 1
        self.weights = states.new_zeros(len(self.gain) + 1, modes, actions.feature_width)
        self.network: MLP | None = None
        width = problem.plain.observations.feature_width
        self.rest, self.radius = self.inputs(states)[:, :width].median(0).values, 0.0

    def inputs(self, state: Tensor) -> Tensor:
        scaled = (self.problem.observations.features(state) - self.centre) * self.gain
        return functional.pad(scaled, (0, 1), value=1)

    def distance(self, state: Tensor) -> Tensor:
        """From the resting point, in deviations of a typical column: [B, 1]."""
        apart = self.inputs(state)[:, : len(self.rest)] - self.rest
        return apart.square().mean(-1, keepdim=True).sqrt()

    def share(self, state: Tensor) -> Tensor:
        """The network's, which takes over in the outer half of the radius: [B, 1]."""
        if not self.radius:
            return torch.ones_like(state[:, :1])
        return (2 * self.distance(state) / self.radius - 1).clamp(0, 1)

    def modes(self, state: Tensor) -> Tensor:
        """[B, actions]"""
        assert (window := self.problem.window)
        sent = state[:, window.places(1)[1]]
        begun = torch.where(sent.abs() >= FULL * self.swing, SATURATED, RUNNING)
        return torch.where(state[:, -1:] > 0, begun, FIRST)

    def linear(self, state: Tensor) -> Tensor:
        outputs = self.inputs(state) @ self.weights.flatten(1)
        if not self.problem.window or self.problem.actions.finite:
            return outputs[:, : self.weights.shape[-1]]
        first, saturated, running = outputs.chunk(len(MODES), -1)
        modes = self.modes(state)
        return first.where(modes == FIRST, saturated.where(modes == SATURATED, running))

    def outputs(self, state: Tensor) -> Tensor:
        """Logits, or actions from -1 to 1 before they saturate."""
        linear = self.linear(state)
        if self.network is None:
            return linear
        return linear + self.share(state) * (self.network.forward(self.inputs(state)) - linear)

    def support(self, state: Tensor) -> Tensor:
        each = self.outputs(state).split_with_sizes(self.problem.actions.sizes, -1)
        return torch.cat([logits.softmax(-1) for logits in each], -1)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        actions = self.problem.actions
        if actions.finite:
            return super().act(obs)
        return (self.middle + self.outputs(obs) * self.swing).clamp(actions.low, actions.high)


class Cautious(Policy):
    """Follows `policy` as far as the logs support it, and otherwise their controller's `copy`.

    Args:
        policy: With None, the copy acts alone.
        reach: How far a continuous action may lie from the copy's. For a discrete one, the support
            that it needs.
        seen: The ends of the logged range of each observed column: [2, width].
    """

    def __init__(self, copy: Copy, policy: Policy | None, reach: Tensor, seen: Tensor) -> None:
        self.copy, self.policy, self.reach = copy, policy, reach
        self.middle, self.half = seen.mean(0), (seen[1] - seen[0]) / 2
        self.gain = inverse(2 * _FADE * self.half)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        plain, window = obs[:, : len(self.middle)], self.copy.problem.window
        return self.choose(obs, window.begin(plain) if window else plain, rng)

    def choose(self, state: Tensor, own: Tensor, rng: Rng | None = None) -> Tensor:
        """From the policy's state and the copy's."""
        usual, actions = self.copy.act(own), self.copy.problem.actions
        if self.policy is None:
            return usual
        wish, obs = self.policy.act(state, rng), state[:, : len(self.middle)]
        beyond = (((obs - self.middle).abs() - self.half) * self.gain).amax(-1, keepdim=True)
        if actions.finite:
            shown = of_action(self.copy.support(own), wish, actions) >= self.reach
            return wish.where(shown & (beyond < 1), usual)
        return usual + (1 - beyond.clamp(0, 1)) * (wish - usual).clamp(-self.reach, self.reach)


class CautiousWithMemory(Carrier):
    """A `Cautious` whose copy has a window. It carries that, and the policy's view."""

    transient = ("views",)

    def __init__(self, windowed: Cautious, view: View) -> None:
        self.windowed: Cautious = windowed
        self.problem, self.ignored = view.problem, view.ignored
        self.memory_width = sum(each.carried_width for each in self.views)

    @cached_property
    def views(self) -> list[View]:
        problems = self.problem, self.windowed.copy.problem
        return [View(problem, self.ignored) for problem in problems]

    def step(self, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        (view, own), obs = self.views, state[:, : len(self.windowed.middle)]
        states = (
            view.recall(obs, memory[:, : view.carried_width]),
            own.recall(obs, memory[:, view.carried_width :]),
        )
        action = self.windowed.choose(*states)
        carried = [each.carry(its, action) for each, its in zip(self.views, states, strict=True)]
        return action, torch.cat(carried, -1)
