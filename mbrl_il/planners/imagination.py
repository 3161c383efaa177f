"""Short rollouts in the model, and a critic fitted to their returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mbrl_il.core import Model, Problem
from mbrl_il.data import Dataset
from mbrl_il.networks import MLP, Adam, Inputs
from mbrl_il.randomness import Rng, integers, uniform

POOL = 50_000  # real states that one round of planning starts from, at most


def default_hidden(problem: Problem) -> list[int]:
    return [64 if problem.observations.feature_width <= 10 else 128] * 2


def default_iterations(data: Dataset, base: int) -> int:
    """Planning effort follows the amount of new data, up to a limit."""
    return round(base * min(max(len(data.latest()) / 50, 1), 20) ** 0.7)


@dataclass(frozen=True)
class Rollout:
    obs: Tensor  # [T + 1, B, width]
    reward: Tensor  # [T, B]
    continues: Tensor  # [T, B]

    def alive(self) -> Tensor:
        """The probability that each state is reached at all: [T + 1, B]."""
        continues = self.continues.detach()
        return torch.cat([torch.ones_like(continues[:1]), continues]).cumprod(0)

    def returns(self, next_values: Tensor, gamma: float, trace: float | Tensor) -> Tensor:
        """λ-returns [T, B] from the values of `obs[1:]`. A trace of 0 cuts the rollout there."""
        discount = gamma * self.continues
        carried = discount * trace
        own = torch.addcmul(self.reward, discount - carried, next_values)
        returns = [next_values[-1]]
        for step_own, step_carried in zip(own.unbind()[::-1], carried.unbind()[::-1], strict=True):
            returns.append(torch.addcmul(step_own, step_carried, returns[-1]))
        return torch.stack(returns[:0:-1])


def imagine(
    model: Model, act: Callable[[Tensor], Tensor], starts: Tensor, horizon: int, rng: Rng
) -> Rollout:
    obs, steps = [starts], []
    for _ in range(horizon):
        steps.append(model.sample(obs[-1], act(obs[-1]), rng))
        obs.append(steps[-1].next_obs)
    rewards, continues = [step.reward for step in steps], [step.continues for step in steps]
    return Rollout(torch.stack(obs), torch.stack(rewards), torch.stack(continues))


class Starts:
    """Start states: real ones, and the ends of earlier rollouts, where slow drifts show."""

    def __init__(self, real: Tensor, n: int, rng: Rng) -> None:
        self.real, self.n = real, n
        self.obs = self._fresh(rng)

    def advance(self, rollout: Rollout, rng: Rng) -> None:
        go_on = uniform((self.n,), rng) < 0.5 * rollout.alive()[-1]
        self.obs = torch.where(go_on[:, None], rollout.obs[-1].detach(), self._fresh(rng))

    def _fresh(self, rng: Rng) -> Tensor:
        return self.real[integers(len(self.real), (self.n,), rng)]


class ValueNetwork(nn.Module):
    """V in real reward units, from a network whose own outputs stay near unit scale."""

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: Inputs, hidden: Sequence[int]) -> None:
        super().__init__()
        self.inputs = inputs
        self.network = MLP([inputs.codec.feature_width, *hidden, 1], output_gain=0.0)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, obs: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.standardised(obs), self.scale)

    def standardised(self, obs: Tensor) -> Tensor:
        features = self.inputs.forward(obs.reshape(-1, obs.shape[-1]))
        return self.network.forward(features).reshape(obs.shape[:-1])

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Follow the scale of `returns` and leave V unchanged (PopArt: van Hasselt, 2016)."""
        deviation, mean = torch.std_mean(returns)
        scale = torch.hypot(deviation, mean - self.mean)
        if self.scale > 0:
            mean, scale = self.mean.lerp(mean, 0.2), self.scale.lerp(scale, 0.2)
        if scale > 1e-6 * mean.abs() + 1e-30:
            weight, bias = self.network.layers()[-1]
            weight *= self.scale / scale
            bias.copy_((bias * self.scale + self.mean - mean) / scale)
            self.mean, self.scale = mean, scale


class Critic:
    """Fits a `ValueNetwork` to imagined returns."""

    def __init__(self, inputs: Inputs, hidden: Sequence[int], device: str) -> None:
        self.value = ValueNetwork(inputs, hidden).to(device)
        self.optimiser = Adam(self.value.parameters())

    def fit(self, obs: Tensor, returns: Tensor, weight: Tensor, rate: float, rng: Rng) -> float:
        """One pass over the states, in a few minibatches. Returns the standardised error."""
        value = self.value
        obs, returns, weight = (
            obs.detach().flatten(0, 1),
            returns.detach().flatten(),
            weight.flatten(),
        )
        value.rescale(returns)
        if value.scale == 0:  # every return so far is 0
            return 0.0
        targets = (returns - value.mean) / value.scale
        order = torch.randperm(len(obs), generator=rng, device=rng.device)
        for rows in order.chunk(4):
            loss = (weight[rows] * (value.standardised(obs[rows]) - targets[rows]).square()).mean()
            self.optimiser.minimise(loss, rate)
        return loss.item()
