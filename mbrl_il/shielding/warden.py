"""Stands between a collector and the system, so that no collector or explorer gets past it."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Collector, Exploration, Model, Plan, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.metrics import Row
from mbrl_il.nn.rollouts import imagine
from mbrl_il.randomness import Rng
from mbrl_il.shielding.pid import Carrier
from mbrl_il.shielding.planners import LimitedPlanner, ShieldedPlanner
from mbrl_il.shielding.shield import DITHER, ShieldedPolicy, bare, distance, dither

FIRST_STEPS = 50  # that the user's own controller takes
_REFERENCE_EVERY = 5  # episodes
_PARTICLES, _STEPS = 16, 8


class Warden(Collector):
    """Has `collector` wish for each action, and sends what the shield makes of it.

    With no baseline, it sends the planned action in place of one that looks riskier in the model.

    Attributes:
        reported: The crossings that the user has been warned of.
        compares: Whether the baseline plays an episode now and then, until it has been beaten.
    """

    def __init__(self, collector: Collector, planner: LimitedPlanner, reported: set[str]) -> None:
        if collector.sets_states and isinstance(planner, ShieldedPlanner):
            raise InputError("A baseline acts from resets, so the collector must not set states.")
        self.collector, self.planner, self.reported = collector, planner, reported
        self.system, self.limits, self.compares = collector.system, planner.limits, False
        self._hand_overs, self._watched = 0, False  # in the round's steps, if it took any
        self._episodes, self._reference, self._alone = 0, False, False
        self._shown: list[np.ndarray] = []  # to the controller, in the open episode
        self._failure: InputError | None = None
        self._steering: tuple[Model, Policy] | None = None

    def prepare(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Exploration | None:
        self._episodes = len(data.starts()) if len(data) else 0
        if not isinstance(self.planner, ShieldedPlanner):
            self._steering = (model, self.planner.quick()) if len(data) else None
            return self.collector.prepare(plan, self.planner.limited(model, data), data, rng)
        found = self.collector.prepare(replace(plan, policy=bare(plan.policy)), model, data, rng)
        if found and found.policy:
            return replace(found, policy=ShieldedPolicy(found.policy, self.planner.shield))
        return found

    def collect(self, policy: Policy, n: int, rng: Rng) -> Transitions:
        self._rng, self._hand_overs, self._watched = rng, 0, True
        self.system.guard = None if self.collector.sets_states else self
        if isinstance(self.planner, ShieldedPlanner) and self.system.steps < FIRST_STEPS:
            self._catch_up()
        try:
            return self.collector.collect(bare(policy), n, rng)
        finally:
            self.system.guard = None

    def choose(self, state: Tensor, wish: Tensor) -> tuple[Tensor, bool]:
        """The action to send, and whether the baseline is playing the episode by itself."""
        planner, self._wish = self.planner, wish.numpy(force=True).reshape(1, -1)
        if not isinstance(planner, ShieldedPlanner):
            steered = self._riskier(state, wish)
            self._hand_overs += steered
            return (self._steering[1].act(state) if self._steering and steered else wish), False
        controller, shield = planner.copier.controller, planner.shield
        if self.system.episode_step == 0:
            self._episodes, self._alone, self._shown = self._episodes + 1, True, []
            due = self.compares and self._episodes % _REFERENCE_EVERY == 0
            self._reference = due and not planner.better and self.system.steps >= FIRST_STEPS
            alone = planner.copier.alone
            self._player = alone.player() if isinstance(alone, Carrier) else alone.act
            controller.reset()
        if self.system.steps < FIRST_STEPS:
            self._shown.append(obs := self.system.problem.observations.encode(self.system.shown))
            action = dither(shield.actions, state.new_tensor(controller.act(obs))[None], self._rng)
        elif self._reference:
            action = self._player(state)
        else:
            action, handed_over = shield.forward(state, wish, self._rng)
            self._hand_overs += int(handed_over)
            self._alone = self._alone and bool(distance(shield, state, action) <= DITHER)
            return action, False
        self._wish = action.numpy(force=True)
        return action, True

    def note(self, row: np.ndarray) -> dict[str, np.ndarray]:
        """The journal's further fields for the step just taken, which is [1, columns]."""
        fields = {"wished": self._wish}
        if self.limits:
            matrix = torch.from_numpy(row).to(self.system.problem.device)
            step = Transitions.from_matrix(matrix, self.system.problem.observations.width)
            try:
                self._crossed = self.limits.crossed(step.obs, step.action, step.next_obs)
                fields["crossed"] = self._crossed.numpy(force=True)
            except InputError as error:  # the step must be stored all the same
                self._failure = error
        return fields

    def review(self) -> None:
        """Once the step is stored, report a crossing that the baseline did not prevent."""
        if self._failure:
            raise self._failure
        if not (self.limits and isinstance(self.planner, ShieldedPlanner) and self._crossed.any()):
            return
        steps, what = self.system.steps, self._named(self._crossed)
        if steps <= FIRST_STEPS:
            raise InputError(
                f"The baseline itself, with a small dither, crossed a limit at step {steps}: "
                f"{what}. The shield hands over to the baseline, so it could not keep that limit "
                "either, and the run has stopped. Check the limits and the baseline."
            )
        who = "The baseline itself" if self._alone else "In spite of the shield, the run"
        self._report(f"{who} crossed a limit at step {steps}: {what}.", who + what)

    def row(self, batch: Transitions, *, logged: bool) -> Row:
        """What a round's row says of its plain `batch`."""
        watched, self._watched = self._watched, False
        if not self.limits:
            return {}
        crossed = self.limits.crossed(batch.obs, batch.action, batch.next_obs)
        count, what = int(crossed.any(-1).sum()), self._named(crossed)
        if count and not watched:
            self._report(f"Some of the recorded steps cross a limit: {what}.", what)
        row: Row = {"limits/logged_crossings" if logged else "limits/crossings": count}
        return row | ({"limits/hand_overs": self._hand_overs} if watched else {})

    def _catch_up(self) -> None:
        """Copying the controller has changed its memory, so show it the open episode again."""
        assert isinstance(self.planner, ShieldedPlanner)
        if self.system.obs is not None:
            controller = self.planner.copier.controller
            controller.reset()
            for obs in self._shown:
                controller.act(obs)

    def _riskier(self, state: Tensor, wish: Tensor) -> bool:
        """Whether the policy crosses more often in the model after `wish` than after its own."""
        if not (self._steering and self.limits):
            return False
        (model, policy), plain = self._steering, self.system.problem.observations
        firsts = [torch.cat([wish, policy.act(state)]).repeat(_PARTICLES, 1)]
        rollout = imagine(
            model,
            lambda obs: firsts.pop() if firsts else policy.act(obs),
            state.expand(2 * _PARTICLES, -1),
            1 if plain.finite else _STEPS,
            self._rng,
        )
        obs = rollout.obs[..., : plain.width]
        steps = obs[:-1].flatten(0, 1), torch.cat(rollout.actions), obs[1:].flatten(0, 1)
        crossed = self.limits.crossed(*steps).any(-1).view(-1, _PARTICLES, 2)
        wished, planned = crossed.any(0).sum(0).tolist()
        return wished > planned

    def _named(self, crossed: Tensor) -> str:
        assert self.limits
        flags = zip(self.limits.names, crossed.any(0).tolist(), strict=True)
        return " and ".join(name for name, flag in flags if flag)

    def _report(self, sentence: str, key: str) -> None:
        if key not in self.reported:
            self.reported.add(key)
            warnings.warn(sentence, stacklevel=2)
