"""The paper's generative model: a real step from any chosen state and action."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.collectors.episodes import MixedCollector
from mbrl_il.core import Exploration, Explorer, Model, Plan, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.masks import offers_choice
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, draw_seed, uniform
from mbrl_il.states import StateAccess, is_bare, overrider
from mbrl_il.systems.system import System
from mbrl_il.tabular import FiniteMDP
from mbrl_il.tabular.gauss_seidel import compiled
from mbrl_il.tabular.tables import TABLE_ENVS, departure
from mbrl_il.tabular.tabulate import as_transitions


class GenerativeCollector(MixedCollector):
    """Samples pairs from discounted occupancies, or from a given distribution.

    A policy's occupancy is sampled by a walk that restarts with probability 1 - γ a step and
    knows no time limit. Every step of the walk is counted and kept.

    Args:
        explorer: Chooses the policy whose occupancy gives the exploratory pairs.
        explore_share: The share of real steps that are exploratory.
        distribution: Gives the exploratory pairs in the explorer's place. It is "uniform", or
            weights [S, A] on a finite problem, or a function from a NumPy generator to one
            observation and one action.
    """

    sets_states = True
    transient = ("_exploratory", "_paused", "_table", "_access", "_sampler", "_pairs")

    def __init__(
        self,
        problem: Problem,
        *,
        explorer: Explorer | None = None,
        explore_share: float = 0.5,
        distribution: Any = None,
    ) -> None:
        super().__init__(problem, explorer=explorer, explore_share=explore_share)
        self._sampler: Callable | None = distribution if callable(distribution) else None
        self._given = distribution is not None
        self._pairs = _pair_table(problem, distribution) if self._given else None
        self._paused: dict[bool, tuple] = {}  # each walk's observation, mask and state
        self.table_states = [-1, -1]  # the same for an env that steps by its table
        self.lead = 0.0  # exploratory steps beyond their share

    def prepare(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Exploration | None:  # type: ignore[override]
        self._access  # noqa: B018  (refuses an env without access before any planning)
        if not self._given:
            return Exploration(self.explore_share, super().prepare(plan, model, data, rng).policy)
        return None if self._pairs is None else Exploration(self.explore_share, pairs=self._pairs)

    def collect(self, policy: Policy, n: int, rng: Rng) -> Transitions:
        exploratory = min(max(round(n * self.explore_share - self.lead), 0), n)
        self.lead += exploratory - n * self.explore_share
        if exploratory and self._given:
            self._step_from(*self._draw_pairs(exploratory, rng), rng)
        elif exploratory:
            self._walk(self._exploratory, exploratory, True, rng)
        if n > exploratory:
            self._walk(policy, n - exploratory, False, rng)
        return self.system.take()

    @cached_property
    def _table(self) -> "TableSampler | None":
        env = self.system.env
        # A draw from the table must be all that `env.step` does. A step counter is more.
        by_table = is_bare(env) and type(env.unwrapped) in TABLE_ENVS and not departure(env)
        return TableSampler(self.system) if by_table else None

    @cached_property
    def _access(self) -> StateAccess:
        access, inner, reason = StateAccess(self.system.env), self.system.env.unwrapped, ""
        if access.why_not_settable and (self._given or access.why_not_restorable):
            reason = access.why_not_settable if self._given else access.why_not_restorable
        elif access.by_attributes and overrider(inner, "step"):  # it may ignore them
            reason = (
                f"{type(inner).__name__} has a step of its own, and neither set_observation(obs) "
                "nor save_state() and restore_state(state)"
            )
        if reason:
            raise InputError(
                f"The generative collector must set the env's state, but {reason}. "
                "Add those methods, or use the collector 'episodes'."
            )
        return access

    def _draw_pairs(self, n: int, rng: Rng) -> tuple[Tensor, Tensor]:
        observations, actions = self.problem.observations, self.problem.actions
        if self._pairs is not None:
            cumulative = self._pairs.flatten().double().cumsum(0)
            draws = torch.rand(n, generator=rng, dtype=torch.float64, device=rng.device)
            pair = torch.searchsorted(cumulative, draws * cumulative[-1], right=True)
            return self.problem.pair_rows(pair)
        if self._sampler is None:
            return observations.sample((n,), rng), actions.sample((n,), rng)
        generator = np.random.default_rng(draw_seed(rng))
        pairs = [self._sampler(generator) for _ in range(n)]
        drawn = []
        for codec, values in zip((observations, actions), zip(*pairs, strict=True), strict=True):
            rows = torch.tensor(np.stack([codec.encode(v) for v in values]), device=rng.device)
            fractional = (rows[:, codec.categorical] % 1).any(-1)
            outside = ~((rows >= codec.low) & (rows <= codec.high)).all(-1) | fractional
            if outside.any():
                value = values[int(outside.nonzero()[0])]
                raise InputError(f"The distribution gave {value}, which is not in {codec.space}.")
            drawn.append(rows)
        return drawn[0], drawn[1]

    def _step_from(self, obs: Tensor, action: Tensor, rng: Rng) -> None:
        system, access = self.system, self._access
        if self._table:
            system.record(self._table.step(obs, action, rng))
            return
        system.reset(draw_seed(rng))
        for row, chosen in zip(obs.numpy(force=True), action, strict=True):
            if system.obs is None:  # wrappers may insist on a reset after an episode's end
                system.reset(draw_seed(rng))
            system.place(access.set_observation(self.problem.observations.decode(row)))
            if system.mask is not None and not offers_choice(system.mask, self.problem.actions):
                system.reset(draw_seed(rng))  # no episode goes on from that state
            system.step(chosen, exploratory=True)

    def _walk(self, policy: Policy, n: int, exploratory: bool, rng: Rng) -> None:
        """Walks pause between rounds, or short rounds would never see late states."""
        system, access, decode = self.system, self._access, self.problem.observations.decode
        if self._table:
            state = self.table_states[exploratory]
            batch, self.table_states[exploratory] = self._table.walk(
                policy, state, n, exploratory, rng
            )
            system.record(batch)
            return
        obs: Tensor | None = system.reset(draw_seed(rng))
        if exploratory in self._paused:
            shown, mask, state = self._paused.pop(exploratory)
            if access.why_not_restorable:
                access.set_observation(shown)
            else:
                access.restore(state)
            obs = system.place(shown, mask=mask)
        for stops in (uniform((n,), rng) >= self.problem.gamma).tolist():
            obs = system.reset(draw_seed(rng)) if obs is None else obs
            system.step(policy.act(obs, rng), exploratory=exploratory)
            obs = None if stops else system.obs
            if obs is not None:
                access.restart_clock()
                system.place(shown := decode(obs[0].numpy(force=True)), mask=system.mask)
        if obs is not None:
            saved = None if access.why_not_restorable else access.save()
            self._paused[exploratory] = shown, system.mask, saved


def _pair_table(problem: Problem, distribution: Any) -> Tensor | None:
    """Probabilities [S, A], or None for a distribution that can only be sampled."""
    observations, shape = problem.observations, (problem.observations.count, problem.actions.count)
    if callable(distribution):
        return None
    if isinstance(distribution, str):
        if distribution != "uniform":
            raise InputError(f"Unknown distribution {distribution!r}. The only name is 'uniform'.")
        if not bool((observations.high - observations.low).isfinite().all()):
            raise InputError(
                f"No distribution is uniform over {observations.space}, which is unbounded. "
                "Give a function that draws an observation and an action."
            )
        if not problem.pairs:
            return None
        return torch.full(shape, 1 / problem.pairs, device=problem.device)
    weights = torch.as_tensor(distribution, dtype=torch.float32, device=problem.device)
    if not problem.pairs or weights.shape != shape:
        raise InputError(
            f"The distribution has shape {tuple(weights.shape)}, but needs one weight for each "
            f"state and action of a finite problem: {shape}."
        )
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.sum() > 0):
        raise InputError("The distribution's weights must be finite, at least 0, and not all 0.")
    return weights / weights.sum()


class TableSampler:
    """Draws steps from an env's table, many at a time."""

    def __init__(self, system: System) -> None:
        mdp, problem = FiniteMDP.from_env(system.env), system.problem
        self.problem, self.start, self.table = problem, mdp.start.cumsum(), mdp.outcomes
        self.system, self.masks = system, system.mask_reader.table(problem.observations)

    def step(self, obs: Tensor, action: Tensor, rng: Rng) -> Transitions:
        """One exploratory step from each pair."""
        if self.masks is not None:
            mask = self.masks[self.problem.observations.index(obs)]
            action = self.system.substitute(obs, action, mask, True)
        table, pair = self.table, self.problem.pair_index(obs, action).numpy(force=True)
        entry = _step(table.offsets, table.prob, pair, np.random.default_rng(draw_seed(rng)))
        return self._batch(entry, True)

    def walk(
        self, policy: Policy, state: int, n: int, exploratory: bool, rng: Rng
    ) -> tuple[Transitions, int]:
        """`n` steps from `state` (-1 for a reset), and the state in which the walk paused."""
        problem, table, generator = self.problem, self.table, np.random.default_rng(draw_seed(rng))
        choice = self._choice(policy, exploratory)
        cumulative = choice.double().cumsum(-1).numpy(force=True)
        columns = table.offsets, table.prob, table.next_state, table.terminated, self.start
        entry, step, state = _walk(*columns, cumulative, problem.gamma, state, n, generator)
        batch = self._batch(entry, exploratory)
        return replace(batch, step=torch.from_numpy(step).to(problem.device)), state

    def _choice(self, policy: Policy, exploratory: bool) -> Tensor:
        """Weights [S, A] of the actions that would be sent."""
        states, actions = self.problem.observations.all_rows(), self.problem.actions
        wishes = policy.probabilities(states, actions)
        if self.masks is None:
            return wishes
        legal, wished = wishes * self.masks, actions.rows(wishes.argmax(1))
        other = actions.index(self.system.substitute(states, wished, self.masks, exploratory))
        return legal.where(legal.any(1, keepdim=True), functional.one_hot(other, actions.count))

    def _batch(self, entry: np.ndarray, exploratory: bool) -> Transitions:
        rows = as_transitions(self.table, self.problem, np.ones(len(entry), np.float32), entry)
        if self.masks is not None:
            rows = replace(rows, action_mask=self.masks[self.problem.observations.index(rows.obs)])
        return replace(rows, exploratory=torch.full_like(rows.terminated, exploratory))


@compiled
def _draw_entry(offsets: np.ndarray, prob: np.ndarray, pair: int, draw: float) -> int:
    entry = offsets[pair]
    while entry < offsets[pair + 1] - 1 and draw >= prob[entry]:
        draw -= prob[entry]
        entry += 1
    return entry


@compiled
def _draw_index(cumulative: np.ndarray, draw: float) -> int:
    low, high, threshold = 0, len(cumulative) - 1, draw * cumulative[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if cumulative[middle] <= threshold else (low, middle)
    return low


@compiled
def _step(
    offsets: np.ndarray, prob: np.ndarray, pairs: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    entries = np.empty_like(pairs)
    for row in range(len(pairs)):
        entries[row] = _draw_entry(offsets, prob, pairs[row], generator.random())
    return entries


@compiled
def _walk(
    offsets: np.ndarray,
    prob: np.ndarray,
    successor: np.ndarray,
    ends: np.ndarray,
    start: np.ndarray,
    choice: np.ndarray,
    gamma: float,
    state: int,
    n: int,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, int]:
    entries, steps = np.empty(n, np.int64), np.empty(n, np.int64)
    for row in range(n):
        steps[row] = 0 if state < 0 else -1
        if state < 0:
            state = _draw_index(start, generator.random())
        pair = state * choice.shape[1] + _draw_index(choice[state], generator.random())
        entry = entries[row] = _draw_entry(offsets, prob, pair, generator.random())
        state = -1 if ends[entry] or generator.random() >= gamma else successor[entry]
    return entries, steps, state
