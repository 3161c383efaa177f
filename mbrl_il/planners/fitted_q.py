"""Fitted Q iteration (Ernst and others, 2005) on networks, for discrete actions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.errors import InputError
from mbrl_il.nn.actor_critic import Actor
from mbrl_il.nn.networks import Normaliser, inverse
from mbrl_il.nn.rollouts import Rollout, imagine, open_loop
from mbrl_il.planners.gradient import GradientPlanner, RoundContext
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, categorical, integers

MAX_ACTIONS = 4096
_COMPARED = 4  # actions backed up at each state, at most
_FITS, _FIT_STATES = 2, 192  # for each batch of rollouts
_SHARPNESS = 1.5  # of the softmax that rollouts follow, per typical gap between actions


class GreedyActor(Actor):
    """Takes the action whose fitted advantage is highest."""

    def __init__(self, problem: Problem, inputs: Normaliser, hidden: Sequence[int]) -> None:
        super().__init__(problem, inputs, [*hidden, problem.actions.count])
        self.choices = problem.actions.all_rows()

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.choices[self.heads(obs).argmax(-1)]

    def preferences(self, obs: Tensor) -> Tensor:
        return self.heads(obs)


class FittedQ(GradientPlanner):
    """Fits Q = V + A. V learns as in `GradientPlanner`, and A follows the model's backups.

    The two have a network each, since the gaps between actions are tiny beside the values.
    """

    tuned_as = "fqi"
    actor: GreedyActor

    def make_actor(self) -> GreedyActor:
        if not 0 < self.problem.actions.count <= MAX_ACTIONS:
            raise InputError(
                f"Fitted Q iteration needs discrete actions, at most {MAX_ACTIONS} in all, not "
                f"{self.problem.action_space}. Use the planner gradient, mpc or ppo."
            )
        return GreedyActor(self.problem, self.inputs, self.hidden)

    def improve(self, context: RoundContext, rate: Tensor) -> tuple[Rollout, Tensor]:
        actor, rng = self.actor, context.rng

        def act(obs: Tensor) -> Tensor:
            chosen = categorical((_SHARPNESS * actor.heads(obs)).softmax(-1), rng)
            return actor.choices[chosen]

        with torch.no_grad():
            rollout = imagine(context.model, act, context.starts.obs, self.horizon, rng)
            rollout = context.penalty.apply(rollout, actor)
            returns = self.critic.returns(rollout, context.gamma)
        states, alive = rollout.obs[:-1].flatten(0, 1), rollout.alive()[:-1].flatten()
        for _ in range(_FITS):
            rows = torch.multinomial(alive, _FIT_STATES, replacement=True, generator=rng)
            self.optimiser.minimise(self._advantage_loss(context, states[rows]), rate)
        return rollout, returns

    def _advantage_loss(self, context: RoundContext, obs: Tensor) -> Tensor:
        choices, predicted = self.actor.choices, self.actor.heads(obs)
        compared = torch.arange(len(choices), device=obs.device).expand(len(obs), -1)
        if len(choices) > _COMPARED:
            others = integers(len(choices), (len(obs), _COMPARED - 1), context.rng)
            compared = torch.column_stack([predicted.argmax(-1), others])
        backups = [self._backup(context, obs, choices[index]) for index in compared.T]
        gaps = _centred(torch.column_stack(backups))
        predicted = _centred(predicted.gather(1, compared))
        return functional.huber_loss(predicted, gaps * inverse(gaps.abs().mean()))

    @torch.no_grad()
    def _backup(self, context: RoundContext, obs: Tensor, action: Tensor) -> Tensor:
        # Common random numbers for all the actions, so that noise cancels in their differences.
        step = open_loop(context.model, action[None], obs, context.rng.clone_state())
        return self.critic.returns(context.penalty.apply(step, self.actor), context.gamma)[0]


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)
