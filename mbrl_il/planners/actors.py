"""Policies that a gradient can pass through, for continuous and for discrete actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.core import Policy, Problem
from mbrl_il.networks import MLP, Inputs
from mbrl_il.randomness import Rng, categorical, normal
from mbrl_il.spaces import Codec

_GAIN = 3.0  # lets an action reach its limits in few updates
_ROW_LIMIT = 10.0  # times the typical gradient of a row


class Actor(Policy, nn.Module):
    """A policy network, with the sizes of planning that suit its kind."""

    rate: float
    iterations: int  # in a round of 50 steps
    growth = 0.5  # of the iterations, as a power of the round's size
    horizon, rollouts = 12, 64

    def __init__(self, problem: Problem, inputs: Inputs, sizes: Sequence[int]) -> None:
        super().__init__()
        self.inputs, self.actions = inputs, problem.actions
        self.network = MLP([inputs.codec.feature_width, *sizes], output_gain=0.01)

    def heads(self, obs: Tensor) -> Tensor:
        heads = self.network.forward(self.inputs.forward(obs))
        if heads.requires_grad:
            heads.register_hook(_clip_rows)
        return heads


class GaussianActor(Actor):
    """A Gaussian squashed into the action space."""

    rate, iterations = 0.015, 30
    target_entropy = -0.7  # a column, less a uniform policy's

    def __init__(self, problem: Problem, inputs: Inputs, hidden: Sequence[int]) -> None:
        super().__init__(problem, inputs, [*hidden, 2 * problem.actions.width])

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        mean, spread = (_GAIN * self.heads(obs)).chunk(2, -1)
        return self._squash(mean if rng is None else _draw(mean, spread, rng))

    def draw(self, obs: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
        """A differentiable action, and what `entropy` needs to know of it."""
        mean, spread = (_GAIN * self.heads(obs)).chunk(2, -1)
        raw = _draw(mean, spread, rng)
        return self._squash(raw), torch.stack([raw, spread], -1)

    def entropy(self, draws: Tensor) -> Tensor:
        raw, spread = draws.unbind(-1)
        gaussian = (functional.softplus(spread) + 1e-6).log() + 1.42
        return (gaussian + 2 * functional.logsigmoid(raw) - raw).mean(-1)

    def _squash(self, raw: Tensor) -> Tensor:
        return torch.lerp(self.actions.low, self.actions.high, raw.sigmoid())


def _clip_rows(gradient: Tensor) -> Tensor:
    """Keep the few rollouts with huge gradients, at a cliff or in chaos, from drowning others."""
    norms = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True) + 1e-20
    limit = _ROW_LIMIT * norms.sqrt().mean().square()
    return gradient * (limit / norms).clamp(max=1)


def _draw(mean: Tensor, spread: Tensor, rng: Rng) -> Tensor:
    return torch.addcmul(mean, functional.softplus(spread), normal(mean.shape, rng))


class CategoricalActor(Actor):
    """An independent choice for each column of the action."""

    rate, iterations, growth, horizon, rollouts = 0.007, 8, 1.0, 8, 128
    target_entropy = -0.5

    def __init__(self, problem: Problem, inputs: Inputs, hidden: Sequence[int]) -> None:
        actions = problem.actions
        super().__init__(problem, inputs, [*hidden, actions.width * max(actions.sizes)])
        self.sizes = torch.tensor(actions.sizes, device=problem.device)
        values = torch.arange(max(actions.sizes), device=problem.device)
        self.padding = torch.where(values < self.sizes[:, None], 0.0, -1e9)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        logits = self.logits(obs)
        chosen = logits.argmax(-1) if rng is None else categorical(logits.softmax(-1), rng)
        return chosen + self.actions.low

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        values = (actions.all_rows() - actions.low).long().T.expand(len(obs), -1, -1)
        return self.logits(obs).softmax(-1).gather(2, values).prod(1)

    def entropy(self, logits: Tensor) -> Tensor:
        """−KL(uniform ‖ policy). Unlike Shannon's, its gradient revives a choice that died out."""
        log_prob = logits.log_softmax(-1) * (self.padding == 0)
        return (log_prob.sum(-1) / self.sizes + self.sizes.log()).mean(-1)

    def logits(self, obs: Tensor) -> Tensor:
        return self.heads(obs).unflatten(-1, self.padding.shape) + self.padding
