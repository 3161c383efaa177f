"""What `Run.ask` returns."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbrl_il.agent import Agent
from mbrl_il.collectors.stints import Stints, without_search
from mbrl_il.errors import InputError
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.masking.rounds import explorer_of, wishing
from mbrl_il.masks import any_legal
from mbrl_il.process import seeded
from mbrl_il.randomness import Rng
from mbrl_il.runs.parts import Parts
from mbrl_il.shielding.planners import ShieldedPlanner
from mbrl_il.shielding.shield import Shield, ShieldedPolicy, bare, dither
from mbrl_il.trainer import Trainer


@dataclass(eq=False, repr=False, kw_only=True)
class ExploringAgent(Agent):
    """The latest policy and the explorer, which take turns as they do in `train`.

    Its `state` holds the agent's memory, if any, and then whose turn it is and what the explorer
    was doing.
    """

    stints: Stints
    rng: Rng
    shield: Shield | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rng = self._exported_rng = self.rng
        self.carried_width += self.stints.width

    def __repr__(self) -> str:
        return f"ExploringAgent({self._name} of round {self.round})"

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """As `Agent.predict`, but it explores unless it is told to be `deterministic`."""
        return super().predict(observation, state, episode_start, deterministic, action_masks)

    def step(
        self, obs: Tensor, carried: Any, rng: Rng | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        view, actions = self.view, self.problem.actions
        width = self.carried_width - self.stints.width
        memory, turn, legal = carried[:, :width], carried[:, width:], None
        if rng is not None and (mask is not None or isinstance(self.policy, MaskedPolicy)):
            legal = partial(self._masked.redraw, mask=mask, rng=rng)
        if rng is None or (self.shield and self.shield.reach is None):
            action, memory = super().step(obs, memory, None, mask)
            if rng is not None:  # the first batch is the baseline's, which never sees its dither
                action = dither(actions, action, rng)
                action = action if mask is None else any_legal(action, mask, actions, rng)
            return action, torch.cat([memory, turn], 1)
        state = view.recall(obs, memory)
        action, turn = self.stints.step(state, turn, rng, legal)
        if self.shield:
            action = self.shield.forward(state, action, rng)[0]
            action = legal(self.shield.backup, state, action) if legal else action
        if view.window:
            turn = torch.cat([view.carry(state, action.clamp(actions.low, actions.high)), turn], 1)
        return action, turn

    @property
    def _name(self) -> str:
        return f"{super()._name} with the explorer's {type(self.stints.explorer).__name__}"


def exploring_agent(latest: Agent, parts: Parts, seed: int, rng: Rng) -> ExploringAgent:
    """Prepare the coming round as `train` would, and hand it out instead of playing it."""
    problem, collector, data = parts.view.problem, parts.collector, parts.data
    if collector.sets_states:
        raise InputError("`ask` gives a policy, and this run's collector sets the env's state.")
    if isinstance(parts.planner, ShieldedPlanner):
        parts.planner.copier.require_trusted()
    trainer = Trainer(problem, parts.learner, parts.planner, data, seed, parts.view, parts.masks)
    with seeded(rng), torch.no_grad():
        exploration = trainer.prepare(parts.warden or collector, rng)
    explorer = bare((exploration and exploration.policy) or explorer_of(exploration, problem))
    explorer = without_search(getattr(collector, "explorer", None), explorer)
    share = exploration.share if exploration else 0.0
    if share and not len(data) and parts.settings.simulator is None:
        share = 1.0  # an untrained policy has nothing to show
    stints = Stints(
        bare(own := wishing(latest.policy)), explorer, share, problem.actions, len(data)
    )
    shared = {field.name: getattr(latest, field.name) for field in fields(Agent)}
    shield = own.shield if isinstance(own, ShieldedPolicy) else None
    if isinstance(parts.planner, ShieldedPlanner) and parts.planner.shield.reach is None:
        shared["policy"] = parts.planner.copier.alone
    return ExploringAgent(**shared, stints=stints, rng=rng, shield=shield)
