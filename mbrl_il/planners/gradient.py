"""A planner that takes gradients through the model."""

import math

from torch import Tensor

from mbrl_il.core import Metrics, Model, Plan
from mbrl_il.data import Dataset
from mbrl_il.defaults import tuning
from mbrl_il.networks import frozen_copy
from mbrl_il.planners.actor_critic import ActorCritic
from mbrl_il.planners.actors import CategoricalActor, GaussianActor
from mbrl_il.planners.caution import Caution
from mbrl_il.planners.imagination import Rollout, unroll
from mbrl_il.planners.slopes import Pathwise, Rivals
from mbrl_il.planners.steady import SteadyPolicy
from mbrl_il.randomness import Rng

_TEMPERATURE_RATE = 0.05


class GradientPlanner(ActorCritic):
    """An entropy-regularised actor that climbs the λ-returns of short, differentiable rollouts.

    The entropy stays out of the value, which the advantage loss needs in real reward units.
    """

    actor: CategoricalActor | GaussianActor
    temperature = 0.01  # follows the actor's target entropy
    steady: SteadyPolicy | None = None

    def actor_class(self) -> type[CategoricalActor | GaussianActor]:
        return CategoricalActor if self.problem.actions.finite else GaussianActor

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        metrics = super().update(model, data, rng)
        if tuning(self.problem).gait:
            self.steady = SteadyPolicy(self.actor, self.steady)
        return metrics

    def plan(self) -> Plan:
        if self.steady is None:
            return super().plan()
        return Plan(self.steady, frozen_copy(self.critic.value))

    def improve(
        self, model: Model, caution: Caution, starts: Tensor, rate: float, rng: Rng
    ) -> tuple[Rollout, Tensor]:
        actor, value = self.actor, self.critic.value
        slopes = (
            Pathwise(actor, model, rng)
            if isinstance(actor, GaussianActor)
            else Rivals(actor, model, rng)
        )
        rollout = caution.apply(unroll(slopes.advance, starts, self.horizon), actor)
        returns = rollout.returns(value(rollout.obs[1:]), caution.gamma)
        if value.scale > 0:
            climbs = slopes.objectives(
                returns[0].mean() / value.scale, rollout, lambda obs: caution.gamma * value(obs)
            )
            for gain, entropy in climbs:
                self.optimiser.minimise(-gain - self.temperature * entropy, rate)
            shortfall = max(-1.0, min(1.0, actor.target_entropy - self.cooling - entropy.item()))
            warmer = self.temperature * math.exp(_TEMPERATURE_RATE * shortfall)
            self.temperature = min(max(warmer, 1e-5), 10.0)
        return rollout, returns
