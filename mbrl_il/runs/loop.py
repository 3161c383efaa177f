"""Drives Algorithm 1, and turns its rounds into evaluated, saved and logged rows."""

import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mbrl_il.agent import Agent
from mbrl_il.config.settings import LOGGED_SYSTEM, Settings
from mbrl_il.config.text import as_config
from mbrl_il.config.wiring import fill_defaults, shipped_only
from mbrl_il.core import Model, Plan, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.defaults import round_schedule
from mbrl_il.errors import InputError, StorageError
from mbrl_il.identification.perception import Perception
from mbrl_il.masking.rounds import obeying
from mbrl_il.metrics import Row
from mbrl_il.problem import Problem
from mbrl_il.process import computing
from mbrl_il.randomness import derive_rng
from mbrl_il.reports import report
from mbrl_il.reports.wandb_logger import WandbLogger
from mbrl_il.runs.evaluation import Evaluator
from mbrl_il.runs.gains import Gains
from mbrl_il.runs.history import History
from mbrl_il.runs.judging import Judge
from mbrl_il.runs.parts import Parts, UnfitError
from mbrl_il.runs.safeguards import Safeguards
from mbrl_il.runs.scoring import RowMaker, Scoreboard
from mbrl_il.shielding.planners import ShieldedPlanner
from mbrl_il.storage.batches import Batches, Told
from mbrl_il.storage.capture import Anchors
from mbrl_il.storage.folder import RunFolder
from mbrl_il.systems.making import copier, fingerprint
from mbrl_il.systems.spaces_only import SPACES_ONLY, SpacesOnly
from mbrl_il.systems.system import HeldEnv, System
from mbrl_il.trainer import Round, run_rounds
from mbrl_il.verdict import Verdict


class Loop:
    """What a run has learned and recorded so far, and the rounds that add to it."""

    def __init__(
        self, settings: Settings, problem: Problem, held: HeldEnv, logs: Transitions | None
    ) -> None:
        self.problem, self.env = problem, held.env
        self.folder: RunFolder | None = None
        env, budget = held.env, settings.steps + len(logs or ())
        if isinstance(env, SpacesOnly):  # `steps` says only how much data to expect
            settings = replace(settings, steps=0)
            if settings.env != LOGGED_SYSTEM:
                settings = replace(settings, env=SPACES_ONLY, kwargs=env.arguments())
        elif not budget and settings.logs is None:
            raise InputError("With steps=0 there is nothing to learn from, unless you give logs.")
        self.settings = settings = fill_defaults(settings, problem, budget)
        self.system = System(env, problem, budget=settings.steps, limit=settings.episode_limit)
        self.system.before_reset = self._between_episodes
        self.data, self.rows, self.batches = Dataset(), list[Row](), Batches(None, problem)
        self.describer = RowMaker(History(logs, len(logs or ())), settings, self.system)
        with self.computing():
            guards = self._safeguards = Safeguards(settings, problem)
        self._perception = Perception(
            problem,
            settings.memory,
            gates=settings.ignore_useless,
            least=guards.least_window,
            time_limit=self.system.episode_limit,
            finds_quantities=bool(settings.quantities),
        )
        with self.computing():
            self.parts = Parts(
                settings, self._perception.view, self.system, self.data, logs, guards
            )
        self.parts.restrict(self._perception)
        self.parts.install()
        self._wandb = WandbLogger(settings.wandb)
        # A real system, or the env of a run on logs alone, is evaluated only on request.
        unasked = not settings.steps or (held.real and settings.eval_every == 1)
        episodes = 0 if settings.eval_episodes is None and unasked else settings.eval_episodes
        apart = episodes != 0 and not held.real
        copy = copier(env, settings.env, settings.kwargs) if apart else None
        evaluator = Evaluator(env, problem, self.system.episode_limit, copy=copy, seen=self.data)
        evaluator.limits = guards.limits
        self.scores = Scoreboard(evaluator, episodes, self._baseline() or self.latest_agent())

    @property
    def agent(self) -> Agent:
        agent = self.scores.best
        agent.folder = self.folder.path if self.folder else None
        return agent

    def take_up(self, folder: RunFolder, logs: Transitions | None) -> None:
        """Go on from what the folder holds: its rows, its last checkpoint and its best agent."""
        self.folder, problem, scores = folder, self.problem, self.scores
        found = folder.open_journal(problem, logs, fingerprint(self.env))
        rows = replace(found.rows, notes={})
        history = self.describer.history = History(rows, found.logged, found.lost_steps)
        history.require_logs(logs)
        self.parts.logs = logs and rows[: found.logged]  # a second copy of a long log is large
        self.system.steps, self.system.recorder = (
            history.real_steps(len(rows)),
            folder.journal.append,
        )
        self.batches = Batches(folder.path, problem)
        for told in self.batches.told:  # a kill may have kept the last one from the journal
            self.take_in(told)
        if isinstance(self.env, SpacesOnly):
            self.system.budget = self.system.steps
        if (excess := self.system.steps - self.system.budget) > 0:
            raise InputError(
                f"The run has taken {self.settings.steps + excess} real steps. steps is the total, "
                f"so it cannot be {self.settings.steps}."
            )
        progress, best = (
            folder.restore(self._parts_of, problem.device),
            folder.stored_agent(problem.device),
        )
        if progress:
            for start, end in pairwise(progress["offsets"]):
                self.data.append(rows[start:end])
            self.describer.train_seconds = progress["train_seconds"]
            self._wandb.id, scores.evaluator.last = progress["wandb_id"], progress["eval_last"]
            self.system.idle_resets = progress.get("idle_resets", 0)
            scores.evaluator.earlier_steps = progress["eval_steps"]
            scores.best = replace(best or self.latest_agent(), data=self.data, metrics=self.rows)
        self.rows += folder.mend_log(self.data.rounds, progress["rows"] if progress else [])
        self.describer.named = set(folder.set_aside)
        scores.recall(self.rows)

    def take_in(self, told: Told) -> None:
        """Its new rows become real steps that are not yet learned from, and spend no budget."""
        history, system = self.describer.history, self.system
        if rows := told.beyond(system.steps):
            if self.folder:
                self.folder.append(rows)
            system.steps += len(rows)
            stored = Transitions.concatenate([history.rows, rows]) if history.rows else rows
            history = replace(history, rows=stored)
        steps = range(told.before, told.after)
        self.describer.history = replace(history, told=(*history.told, steps))
        system.budget += len(steps)

    def rounds(self, steps: int) -> Iterator[tuple[Round, Row]]:
        """Until all the rows are learned from, and there are `steps` real ones."""
        settings, scores, history = self.settings, self.scores, self.describer.history
        self._wandb.open(as_config(settings), self.folder.path if self.folder else None, self.rows)
        self.describer.train_seconds += self.parts.start_ahead()
        eval_seconds, gains = scores.seconds, Gains(self.parts, history, steps, scores.episodes)
        for round in self._learned_rounds(steps, gains.later_rounds):
            round.seconds["collect"] -= scores.seconds - eval_seconds
            row = self.describer.row(round, self.data, self.parts.trackers, scores.evaluator.steps)
            row["resets"] = self.describer.resets(self.data) + self.system.idle_resets
            if warden := self.parts.warden:
                row |= warden.row(round.batch, logged=len(self.data) <= history.logged)
            view = self.parts.view
            agent, certified = self._perceive(round, row, gains), bool(row.get("certificate/met"))
            if isinstance(self.parts.planner, ShieldedPlanner):  # a new window has a new one
                row |= self.parts.planner.found
            spent = len(self.data) >= history.logged and row["real_steps"] >= steps
            last = certified or spent
            due = scores.episodes != 0 and (last or round.index % settings.eval_every == 0)
            agent = gains.offer(agent, self.parts, row, last=last)
            scores.add(round, row, agent, evaluate=due, baseline=self._baseline())
            if last or scores.evaluator.copy or self.system.obs is None:
                scores.evaluate()
            if certified:
                scores.best = agent  # the certificate is about this policy alone
            if last and due:
                scores.test(row, settings.seed)
            gains.settle(scores.best, self.parts, row, last=last)
            if seconds := gains.take_seconds():
                self.describer.add_time(row, "gain", seconds)
            if settings.track_regret:
                judge = Judge(self.parts, history, [*self.rows, *scores.rows], scores.best, agent)
                row |= judge.row(round, last=last, same_view=view is self.parts.view)
            scores.best.last_verdict = Verdict.of([row])
            self._save(round, row)
            for finished, its_row in scores.release():
                self._log(its_row)
                if self.folder:
                    self.folder.log(its_row)
                yield finished, its_row
            if certified:
                return
            eval_seconds = scores.seconds

    def _learned_rounds(self, steps: int, later: int | None) -> Iterator[Round]:
        """Algorithm 1. It goes on with the new parts whenever the view has changed."""
        settings, history, view = self.settings, self.describer.history, None
        while view is not self.parts.view:
            view, warden = self.parts.view, self.parts.warden
            if warden:
                warden.compares = self.scores.episodes == 0
            for round in run_rounds(
                *(
                    warden or self.parts.collector,
                    self.parts.learner,
                    self.parts.planner,
                    self.data,
                ),
                steps=steps,
                round_steps=self.round_steps,
                seed=history.seed(settings.seed),
                backlog=history.backlog(
                    len(self.data), self.round_steps, self.parts.learner.one_shot, later
                ),
                masks=self.parts.masks,
            ):
                yield round
                if view is not self.parts.view:
                    break

    def _perceive(self, round: Round, row: Row, gains: Gains) -> Agent:
        """Look at the data if that is due, add the findings to `row`, and give the agent."""
        agent, perception = self._agent(round.plan, round.model), self._perception
        if perception.is_due(len(self.data)) or row.get("certificate/met"):
            start, seed = time.perf_counter(), self.describer.history.seed(self.settings.seed)
            rng = derive_rng(seed, round.index, "perceive", self.problem.device)
            if perception.gates:
                perception.kept |= self._safeguards.columns(self.data.all()) | gains.columns
            view = perception.look(self.data.all(), round, rng)
            try:
                parts = self.parts.caught_up(view, seed)
            except UnfitError as why:
                perception.refuse(str(why))
                warnings.warn(f"Memory would help, but {why}", stacklevel=2)
            else:
                relearned, self.parts = parts is not self.parts, parts
                perception.view = view
                parts.install()
                agent = self.latest_agent() if relearned else agent
            self.describer.add_time(row, "identify", time.perf_counter() - start)
        self.describer.add_findings(row, perception.row(), finite=self.problem.pairs > 0)
        return agent

    def _parts_of(self, progress: dict[str, Any]) -> Anchors:
        """The components as they were built when a checkpoint with `progress` was saved."""
        if stored := progress.get("perception"):
            self._perception.take_up(stored)
            with self.computing():
                self.parts = self.parts.through(self._perception.view)
            self.parts.install()
        return self.parts.anchors

    def _between_episodes(self, seed: int) -> None:
        self.scores.evaluate()  # a reset of its own would have cut the training episode
        self.problem.action_space.seed(seed + 1)  # the run's own copy, which an explorer may sample

    def _save(self, round: Round, row: Row) -> None:
        if self.folder:
            start = time.perf_counter()
            progress = {
                "offsets": self.data.offsets,
                "rows": self.scores.rows,
                "train_seconds": self.describer.train_seconds,
                "eval_steps": self.scores.evaluator.steps,
                "idle_resets": self.system.idle_resets,
                "eval_last": self.scores.evaluator.last,
                "wandb_id": self._wandb.id,
                "perception": self._perception.as_json(),
            }
            self.folder.save_round(round, self.agent, progress, self.parts.anchors)
            row["time/save_seconds"] = time.perf_counter() - start

    def _log(self, row: Row) -> None:
        self.rows.append(row)
        self._wandb.log(row)

    def wind_up(self, stop: type[BaseException] | None, *details: object) -> None:
        """However the run ended, log the rounds that it finished, and describe them."""
        for _, row in self.scores.release(unevaluated=True):
            self._log(row)
        if self.folder:
            stored = self.describer.history.real_steps(self.folder.journal.rows)
            self.folder.journal.lose(self.system.steps - stored)  # such as one that returned NaN
            try:
                self.folder.complete_log(self.rows)
                with self.computing():
                    report(self.folder.path)
            except StorageError as error:  # it must not hide why the run ended
                warnings.warn(f"The report is not up to date. {error}", stacklevel=2)
        self._wandb.close(self.agent, failed=has_failed(stop))

    def _baseline(self) -> Agent | None:
        """The agent that acts as the user's controller does, if there is one."""
        if not isinstance(self.parts.planner, ShieldedPlanner):
            return None
        return self.latest_agent(self.parts.planner.copier.alone)

    def latest_agent(self, policy: Policy | None = None) -> Agent:
        plan, model = self.parts.planner.plan(), self.parts.learner.model()
        plan = plan if policy is None else replace(plan, policy=policy)
        return self._agent(obeying(plan, model, self.parts.masks.masks(self.data)), model)

    def _agent(self, plan: Plan, model: Model) -> Agent:
        if not isinstance(plan, Plan) or not isinstance(model, Model):
            raise InputError(
                "The planner's plan() must return a Plan and the learner's model() a Model, even "
                f"before the first update. They returned {plan!r} and {model!r}."
            )
        parts = self.problem, plan.policy, plan.value, model, self.data.rounds
        return Agent(*parts, data=self.data, metrics=self.rows, view=self.parts.view)

    def round_steps(self, taken: int) -> int:
        choice = self.parts.settings.round_steps
        return choice if isinstance(choice, int) else round_schedule(choice == "table")(taken)

    def computing(self) -> AbstractContextManager:
        return computing(self.settings.threads, shipped_only=shipped_only(self.settings))


def has_failed(stop: type[BaseException] | None) -> bool:
    return stop not in (None, GeneratorExit)
