"""Starts Algorithm 1 from a simulator, as its initial model and policy.

The run's own learner and planner first train in the simulator. Its steps then stay beneath the
real ones as a light prior: without them, the first few real steps would erase what was learned.
"""

import time
from dataclasses import replace
from itertools import pairwise
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from mbrl_il import defaults
from mbrl_il.collectors.episodes import EpisodeCollector
from mbrl_il.collectors.rare_pairs import RarePairs
from mbrl_il.config.settings import Settings
from mbrl_il.config.wiring import build
from mbrl_il.core import Metrics, Model, ModelLearner, Plan, Planner, Value
from mbrl_il.data import Dataset, Transitions
from mbrl_il.learners.counts import CountLearner
from mbrl_il.outliers import sound_rows
from mbrl_il.planners.table import ValueIteration
from mbrl_il.process import as_user
from mbrl_il.randomness import Rng, derive_rng, draw_seed
from mbrl_il.simulators.candidates import (
    blaming,
    checked_simulator,
    known_table,
    loaded,
    make_simulator,
)
from mbrl_il.simulators.model_env import ModelEnv
from mbrl_il.systems.system import System, episode_limit, is_simulator
from mbrl_il.tabular.tabulate import as_transitions
from mbrl_il.trainer import run_rounds
from mbrl_il.view import View

SIMULATED_WEIGHT = 0.1  # of a simulated step, beside a real one
PRIOR_VISITS = 10.0  # real visits that a simulator's table is worth, for each pair
_STEPS, _TABLE_STEPS = 2000, 30_000
_RESETS = 8  # of a simulated real env, for a model's start states


class HeadStart:
    """Wraps the learner and the planner in `components`. Call `train` before the first round."""

    def __init__(
        self,
        settings: Settings,
        view: View,
        real: gym.Env,
        components: dict[str, Any],
        logs: Transitions | None,
    ) -> None:
        self.logs, self.view, problem = logs, view, view.problem.plain
        self.settings, self.problem, self.real = settings, problem, real
        with blaming("The simulator"):
            self.given = loaded(settings.simulator)
            made = as_user(make_simulator, self.given, settings.env, settings.kwargs)
            self.simulator = checked_simulator(made, problem, real)
        self.learner, self.planner, self.prior = (
            components["learner"],
            components["planner"],
            Prior(),
        )
        components["learner"] = PrimedLearner(self.learner, self.prior)
        components["planner"] = PrimedPlanner(self.planner, self.prior)

    def train(self) -> float:
        """Returns the seconds taken: none in a resumed run, whose checkpoint holds the result."""
        if self.prior.rows is not None:
            return 0.0
        start = time.perf_counter()
        settings, problem, view, data = self.settings, self.problem, self.view, Dataset()
        seed = draw_seed(derive_rng(settings.seed, 0, "simulator"))
        backlog, steps, weight = [], settings.simulator_steps or _STEPS, SIMULATED_WEIGHT
        with blaming("The simulator"):
            if (problem.suits_table() or self.learner.one_shot) and not view.window:
                backlog, steps, weight = [self._table_rows(seed)], 0, 1.0
            env = self.simulator
            if isinstance(env, Model):
                env = ModelEnv(env, View(problem), self._starts())
            name = defaults.default_names(problem, 0)["explorer"]
            collector = EpisodeCollector(problem, explorer=build("explorer", name, view.problem))
            collector.system = System(env, problem, limit=episode_limit(self.real))
            collector.system.look_through(view)
            parts = collector, self.learner, self.planner, data
            schedule = defaults.round_schedule(table=False)
            for _ in run_rounds(
                *parts, steps=steps, round_steps=schedule, seed=seed, backlog=backlog
            ):
                pass
        rows = view.states(data.all()).map(torch.clone)
        self.prior.rows, self.prior.offsets = (
            replace(rows, weight=weight * rows.weight),
            data.offsets,
        )
        return time.perf_counter() - start

    def _starts(self) -> Tensor:
        """Where a model's episodes begin. A real system's resets are costly, so it gets one."""
        data = getattr(self.given, "data", None)
        if known := data.all() if isinstance(data, Dataset) and len(data) else self.logs:
            rows = sound_rows(known, self.problem)
            return rows.obs[rows.step == 0] if (rows.step == 0).any() else rows.obs
        system = System(self.real, self.problem)
        resets = _RESETS if is_simulator(self.real) and not self.settings.real_system else 1
        return torch.cat([system.reset(seed) for seed in range(resets)])

    def _table_rows(self, seed: int) -> Transitions:
        """Each outcome of the simulator's table, weighted by its probability."""
        if (mdp := known_table(self.simulator, self.problem)) is None:
            return self._explored_rows(self.simulator, seed)
        return as_transitions(mdp.outcomes, self.problem, mdp.outcomes.prob * PRIOR_VISITS)

    def _explored_rows(self, env: Any, seed: int) -> Transitions:
        problem, data = self.problem, Dataset()
        collector = EpisodeCollector(problem, explorer=RarePairs(problem))
        collector.system = System(env, problem)
        parts = collector, CountLearner(problem), ValueIteration(problem), data
        steps, schedule = (
            self.settings.simulator_steps or _TABLE_STEPS,
            defaults.round_schedule(table=True),
        )
        for _ in run_rounds(*parts, steps=steps, round_steps=schedule, seed=seed):
            pass
        rows = data.all()
        pairs = problem.pair_index(rows.obs, rows.action)
        _, pair, counts = pairs.unique(return_inverse=True, return_counts=True)
        return replace(rows, weight=(PRIOR_VISITS / counts[pair]).clamp(max=1))


class Prior:
    """The simulated steps, in the rounds in which the learner met them."""

    transient = ("_joined",)

    def __init__(self) -> None:
        self.rows: Transitions | None = None
        self.offsets = [0]
        self._joined = Dataset()

    def beneath(self, real: Dataset) -> Dataset:
        """The simulated rounds, and then the real ones."""
        if self.rows is not None and not self._joined.rounds:
            self._joined = Dataset(*(self.rows[start:end] for start, end in pairwise(self.offsets)))
        self._joined.follow(real, after=len(self.offsets) - 1)
        return self._joined


class PrimedLearner(ModelLearner):
    def __init__(self, learner: ModelLearner, prior: Prior) -> None:
        self.learner, self.prior, self.one_shot = learner, prior, learner.one_shot

    def update(self, data: Dataset, value: Value, rng: Rng) -> Metrics:
        return self.learner.update(self.prior.beneath(data), value, rng)

    def model(self) -> Model:
        return self.learner.model()


class PrimedPlanner(Planner):
    def __init__(self, planner: Planner, prior: Prior) -> None:
        self.planner, self.prior = planner, prior

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        return self.planner.update(model, self.prior.beneath(data), rng)

    def plan(self) -> Plan:
        return self.planner.plan()
