"""The networks of a policy and of its value."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.core import Metrics, Policy
from mbrl_il.nn.networks import MLP, Adam, Normaliser, frozen_copy, skipped_updates
from mbrl_il.nn.rollouts import Rollout
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, categorical, integers, normal
from mbrl_il.recipe import RECIPE
from mbrl_il.spaces import Codec

_REFIT_ROWS = 128


class Actor(Policy, nn.Module):
    """A policy network."""

    def __init__(self, problem: Problem, inputs: Normaliser, sizes: Sequence[int]) -> None:
        super().__init__()
        self.inputs, self.actions = inputs, problem.actions
        self.network = MLP([inputs.codec.feature_width, *sizes], output_gain=0.01)

    def heads(self, obs: Tensor) -> Tensor:
        heads = self.network.forward(self.inputs.forward(obs))
        if heads.requires_grad:
            heads.register_hook(_clip_rows)
        return heads


def _clip_rows(gradient: Tensor) -> Tensor:
    """Clip each row's gradient, so that a few rollouts with huge ones do not decide the step."""
    norms = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True) + 1e-20
    limit = RECIPE.row_limit * norms.sqrt().mean().square()
    return gradient * (limit / norms).clamp(max=1)


class GaussianActor(Actor):
    """A Gaussian squashed into the action space."""

    def __init__(self, problem: Problem, inputs: Normaliser, hidden: Sequence[int]) -> None:
        super().__init__(problem, inputs, [*hidden, 2 * problem.actions.width])
        self.gain = RECIPE.output_gain

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        mean, spread = (self.gain * self.heads(obs)).chunk(2, -1)
        return self._squash(mean if rng is None else _draw(mean, spread, rng))

    def draw(self, obs: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
        """A differentiable action, and what `entropy` needs to know of it."""
        mean, spread = (self.gain * self.heads(obs)).chunk(2, -1)
        raw = _draw(mean, spread, rng)
        return self._squash(raw), torch.stack([raw, spread], -1)

    def entropy(self, draws: Tensor) -> Tensor:
        """An estimate for each draw: a column's entropy, less a uniform policy's."""
        raw, spread = draws.unbind(-1)
        gaussian = (functional.softplus(spread) + 1e-6).log() + 1.42  # ln √(2πe)
        return (gaussian + 2 * functional.logsigmoid(raw) - raw).mean(-1)

    def _squash(self, raw: Tensor) -> Tensor:
        return torch.lerp(self.actions.low, self.actions.high, raw.sigmoid())


def _draw(mean: Tensor, spread: Tensor, rng: Rng) -> Tensor:
    return torch.addcmul(mean, functional.softplus(spread), normal(mean.shape, rng))


class CategoricalActor(Actor):
    """An independent choice for each column of the action."""

    def __init__(self, problem: Problem, inputs: Normaliser, hidden: Sequence[int]) -> None:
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
        values = (actions.all_rows() - actions.low).long().T.expand(obs.shape[0], -1, -1)
        return self.logits(obs).softmax(-1).gather(2, values).prod(1)

    def entropy(self, logits: Tensor) -> Tensor:
        """−KL(uniform ‖ policy). Unlike Shannon's, its gradient lasts as a probability nears 0."""
        log_prob = logits.log_softmax(-1) * (self.padding == 0)
        return (log_prob.sum(-1) / self.sizes + self.sizes.log()).mean(-1)

    def logits(self, obs: Tensor) -> Tensor:
        # Not `unflatten`, which fixes the batch size of an ONNX file.
        return self.heads(obs).view(*obs.shape[:-1], *self.padding.shape) + self.padding

    def preferences(self, obs: Tensor) -> Tensor:
        return self.logits(obs)


class EMAPolicy(Policy, nn.Module):
    """Acts by an exponential moving average (EMA) of the actors, and samples from the latest.

    Each actor exploits the errors of its own round's model, which the average evens out. Sampling
    from the average too would slow exploration.
    """

    def __init__(self, actor: Actor, earlier: "EMAPolicy | None", share: float) -> None:
        super().__init__()
        self.latest, self.mean = frozen_copy(actor), frozen_copy(actor)
        if earlier is not None:
            before = earlier.mean.state_dict()
            for name, tensor in self.mean.state_dict().items():
                tensor.copy_(torch.lerp(before[name], tensor, share))

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.mean.act(obs) if rng is None else self.latest.act(obs, rng)

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        return self.latest.probabilities(obs, actions)

    @property
    def preferences(self) -> Callable[[Tensor], Tensor] | None:
        return getattr(self.mean, "preferences", None)


class ValueNetwork(nn.Module):
    """V in real reward units, from a network whose own outputs stay near unit scale."""

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: Normaliser, hidden: Sequence[int], normed: bool = False) -> None:
        super().__init__()
        self.inputs = inputs
        self.network = MLP([inputs.codec.feature_width, *hidden, 1], output_gain=0.0, normed=normed)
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
        deviation, mean = torch.std_mean(returns, correction=0)
        scale = torch.hypot(deviation, mean - self.mean)
        started = self.scale > 0
        mean = self.mean.lerp(mean, RECIPE.popart_rate).where(started, mean)
        scale = self.scale.lerp(scale, RECIPE.popart_rate).where(started, scale)
        scale = scale.maximum(1e-5 * mean.abs())  # below that is rounding
        weight, bias = self.network.layers()[-1]
        changes = (
            (weight, weight * (self.scale / scale)),
            (bias, (bias * self.scale + self.mean - mean) / scale),
            (self.mean, mean),
            (self.scale, scale),
        )
        usable = scale > 1e-30
        for tensor, new in changes:
            tensor.copy_(new.where(usable, tensor))


class Critic:
    """Fits a `ValueNetwork` to the returns of rollouts.

    `sharp` starts the first layer steep, so that it can follow a value with fine detail.
    """

    transient = ("_started",)
    _started = False

    def __init__(
        self,
        inputs: Normaliser,
        hidden: Sequence[int],
        device: str,
        *,
        sharp: bool = False,
        normed: bool = False,
    ) -> None:
        self.value = ValueNetwork(inputs, hidden, normed).to(device)
        for tensor in self.value.network.layers()[0] if sharp else ():
            tensor.detach().mul_(RECIPE.sharp_gain)
        self.optimiser = Adam(self.value.parameters())
        self.start_value, self.error = (torch.zeros((), device=device) for _ in range(2))

    def started(self) -> bool:
        """Whether V has a scale, which takes a return other than 0. From then on, the answer needs
        no read back to the host.
        """
        self._started = self._started or bool(self.value.scale > 0)
        return self._started

    def returns(self, rollout: Rollout, gamma: float) -> Tensor:
        """The rollout's λ-returns under V: [T, B]."""
        return rollout.returns(self.value(rollout.obs[1:]), gamma, RECIPE.trace)

    def fit(
        self, rollout: Rollout, returns: Tensor, rng: Rng, pace: float | Tensor, minibatches: int
    ) -> None:
        """One pass over the rollout, at `pace` times the full rate."""
        value, returns, rate = self.value, returns.detach(), RECIPE.critic_rate * pace
        obs, weight = rollout.obs[:-1].detach().flatten(0, 1), rollout.alive()[:-1].flatten()
        value.rescale(returns.flatten())
        self.start_value.copy_(returns[0].mean())
        if not self.started():
            return
        targets = (returns.flatten() - value.mean) / value.scale
        order = torch.randperm(len(obs), generator=rng, device=rng.device)
        shuffled = (part.index_select(0, order) for part in (obs, targets, weight))
        for states, wanted, alive in zip(*(p.chunk(minibatches) for p in shuffled), strict=True):
            loss = (alive * (value.standardised(states) - wanted).square()).mean()
            self.optimiser.minimise(loss, rate)
        self.error.copy_(loss.detach())

    def widen(self, width: int, obs: Tensor, rng: Rng, *, normed: bool) -> None:
        """Layer normalisation changes V, so it then learns again what it gave at `obs`."""
        value = self.value
        wanted = value.standardised(obs).detach()
        value.network.widen(width)
        value.network.normed = normed
        self.optimiser.start(value.parameters())
        for left in range(RECIPE.critic_refits if normed else 0, 0, -1):
            rows = integers(len(obs), (_REFIT_ROWS,), rng)
            loss = functional.mse_loss(value.standardised(obs[rows]), wanted[rows])
            self.optimiser.minimise(loss, RECIPE.critic_rate / 4 * left / RECIPE.critic_refits)

    def metrics(self, *others: Adam) -> Metrics:
        """The last rollouts' mean return, the last squared error in units of V's scale, and the
        updates that this optimiser or the `others` skipped since the last call.
        """
        skipped = skipped_updates(*(each.skipped for each in (self.optimiser, *others)))
        return {"value": self.start_value.item(), "value_error": self.error.item()} | skipped

    def settle(self, level: Tensor) -> None:
        """In place of the first fit, give every state the value `level`."""
        self.value.mean.copy_(level)
        self.start_value.copy_(level)

    def forget_beyond(self, limit: Tensor) -> None:
        """Start again from V = 0 if V is beyond `limit`. Bootstrapping would keep it there."""
        if self.value.mean.abs() + self.value.scale > limit:
            for tensor in (self.value.mean, self.value.scale, self.error):
                tensor.zero_()
            self._started = False
