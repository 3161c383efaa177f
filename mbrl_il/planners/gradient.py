"""A planner that takes gradients through the model."""

import math

import torch
from torch import Tensor

from mbrl_il.core import Model, Step
from mbrl_il.planners.actor_critic import ActorCritic
from mbrl_il.planners.actors import CategoricalActor, GaussianActor
from mbrl_il.planners.caution import Caution
from mbrl_il.planners.imagination import Rollout, unroll
from mbrl_il.randomness import Rng

_TEMPERATURE_RATE = 0.05


class GradientPlanner(ActorCritic):
    """An entropy-regularised actor that climbs the λ-returns of short, differentiable rollouts.

    The entropy stays out of the value, which the advantage loss needs in real reward units.
    """

    actor: CategoricalActor | GaussianActor
    temperature = 0.01  # follows the actor's target entropy

    def actor_class(self) -> type[CategoricalActor | GaussianActor]:
        return CategoricalActor if self.problem.actions.finite else GaussianActor

    def improve(
        self, model: Model, caution: Caution, starts: Tensor, rate: float, rng: Rng
    ) -> tuple[Rollout, Tensor]:
        actor, value, draws = self.actor, self.critic.value, []

        def advance(obs: Tensor) -> Step:
            step, draw = actor.step(model, obs, rng)
            draws.append(draw)
            return step

        rollout = caution.apply(unroll(advance, starts, self.horizon), actor)
        returns = rollout.returns(value(rollout.obs[1:]), caution.gamma)
        alive = rollout.alive()[:-1]
        entropy = (actor.entropy(torch.stack(draws)) * alive).sum() / alive.sum()
        if value.scale > 0:
            gain = returns[0].mean() / value.scale + self.temperature * entropy
            self.optimiser.minimise(-gain, rate)
            shortfall = max(-1.0, min(1.0, actor.target_entropy - self.cooling - entropy.item()))
            warmer = self.temperature * math.exp(_TEMPERATURE_RATE * shortfall)
            self.temperature = min(max(warmer, 1e-5), 10.0)
        return rollout, returns
