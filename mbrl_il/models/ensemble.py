"""The default model: an ensemble of probabilistic networks, as in PETS (Chua and others, 2018).

All members run in one batched product. `calibrate` reads the data once a round, and notes in plain
flags which optional parts are needed, so that a gradient step reads nothing back to the host.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.core import Outcomes, Step
from mbrl_il.data import Transitions
from mbrl_il.defaults import capacity
from mbrl_il.models.endings import Limits, end_reward
from mbrl_il.models.skill import Skill
from mbrl_il.models.trainable import DensityModel, Forecast
from mbrl_il.models.wrapping import Wrapping
from mbrl_il.nn.networks import MLP, Normaliser, annealing, crowding, inverse, moments, resting
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, categorical, normal
from mbrl_il.recipe import RECIPE
from mbrl_il.rules import apply_rules


class Ensemble(DensityModel):
    """Each member predicts a Gaussian over the change of the continuous columns and the reward,
    a distribution over each discrete column, and the probability of a termination that no limit
    explains. Of a state with a window it predicts only the observation, since the rest follows.

    Args:
        members: The number of networks.
        hidden: Their hidden layers. By default three, which widen as the data grows.
        linear: Add a linear map from inputs to outputs, which extrapolates well from few steps.
    """

    target_mean: Tensor  # targets are the change of each continuous column, then the reward
    target_scale: Tensor
    target_gain: Tensor
    target_weight: Tensor  # in the likelihood
    low: Tensor  # limits of the continuous columns, then of the reward
    high: Tensor
    spread_weight: Tensor  # of the gradient of each target's spread
    end_weight: Tensor  # of a termination in the likelihood

    draws_outcomes = True
    replayable = True  # as a CUDA graph

    def __init__(
        self,
        problem: Problem,
        *,
        hidden: Sequence[int] | None = None,
        members: int = 4,
        linear: bool = True,
    ) -> None:
        super().__init__(problem)
        observations, actions = problem.plain.observations, problem.actions
        self.members, self.grows = members, hidden is None
        if hidden is None:
            hidden = [capacity(problem.observations.feature_width)] * RECIPE.model_layers
        self.obs_inputs = Normaliser(problem.observations)
        self.action_inputs = Normaliser(actions).fit_bounds()
        width = problem.observations.feature_width + actions.feature_width
        targets = len(observations.continuous) + 1
        self.classes = [observations.sizes[column] for column in observations.categorical]
        self.heads = [targets, targets, 1, sum(self.classes)]  # mean, log std, end, classes
        self.network = MLP([width, *hidden, sum(self.heads)], members=members, output_gain=0.1)
        self.linear = MLP([width, targets], members=members, output_gain=0.0) if linear else None
        self.min_log_std, self.max_log_std = RECIPE.least_log_std, RECIPE.most_log_std
        self.spread_offset = RECIPE.spread_offset
        self.trains_spread = True  # whether the gradient of a draw passes through its spread
        self.weighs_spread = False  # whether any `spread_weight` is below 1
        self.learns_ends = False  # whether there are terminations that no limit explains
        self.end_reward = 0.0  # what a termination adds to the network's reward
        self.limits, self.wrapping = Limits(targets - 1), Wrapping(targets - 1)
        self.skill = Skill(targets - 1)
        for name in ("target_mean", "target_scale", "target_gain", "target_weight"):
            self.register_buffer(name, torch.zeros(targets))
        self.register_buffer("low", torch.full((targets,), -math.inf))
        self.register_buffer("high", torch.full((targets,), math.inf))
        self.register_buffer("spread_weight", torch.ones(targets))
        self.register_buffer("end_weight", torch.zeros(()))
        self.to(problem.device)

    def grow(self, rows: int) -> bool:
        width = capacity(self.problem.observations.feature_width, rows)
        if grown := self.grows and width > self.network.width:
            self.network.widen(width)
        return grown

    @torch.no_grad()
    def validate(self, newest: Transitions) -> None:
        if self.target_scale.any():  # or else nothing has been learned yet
            forecast = self.forecast(newest.obs, newest.action)
            predicted, errors = forecast.mean.mean(0), forecast.errors(newest).mean(0)
            self.skill.record(predicted[:, :-1], (predicted - errors)[:, :-1], newest.weight)

    def calibrate(self, data: Transitions) -> None:
        codec = self.problem.observations
        self.obs_inputs.fit(data.obs)
        self.wrapping.fit(*map(self.continuous, (data.obs, data.next_obs, codec.low, codec.high)))
        self._calibrate_endings(data)
        targets = self.targets(data)
        mean, scale = moments(targets)
        self.target_mean.copy_(mean)
        self.target_scale.copy_(scale)
        self.target_gain.copy_(inverse(scale))
        crowded = functional.pad(crowding(self.continuous(data.next_obs)), (0, 1), value=1)
        self.target_weight.copy_(scale.sign() / crowded**2)
        rests = resting(targets)
        self.spread_weight.copy_(torch.where(rests, RECIPE.resting_spread_weight, 1))
        self.weighs_spread = bool(rests.any())
        self._calibrate_range(data, targets[:, -1])

    def end_training(self) -> None:
        """A policy's gradient should follow the predicted mean, and not steer the noise. Nor should
        it follow a mean that has only been fitted to noise.
        """
        self.trains_spread = False

    def forecast(self, obs: Tensor, action: Tensor) -> "EnsembleForecast":
        return self._forecast(obs, action, self._inputs(obs, action).expand(self.members, -1, -1))

    def sample(self, obs: Tensor, action: Tensor, rng: Rng) -> Step:
        """Gives each row to one member, which costs a fraction of asking them all."""
        n, members = len(obs), self.members
        if n % members:
            return super().sample(obs, action, rng)
        obs, action = (rows.reshape(members, n // members, -1) for rows in (obs, action))
        forecast = self._forecast(obs, action, self._inputs(obs, action))
        next_obs, reward, continues = forecast.draw(rng)
        return Step(next_obs.reshape(n, -1), reward.reshape(n), continues.reshape(n))

    def disagreement(self, obs: Tensor, action: Tensor) -> Tensor:
        forecast = self.forecast(obs, action)
        beliefs = torch.cat([forecast.mean, *(c.softmax(-1) for c in forecast.class_logits)], -1)
        return (beliefs - beliefs.mean(0)).square().mean((0, 2)).sqrt()

    def continuous(self, obs: Tensor) -> Tensor:
        """The columns that get a Gaussian."""
        codec = self.problem.plain.observations
        if self.classes:
            return obs[..., codec.continuous]
        return obs[..., : codec.width] if self.problem.window else obs

    def targets(self, batch: Transitions) -> Tensor:
        reward = batch.reward.sub(batch.terminated.float(), alpha=self.end_reward)
        change = self.continuous(batch.next_obs - batch.obs)
        if self.problem.window:  # what an action does to a position is small beside its speed
            change = change - self.problem.window.trend(batch.obs)
        return torch.column_stack([self.wrapping.shortest(change), reward])

    def log_std(self, spread: Tensor) -> Tensor:
        share = torch.sigmoid(spread + self.spread_offset)
        return self.min_log_std + (self.max_log_std - self.min_log_std) * share

    def _calibrate_range(self, data: Transitions, reward: Tensor) -> None:
        """Keep predictions near the data, so that a planner cannot exploit extrapolation."""
        states = data.obs, data.next_obs
        seen = [torch.column_stack([self.continuous(obs), reward]) for obs in states]
        low, high = torch.cat(seen).aminmax(dim=0)
        margin = max(RECIPE.first_margin * annealing(data) ** 2, RECIPE.least_margin) * (high - low)
        margin = margin.maximum(self.target_scale)  # clipping the noise would shift its mean
        self.low.copy_(low - margin)
        self.high.copy_(high + margin)
        # Keep to the space's limits too, unless the env itself does not.
        codec = self.problem.observations
        self.low[:-1].clamp_(min=self.continuous(codec.low).minimum(low[:-1]))
        self.high[:-1].clamp_(max=self.continuous(codec.high).maximum(high[:-1]))

    def _calibrate_endings(self, data: Transitions) -> None:
        reached, ended = self.continuous(data.next_obs), data.terminated
        self.end_reward = end_reward(self._inputs(data.obs, data.action), data.reward, ended)
        self.limits.fit(reached, ended)
        ends = (ended & ~self.limits.crossed(reached)).sum()
        self.end_weight.copy_(torch.where(ends > 0, (len(data) / ends) ** 0.5, 0))
        self.learns_ends = bool(ends)

    def _inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.obs_inputs.forward(obs), self.action_inputs.forward(action)], -1)

    def _forecast(self, obs: Tensor, action: Tensor, inputs: Tensor) -> "EnsembleForecast":
        mean, spread, end, classes = self.network.forward(inputs).split_with_sizes(self.heads, -1)
        if self.linear is not None:
            mean = mean + self.linear.forward(inputs)
        class_logits = classes.split_with_sizes(self.classes, -1) if self.classes else ()
        return EnsembleForecast(self, obs, action, mean, spread, end.squeeze(-1), class_logits)


@dataclass
class EnsembleForecast(Forecast):
    """The members' heads, each [members, B, ...], in standardised units."""

    model: Ensemble
    obs: Tensor
    action: Tensor
    mean: Tensor
    spread: Tensor
    end_logit: Tensor
    class_logits: Sequence[Tensor]
    _scored: tuple[Transitions, Tensor] | None = None  # a batch and its targets, kept for reuse

    @property
    def members(self) -> int:
        return len(self.mean)

    def outcomes(self, rng: Rng) -> Outcomes:
        next_obs, reward, continues = self.draw(rng)
        prob = torch.full_like(reward, 1 / self.members)
        if self.class_logits:  # a factor of 1 that carries the gradient of the discrete draws
            log_prob = self._class_log_prob(next_obs)
            prob = prob * (log_prob - log_prob.detach()).exp()
        return Outcomes(*(part.transpose(0, 1) for part in (prob, next_obs, reward, continues)))

    def draw(self, rng: Rng) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's next observation, reward and probability of going on."""
        model, codec = self.model, self.model.problem.plain.observations
        mean, spread = self.mean, self.spread
        if not model.trains_spread:
            mean, spread = model.skill.trusted(mean), spread.detach()
        drawn = torch.addcmul(mean, model.log_std(spread).exp(), normal(mean.shape, rng))
        start = model.continuous(self.obs)
        if model.problem.window:
            start = start + model.problem.window.trend(self.obs)
        start = functional.pad(start, (0, 1)) + model.target_mean
        drawn = model.wrapping.wrapped(torch.addcmul(start, drawn, model.target_scale))
        drawn = drawn.clamp(model.low, model.high)
        next_obs, reward = drawn.split_with_sizes([drawn.shape[-1] - 1, 1], -1)
        continues = self._continues(next_obs)
        reward = reward.squeeze(-1)
        if model.end_reward:
            reward = reward.add(1 - continues, alpha=model.end_reward)
        if self.class_logits:
            values = [categorical(logits.softmax(-1), rng) for logits in self.class_logits]
            continuous, next_obs = next_obs, drawn.new_empty(*drawn.shape[:-1], codec.width)
            next_obs[..., codec.continuous] = continuous
            next_obs[..., codec.categorical] = (
                torch.stack(values, -1) + codec.low[codec.categorical]
            )
        obs = self.obs
        if model.problem.reward or model.problem.terminated:  # a wild reading could overflow them
            obs = obs.detach().clone()
            obs[..., codec.continuous] = model.continuous(obs).clamp(
                model.low[:-1], model.high[:-1]
            )
        given = apply_rules(model.problem, obs, self.action, next_obs, reward, continues)
        if model.problem.window:
            next_obs = model.problem.window.advance(self.obs, self.action, next_obs)
        return next_obs, *given

    def errors(self, batch: Transitions) -> Tensor:
        """Mean minus target for each continuous column and the reward, standardised."""
        if self._scored is None or self._scored[0] is not batch:
            model = self.model
            self._scored = batch, (model.targets(batch) - model.target_mean) * model.target_gain
        return self.mean - self._scored[1]

    def mean_errors(self, batch: Transitions) -> Tensor:
        errors, window = self.errors(batch) * self.model.target_scale, self.model.problem.window
        if window:
            return torch.cat([window.state_errors(errors[..., :-1]), errors[..., -1:]], -1)
        return errors

    def negative_log_likelihood(self, batch: Transitions) -> Tensor:
        model, spread = self.model, self.spread
        if model.weighs_spread:
            spread = spread.detach().lerp(spread, model.spread_weight)
        log_std, squares = model.log_std(spread), self.errors(batch).square()
        precision = (-2 * log_std).exp()
        loss = torch.addcmul(log_std, squares, precision, value=0.5)
        # β-NLL (Seitzer and others, 2022), so that precise columns do not take all the gradient.
        loss = (loss * log_std.detach().exp()) @ model.target_weight
        if model.learns_ends:
            ended = batch.terminated.float().expand_as(loss)
            surprise = functional.binary_cross_entropy_with_logits(
                self.end_logit, ended, pos_weight=model.end_weight, reduction="none"
            )
            if model.limits.found:
                surprise = surprise * ~model.limits.crossed(model.continuous(batch.next_obs))
            loss = loss + surprise
        if self.class_logits:
            loss = loss - self._class_log_prob(batch.next_obs.expand(self.members, -1, -1))
        return loss.mean(0)

    def _continues(self, reached: Tensor) -> Tensor:
        limits, end_weight = self.model.limits, self.model.end_weight
        within = limits.within(reached) if limits.found else torch.ones_like(self.end_logit)
        if not self.model.learns_ends:
            return within
        # Training gave terminations extra weight; dividing the odds by it restores them.
        return within * torch.sigmoid(end_weight.log() - self.end_logit)

    def _class_log_prob(self, next_obs: Tensor) -> Tensor:
        """Of the discrete columns of `next_obs` [members, B, width]: [members, B]."""
        codec = self.model.problem.plain.observations
        values = (next_obs[..., : codec.width] - codec.low)[..., codec.categorical]
        columns = zip(self.class_logits, values.long().split(1, -1), strict=True)
        return torch.cat([each.log_softmax(-1).gather(-1, at) for each, at in columns], -1).sum(-1)
