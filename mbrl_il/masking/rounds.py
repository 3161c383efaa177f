"""What a round hands each component once its data holds masks."""

from functools import cached_property

from torch import Tensor

from mbrl_il.core import Exploration, Model, Plan, Policy
from mbrl_il.data import Dataset
from mbrl_il.masking.learning import LearnedMasks
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.policies import TablePolicy, UniformPolicy
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng


def obeying(plan: Plan, model: Model, masks: LearnedMasks | None) -> Plan:
    """A planner's `plan`, kept to the legal actions."""
    if masks is None:
        return plan
    return Plan(MaskedPolicy.of(masks.problem, plan, model, masks), plan.value)


def imagined(policy: Policy, model: Model, data: Dataset) -> Model:
    """`model`, under the masks that `policy` obeys, if any."""
    return policy.imagined(model, data) if isinstance(policy, MaskedPolicy) else model


def wishing(policy: Policy) -> Policy:
    """The planner's own policy. On the system, only the system's own mask should hold it back."""
    return policy.policy if isinstance(policy, MaskedPolicy) else policy


def explorer_of(exploration: Exploration | None, problem: Problem) -> Policy:
    """Who chooses a round's exploratory actions. Where the collector does not say, any is good."""
    if exploration and exploration.policy:
        return getattr(exploration.policy, "when_masked", exploration.policy)
    if exploration and exploration.pairs is not None:
        return TablePolicy(problem, exploration.pairs)
    return UniformPolicy(problem.actions)


class Substitute:
    """A round's `System.instead`: whoever wished for a masked action chooses among the rest."""

    def __init__(
        self, problem: Problem, plan: Plan, model: Model, exploration: Exploration | None, rng: Rng
    ) -> None:
        self.problem, self.plan, self.model = problem, plan, model
        self.exploration, self.rng = exploration, rng

    def __call__(self, obs: Tensor, wished: Tensor, mask: Tensor, exploratory: bool) -> Tensor:
        actor = self._explorer if exploratory else self._acting.policy
        return self._acting.redraw(actor, obs, wished, mask, self.rng)

    @cached_property
    def _acting(self) -> MaskedPolicy:
        return MaskedPolicy.of(self.problem, self.plan, self.model)

    @cached_property
    def _explorer(self) -> Policy:
        return explorer_of(self.exploration, self.problem)
