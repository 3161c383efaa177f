"""Short rollouts in the model: their returns, their start states and their number."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mbrl_il.core import Model, Step
from mbrl_il.data import Dataset, Transitions
from mbrl_il.randomness import Rng, late_integers, uniform
from mbrl_il.recipe import RECIPE

POOL = 50_000  # real states that one round of planning starts from, at most


@dataclass(frozen=True)
class Rollout:
    obs: Tensor  # [T + 1, B, width]
    reward: Tensor  # [T, B]
    continues: Tensor  # [T, B]
    actions: list[Tensor] = field(default_factory=list)  # T of [B, action width]
    steps: list[Step] = field(default_factory=list)  # T, as the model gave them

    def alive(self) -> Tensor:
        """The probability that each state is reached at all: [T + 1, B]."""
        continues = self.continues.detach()
        return torch.cat([torch.ones_like(continues[:1]), continues]).cumprod(0)

    def returns(self, next_values: Tensor, gamma: float, trace: float) -> Tensor:
        """λ-returns [T, B], with λ = `trace`, from the values of `obs[1:]`."""
        discount = gamma * self.continues
        carried = discount * trace
        own = torch.addcmul(self.reward, discount - carried, next_values)
        returns = [next_values[-1]]
        for step_own, step_carried in zip(own.unbind()[::-1], carried.unbind()[::-1], strict=True):
            returns.append(torch.addcmul(step_own, step_carried, returns[-1]))
        return torch.stack(returns[:0:-1])


def imagine(
    model: Model,
    act: Callable[[Tensor], Tensor],
    starts: Tensor,
    horizon: int,
    rng: Rng,
    *,
    differentiable: bool = False,
) -> Rollout:
    """Follow `act` from `starts`. With `differentiable`, a gradient can be taken in every part of
    every step, even one that the model computes without any.
    """
    obs, actions, steps = [starts], [], []
    for _ in range(horizon):
        actions.append(act(obs[-1]))
        steps.append(model.sample(obs[-1], actions[-1], rng))
        obs.append(steps[-1].next_obs)
        for part in vars(steps[-1]).values() if differentiable else ():
            part.requires_grad_()
    rewards, continues = [step.reward for step in steps], [step.continues for step in steps]
    return Rollout(torch.stack(obs), torch.stack(rewards), torch.stack(continues), actions, steps)


def open_loop(model: Model, actions: Tensor, starts: Tensor, rng: Rng) -> Rollout:
    """Take `actions` [T, B, action width] from `starts`, wherever they lead."""
    upcoming = iter(actions)
    return imagine(model, lambda _: next(upcoming), starts, len(actions), rng)


class Starts:
    """Start states: real ones, and the ends of earlier rollouts, where slow drifts show.

    `recency` favours the last rows of `real`, which show where the policy goes now. `carried` is
    the share of the rollouts that go on.
    """

    def __init__(
        self, real: Tensor, n: int, rng: Rng, *, recency: float = 0.0, carried: float = 0.5
    ) -> None:
        self.real, self.n, self.recency, self.carried = real, n, recency, carried
        self.obs = self._fresh(rng)

    @torch.no_grad()
    def advance(self, rollout: Rollout, rng: Rng) -> None:
        go_on = uniform((self.n,), rng) < self.carried * rollout.alive()[-1]
        self.obs.copy_(torch.where(go_on[:, None], rollout.obs[-1], self._fresh(rng)))

    def _fresh(self, rng: Rng) -> Tensor:
        return self.real[late_integers(len(self.real), self.n, self.recency, rng)]


def early_states(real: Transitions) -> Tensor:
    """The states of `real` in their order, with early ones of an episode in place of late ones.

    A system that has fallen over fills the rest of its episode. A policy that practised mostly
    there would grow good at lying down, and then fall over on purpose.
    """
    weights = (1 / (RECIPE.early_steps + real.step.clamp(min=0).double())).cumsum(0)
    places = (torch.arange(len(real), device=weights.device) + 0.5) / len(real)
    return real.obs[torch.searchsorted(weights / weights[-1], places)]


def effort(data: Dataset, base: int, growth: float = 0.5) -> int:
    """`base` for a round of 50 steps. Planning follows the amount of new data, up to a limit."""
    return round(base * min(max(len(data.latest()) / 50, 1), 20) ** growth)
