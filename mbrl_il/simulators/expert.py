"""The expert whose value the scores rest on: a user's own, its starts and its rollouts."""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from mbrl_il.agent import Agent
from mbrl_il.collectors.episodes import EpisodeCollector
from mbrl_il.core import Metrics, Model, Plan, Planner, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.imports import import_path
from mbrl_il.policies import ExternalPolicy, PlainPolicy, UniformPolicy, ZeroValue
from mbrl_il.problem import Problem
from mbrl_il.process import as_user
from mbrl_il.randomness import Rng, draw_seed
from mbrl_il.simulators.candidates import loaded
from mbrl_il.systems.system import System

_EPSILON = 0.3


class BroughtPolicy(Planner):
    """Plans nothing: the expert is the user's own policy, function, agent or SB3 model."""

    def __init__(self, problem: Problem, *, expert: Any) -> None:
        expert = resolved(expert)
        if isinstance(expert, Agent) and expert.view.window:  # the run was given that window
            expert = expert.policy
        elif isinstance(expert := expert.policy if isinstance(expert, Agent) else expert, Policy):
            expert = PlainPolicy(problem, expert) if problem.window else expert
        else:
            expert = _Foreign(problem, expert)
        self._policy = expert
        obs = torch.zeros(2, problem.observations.width, device=problem.device)
        try:
            action = expert.act(obs.clamp(problem.observations.low, problem.observations.high))
        except Exception as error:
            raise InputError(
                "The expert must be an agent, an SB3 model, or a function from one observation "
                f"of {problem.plain.observation_space} to one action. "
                f"{type(error).__name__}: {error}"
            ) from error
        if action.shape != (2, problem.actions.width):
            raise InputError(f"The expert's actions are not those of {problem.action_space}.")

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        return {}

    def plan(self) -> Plan:
        return Plan(self._policy, ZeroValue())


def resolved(expert: Any) -> Any:
    """What a run folder or an import path names."""
    expert = loaded(expert)
    return import_path(expert) if isinstance(expert, str) else expert


class _Foreign(ExternalPolicy):
    transient = ("source",)  # the user keeps it

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        if not hasattr(self.source, "observation_space"):
            return super().act(obs)
        # SB3's `predict` takes a whole batch in about the time of one row.
        batch = self.observations.decode(obs[:, : self.observations.width].numpy(force=True))
        chosen = as_user(self._one, batch)
        return torch.from_numpy(self.actions.encode(chosen)).to(obs.device)


def start_rows(rows: Transitions) -> Tensor:
    """The rows that are marked as an episode's first, or else those that follow no row."""
    marked = rows.step == 0
    return (marked if marked.any() else ~rows.follows()).nonzero()[:, 0]


def roll_out(env: gym.Env, problem: Problem, expert: Policy, n: int, rng: Rng) -> Transitions:
    """`n` steps of a simulator from its resets: the expert's, uniform ones, and a mix."""
    collector = EpisodeCollector(problem, explore_share=0.25)
    collector.system = System(env, problem)
    return collector.system.view.states(collector.collect(_EpsilonGreedy(expert, problem), n, rng))


def replay(env: gym.Env, problem: Problem, rows: Transitions, rng: Rng) -> Transitions:
    """The actions of `rows`, taken in a simulator from its own resets. They lead where real
    exploration did, which the expert's rollouts may not.
    """
    system = System(env, problem)
    for action, follows in zip(rows.action, rows.follows().tolist(), strict=True):
        if system.obs is None or not follows:
            system.reset(draw_seed(rng))
        system.step(action)
    return system.view.states(system.take())


class _EpsilonGreedy(Policy):
    """The expert with some uniform actions, which reach the pairs beside its path."""

    def __init__(self, expert: Policy, problem: Problem) -> None:
        self.expert, self.uniform = expert, UniformPolicy(problem.actions)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        explores = torch.rand((), generator=rng, device=obs.device) < _EPSILON
        return (self.uniform if explores else self.expert).act(obs, rng)
