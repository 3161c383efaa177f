"""Drives Algorithm 1, and turns its rounds into evaluated, logged rows."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from mbrl_il import defaults
from mbrl_il.core import Model, Plan
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.randomness import borrowed_globals, derive_rng
from mbrl_il.runs.agent import Agent, Row
from mbrl_il.runs.environments import make_env
from mbrl_il.runs.evaluation import Evaluator, can_copy
from mbrl_il.runs.settings import Settings
from mbrl_il.runs.wiring import build_components, fill_defaults, make_problem
from mbrl_il.system import System
from mbrl_il.trainer import Round, run_rounds


@dataclass
class _Waiting:
    """A round whose row is not final until it has been evaluated."""

    round: Round
    row: Row
    unevaluated: bool


class _SharedSystem(System):
    """Lends the env to evaluation between two training episodes."""

    between_episodes: Callable[[], None]

    def reset(self, seed: int) -> torch.Tensor:
        self.between_episodes()
        return super().reset(seed)

    @property
    def mid_episode(self) -> bool:
        return self.obs is not None and self._episode_step >= 0


class Run:
    """A run that yields each round with its row. It takes the options of `Settings`.

    Everything is checked on construction, before any real step. Leave the loop whenever you like:

        run = Run("Pendulum-v1", steps=1000)
        for round, row in run:
            if row["eval/return"] > -200:
                break
        run.agent
    """

    def __init__(self, env: Any = None, **options: Any) -> None:
        settings = Settings.checked({"env": env} | options)
        with borrowed_globals(derive_rng(settings.seed, 0, "env")):
            self.env = make_env(settings.env, settings.kwargs)
        self.problem = problem = make_problem(settings, self.env)
        self.logs = self._read_logs(settings)
        budget = settings.steps + (len(self.logs) if self.logs else 0)
        if not budget:
            raise InputError("With steps=0 there is nothing to learn from, unless you give logs.")
        self.settings = settings = fill_defaults(settings, problem, budget)
        self.system = _SharedSystem(
            self.env, problem, budget=settings.steps, limit=settings.episode_limit
        )
        self.system.between_episodes = self._evaluate_waiting
        copies = can_copy(settings.env, self.env) and settings.eval_episodes != 0
        self.evaluator = Evaluator(self.env, problem, self.system.episode_limit, copies=copies)
        with _torch_threads(settings.threads):
            self.collector, self.learner, self.planner = build_components(
                settings, problem
            ).values()
        self.collector.system = self.system
        self.trackers: list[Any] = []
        self.data = Dataset()
        self.rows: list[Row] = []
        self.seconds = {"train": 0.0, "eval": 0.0}
        self.agent = self._agent(self.planner.plan(), self.learner.model(), 0, None)
        self._waiting: deque[_Waiting] = deque()

    def __iter__(self) -> Iterator[tuple[Round, Row]]:
        with _torch_threads(self.settings.threads):
            yield from self._rounds()

    def _rounds(self) -> Iterator[tuple[Round, Row]]:
        settings, backlog = self.settings, self._split(self.logs) if self.logs else []
        backlog_rounds = self.data.rounds + len(backlog)
        parts = self.collector, self.learner, self.planner, self.data
        eval_seconds = self.seconds["eval"]
        for round in run_rounds(
            *parts,
            steps=settings.steps,
            round_steps=self._round_steps,
            seed=settings.seed,
            backlog=backlog,
        ):
            round.seconds["collect"] -= self.seconds["eval"] - eval_seconds
            row = self._row(round)
            last = round.real_steps >= settings.steps and round.index >= backlog_rounds
            due = self._evaluates and (last or round.index % settings.eval_every == 0)
            self._waiting.append(_Waiting(round, row, due))
            if self.agent.score is None:
                self.agent = self._agent(round.plan, round.model, round.index, None)
            if last or self.evaluator.copies or not self.system.mid_episode:
                self._evaluate_waiting()
            while self._waiting and not self._waiting[0].unevaluated:
                ready = self._waiting.popleft()
                self.rows.append(ready.row)
                yield ready.round, ready.row
            eval_seconds = self.seconds["eval"]

    @property
    def _evaluates(self) -> bool:
        """A run on logs alone touches the env only if the user asks for episodes."""
        episodes = self.settings.eval_episodes
        return self.settings.steps > 0 if episodes is None else episodes > 0

    def _row(self, round: Round) -> Row:
        self.seconds["train"] += sum(round.seconds.values())
        row: Row = {
            "round": round.index,
            "real_steps": round.real_steps,
            "eval_steps": self.evaluator.steps,
            "train_seconds": self.seconds["train"],
        }
        row |= round.metrics
        start, rng = time.perf_counter(), self._rng(round, "track")
        with borrowed_globals(rng):
            for tracker in self.trackers:
                row |= tracker.observe(round, self.data, rng)
        seconds = round.seconds | {"track": time.perf_counter() - start}
        return row | {f"time/{stage}_seconds": spent for stage, spent in seconds.items()}

    def _evaluate_waiting(self) -> None:
        steps = None
        for waiting in self._waiting:
            if waiting.unevaluated:
                self._evaluate(waiting.round, waiting.row)
                waiting.unevaluated, steps = False, self.evaluator.steps
            if steps is not None:
                waiting.row["eval_steps"] = steps

    def _evaluate(self, round: Round, row: Row) -> None:
        start = time.perf_counter()
        best = -math.inf if self.agent.score is None else self.agent.score
        row |= self.evaluator.score(round.plan.policy, self.settings.eval_episodes, best)
        if row["eval/return"] >= best:
            self.agent = self._agent(round.plan, round.model, round.index, row["eval/return"])
        row["time/eval_seconds"] = time.perf_counter() - start
        self.seconds["eval"] += row["time/eval_seconds"]

    def _agent(self, plan: Plan, model: Model, index: int, score: float | None) -> Agent:
        if not isinstance(plan, Plan) or not isinstance(model, Model):
            raise InputError(
                "The planner's plan() must return a Plan and the learner's model() a Model, even "
                f"before the first update. They returned {plan!r} and {model!r}."
            )
        parts = plan.policy, plan.value, model
        return Agent(self.problem, *parts, index, score, self.data, self.rows)

    def _rng(self, round: Round, stage: str) -> torch.Generator:
        return derive_rng(self.settings.seed, round.index, stage, self.settings.device)

    def _round_steps(self, taken: int) -> int:
        choice = self.settings.round_steps
        if isinstance(choice, int):
            return choice
        return defaults.round_schedule(choice == "table")(taken)

    def _read_logs(self, settings: Settings) -> Transitions | None:
        if settings.logs is None or isinstance(settings.logs, Transitions):
            return settings.logs
        from mbrl_il.logs import read_transitions

        return read_transitions(settings.logs, self.problem, settings.log_columns)

    def _split(self, logs: Transitions) -> list[Transitions]:
        rounds = defaults.log_rounds(len(logs), self.settings.learner == "counts")
        size = math.ceil(len(logs) / rounds)
        return [logs[first : first + size] for first in range(0, len(logs), size)]


@contextmanager
def _torch_threads(threads: int) -> Iterator[None]:
    """Small products run fastest on one thread, and denormal numbers are very slow."""
    before, flushed = torch.get_num_threads(), (torch.tensor(1e-37) / 100).item() == 0
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        torch.set_flush_denormal(flushed)
