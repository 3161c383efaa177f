"""Gives a run's agent its gain, and keeps one that has only logs to what they support."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from mbrl_il.agent import Agent
from mbrl_il.core import Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.gain import Gain
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.masking.rounds import wishing
from mbrl_il.metrics import Row
from mbrl_il.offline.behaviour import find_behaviour
from mbrl_il.offline.caution import Caution
from mbrl_il.offline.findings import judge_logs
from mbrl_il.outliers import sound_rows
from mbrl_il.process import seeded
from mbrl_il.randomness import Rng, derive_rng
from mbrl_il.runs.history import History
from mbrl_il.runs.parts import Parts
from mbrl_il.shielding.baseline import BASELINES
from mbrl_il.shielding.comparison import copy_gain
from mbrl_il.shielding.planners import ShieldedPlanner, quick
from mbrl_il.shielding.replay import LONGEST, Replay, episode_steps
from mbrl_il.shielding.surrogate import EXACT
from mbrl_il.systems.system import EPISODE_CAP

_POOL, _FEWEST_ROWS, _FEWEST_STARTS = 10_000, 1000, 16
_LATER_IF_FREE, _LATER_IF_NEAR = 10, 2  # rounds


class Gains:
    """For the rounds up to `steps` real ones, with that many `episodes` of evaluation.

    Attributes:
        alone: Whether logs are all that the run has to judge an agent by.
    """

    def __init__(self, parts: Parts, history: History, steps: int, episodes: int | None) -> None:
        self.settings, self.problem = parts.settings, parts.view.problem.plain
        self.history, self.seed, self._seconds = history, history.seed(parts.settings.seed), 0.0
        self.caution: Caution | None = None
        told = steps == sum(map(len, history.told))
        self.alone = told and episodes == 0 and parts.settings.baseline is None
        if history.rows and parts.settings.baseline is None and (told or history.logged):
            rows = history.rows if told else history.rows[: history.logged]
            newest = len(history.told[-1]) if told and history.told else len(rows)
            self._study(rows, max(newest, _FEWEST_ROWS), parts.system.episode_limit)

    @property
    def columns(self) -> set[int]:
        """Those of the observation that must never be ignored."""
        return self.caution.behaviour.columns(self.logs) if self.caution and self.alone else set()

    @property
    def later_rounds(self) -> int | None:
        """As `History.backlog` takes it. The nearer that the agent must keep to the logged
        controller, the less it gains from a well-trained planner.
        """
        if not (self.caution and self.alone and self.settings.cautious):
            return None
        levels = self.caution.levels()
        return _LATER_IF_FREE if None in levels else _LATER_IF_NEAR * (len(levels) > 1)

    def offer(self, agent: Agent, parts: Parts, row: Row, *, last: bool) -> Agent:
        """A round's `agent`, as the run may keep it."""
        if isinstance(parts.planner, ShieldedPlanner):
            return replace(agent, gain=parts.planner.gain(parts.data))
        if not (self.caution and self.alone):
            return agent
        if not last:
            policy = self.caution.copy(agent.view) if self.settings.cautious else agent.policy
            return _with(agent, policy, Gain(0.0, steps=self.steps))
        level, gain = self._weigh(agent, parts, free=not self.settings.cautious)
        row |= judge_logs(self.caution, level, gain, self._names).row()
        row["logs/spread"] = float(self.caution.behaviour.spread.min())
        row["logs/policy"] = "planned" if level is None else "blend" if level else "copy"
        return _with(agent, self.caution.policy(agent.policy, agent.view, level), gain)

    def settle(self, kept: Agent, parts: Parts, row: Row, *, last: bool) -> None:
        """Give the agent that the run has `kept` its gain, and add that to `row`."""
        kept.gain = self._gain(kept, parts, last)
        row |= kept.gain.row() if kept.gain else {}

    def take_seconds(self) -> float:
        """Those spent since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _gain(self, kept: Agent, parts: Parts, last: bool) -> Gain | None:
        planner = parts.planner
        if isinstance(planner, ShieldedPlanner) and isinstance(wishing(kept.policy), BASELINES):
            steps = planner.steps(parts.data)
            if planner.copier.error < EXACT:
                rounding = EXACT * steps * float(parts.data.latest().reward.abs().median())
                return Gain(0.0, -rounding, rounding, steps)
            if not last:
                return Gain(0.0, steps=steps)
            with self._stage("weigh") as rng:
                states = Dataset(parts.view.states(sound_rows(parts.data.all(), self.problem)))
                return copy_gain(planner.replay(parts.learner.model(), states, rng), planner.copier)
        if last and self.caution and not self.alone:
            return self._weigh(kept, parts, free=True)[1]
        return kept.gain

    def _study(self, rows: Transitions, newest: int, limit: int) -> None:
        """The controller is the one that wrote the `newest` rows."""
        known = self.settings.episode_limit or limit != EPISODE_CAP
        self.steps = episode_steps(rows[-newest:], limit if known else None)
        with self._stage("copy") as rng:
            self.logs, self.span = self._some(rows[-newest:], rng), (len(rows) - newest, len(rows))
            memory = self.settings.memory != 0 and rows.action_mask is None
            behaviour = find_behaviour(self.problem, self.logs, rng, memory=memory)
        self.caution = Caution(behaviour, self.logs)

    def _weigh(self, agent: Agent, parts: Parts, *, free: bool) -> tuple[float | None, Gain]:
        assert self.caution
        view, rows, (start, end) = agent.view, parts.data.all(), self.span
        with self._stage("weigh") as rng:
            others = Transitions.concatenate([rows[: max(start, 0)], rows[end:]])
            rows = Transitions.concatenate([self.logs, self._some(others, rng)])
            self.caution.cover(rows)
            replay = Replay(
                *(view.problem, agent.model, view.states(rows), self.steps, rng),
                logged=len(self.logs),
                fewest=_FEWEST_STARTS,
                limits=parts.safeguards.limits,
            )
            return self.caution.choose(quick(agent.policy), view, replay, free=free)

    def _some(self, rows: Transitions, rng: Rng) -> Transitions:
        """About `_POOL` sound ones, in whole stretches from all over."""
        if len(rows) > _POOL:
            stretch = (rows.ages() % LONGEST == 0).cumsum(0) - 1
            order = torch.randperm(int(stretch[-1]) + 1, generator=rng, device=rng.device)
            fitting = order[stretch.bincount()[order].cumsum(0) <= _POOL]
            rows = rows[torch.isin(stretch, fitting)]
        return sound_rows(rows, self.problem)

    @property
    def _names(self) -> list[str]:
        """Of the actions: the log's own, where they were given."""
        given, ours = (self.settings.log_columns or {}).get("action"), self.problem.actions.names
        given = [given] if isinstance(given, str) else given or ours
        return list(given if len(given) == len(ours) else ours)

    @contextmanager
    def _stage(self, name: str) -> Iterator[Rng]:
        rng = derive_rng(self.seed, len(self.history.rows or ()), name, self.problem.device)
        start = time.perf_counter()
        with seeded(rng), torch.no_grad():
            yield rng
        self._seconds += time.perf_counter() - start


def _with(agent: Agent, policy: Policy, gain: Gain) -> Agent:
    if isinstance(own := agent.policy, MaskedPolicy) and policy is not own:
        policy = MaskedPolicy(policy, own.masks, own.ranking)
    return replace(agent, policy=policy, gain=gain)
