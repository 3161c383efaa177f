"""The expert's value on a continuous problem, fitted so that it ignores what does not matter."""

import math

import torch
from torch import Tensor, nn

from mbrl_il.core import Model, Policy, Problem
from mbrl_il.networks import MLP, Adam, Inputs, moments
from mbrl_il.planners.imagination import default_hidden, imagine
from mbrl_il.randomness import Rng, integers

_STARTS, _KEPT_STEPS = 1024, 4
_MAX_HORIZON = 300
_MEMBERS, _UPDATES, _BATCH, _RATE = 2, 500, 128, 2e-2
_SPARSITY, _DECAY, _IDLE_VARIANCE = 1e-2, 0.05, 0.015


def effective_horizon(gamma: float) -> int:
    """Steps that hold about nine tenths of the discounted weight, up to a limit."""
    return min(math.ceil(2.3 / (1 - gamma)), _MAX_HORIZON)


class SparseValue(nn.Module):
    """The mean of a few networks, in real reward units."""

    def __init__(self, problem: Problem, obs: Tensor, returns: Tensor) -> None:
        super().__init__()
        self.inputs = Inputs(problem.observations).to(problem.device)
        self.inputs.fit(obs)
        self.mean, self.scale = moments(returns)
        sizes = [problem.observations.feature_width, *default_hidden(problem), 1]
        self.network = MLP(sizes, members=_MEMBERS, output_gain=0.0).to(problem.device)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.inputs(obs.reshape(-1, obs.shape[-1])).expand(_MEMBERS, -1, -1)
        return self.mean + self.scale * self.network(features).mean(0).reshape(obs.shape[:-1])

    @torch.no_grad()
    def drop_idle_inputs(self, features: Tensor) -> None:
        """Ignore the inputs that together explain next to none of the value's variance."""
        width, features = features.shape[1], features.expand(_MEMBERS, -1, -1)
        whole, masks = self.network(features).mean(0), 1 - torch.eye(width, device=features.device)
        effects = [
            (self.network(features * mask).mean(0) - whole).square().mean() for mask in masks
        ]
        ascending, order = torch.stack(effects).sort()
        idle = order[ascending.cumsum(0) < _IDLE_VARIANCE]
        self.inputs.gain[idle] = self.inputs.offset[idle] = 0

    def ignored(self) -> list[str]:
        """The names of the continuous columns that have no effect."""
        codec = self.inputs.codec
        return [codec.names[c] for i, c in enumerate(codec.continuous) if not self.inputs.gain[i]]


def fit_value(
    problem: Problem, model: Model, expert: Policy, real: Tensor, rng: Rng
) -> SparseValue:
    """Regress the expert's imagined returns from the states `real`.

    A planner's critic keeps a slight slope along irrelevant dimensions, which a large error there
    would turn into a large score. A group lasso on each input shrinks that slope, and
    inputs that stay idle are then dropped.
    """
    with torch.no_grad():
        starts = real[integers(len(real), (_STARTS,), rng)]
        horizon = effective_horizon(problem.gamma) + _KEPT_STEPS
        rollout = imagine(model, expert.act, starts, horizon, rng)
        # Past the horizon, each rollout is taken to go on earning as it did near its end.
        late = slice(-max(horizon // 8, 1), None)
        survives = problem.gamma * rollout.continues[late].mean(0)
        tail = rollout.reward[late].mean(0) / (1 - survives)
        returns = rollout.returns(tail.expand(horizon, -1), problem.gamma, 1.0)
        obs, returns = rollout.obs[:_KEPT_STEPS].flatten(0, 1), returns[:_KEPT_STEPS].flatten()
        alive = rollout.alive()[:_KEPT_STEPS].flatten()
    value = SparseValue(problem, obs, returns)
    if value.scale == 0:
        return value.requires_grad_(False)
    features, targets = value.inputs(obs), (returns - value.mean) / value.scale
    optimiser, first = Adam(value.parameters(), decay=_DECAY), value.network.layers()[0][0]
    with torch.enable_grad():
        for update in range(_UPDATES):
            if update == _UPDATES // 2:
                value.drop_idle_inputs(features[:_STARTS])
                features = value.inputs(obs)
            rows = integers(len(obs), (_MEMBERS, _BATCH), rng)
            errors = value.network(features[rows]).squeeze(-1) - targets[rows]
            loss = (alive[rows] * errors.square()).mean()
            loss = loss + _SPARSITY * first.norm(dim=-1).sum(-1).mean()
            optimiser.minimise(loss, _RATE * (1 + math.cos(math.pi * update / _UPDATES)) / 2)
    return value.requires_grad_(False)
