"""Drives Algorithm 1, and turns its rounds into evaluated, saved and logged rows."""

import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from mbrl_il.agent import Agent
from mbrl_il.config import layout
from mbrl_il.config.settings import LOGGED_SYSTEM, Settings
from mbrl_il.config.text import as_config, expanded
from mbrl_il.config.wiring import fill_defaults, make_problem, shipped_only
from mbrl_il.core import Collector, Model, ModelLearner, Plan, Planner, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.defaults import round_schedule
from mbrl_il.errors import InputError, StorageError
from mbrl_il.identification.perception import Perception
from mbrl_il.masking.rounds import obeying
from mbrl_il.metrics import Row
from mbrl_il.process import computing
from mbrl_il.randomness import derive_rng
from mbrl_il.regret import Tracker
from mbrl_il.reports import report
from mbrl_il.reports.wandb_logger import WandbLogger
from mbrl_il.runs.asking import ExploringAgent, exploring_agent
from mbrl_il.runs.evaluation import Evaluator
from mbrl_il.runs.history import History, read_logs
from mbrl_il.runs.parts import Parts, UnfitError
from mbrl_il.runs.rehearsal import rehearse
from mbrl_il.runs.resuming import Resumption, resume_call
from mbrl_il.runs.safeguards import Safeguards
from mbrl_il.runs.scoring import RowMaker, Scoreboard
from mbrl_il.runs.telling import read_told
from mbrl_il.shielding.planners import ShieldedPlanner
from mbrl_il.storage.batches import Batches, Told
from mbrl_il.storage.capture import Anchors
from mbrl_il.storage.folder import RunFolder, refuse_used
from mbrl_il.systems.making import copier, fingerprint, refuse_running_statistics
from mbrl_il.systems.signals import sigterm_as_exit
from mbrl_il.systems.spaces_only import SPACES_ONLY, SpacesOnly
from mbrl_il.systems.system import HeldEnv, System
from mbrl_il.trainer import Round, run_rounds


class Run:
    """A run that yields each round with its row. It takes `out` and the options of `Settings`.

    Everything is checked on construction, before any real step. Leave the loop whenever you like:

        run = Run("Pendulum-v1", steps=1000)
        for round, row in run:
            if row["eval/return"] > -200:
                break
        run.agent

    A system that cannot be stepped from here takes turns with the run instead:

        run = Run(SpacesOnly(observation_space, action_space), out="runs/rig")
        run.ask().export("next.onnx")
        run.tell("monday.csv")
    """

    advice = ""  # how to continue, if not from Python

    def __init__(
        self, env: Any = None, *, out: str | Path | bool | Resumption | None = None, **options: Any
    ) -> None:
        settings = Settings.checked(expanded({"env": env}, options))
        stored = out if isinstance(out, Resumption) else None
        if isinstance(out, str | os.PathLike):
            refuse_used(Path(out))
        elif not (stored or isinstance(out, bool | None)):
            raise InputError(f"out must be a folder, or False for none, not {out!r}.")
        self.folder: RunFolder | None = None
        self._started = self._closed = False
        with sigterm_as_exit(), ExitStack() as opened:  # closed on failure, or when the run ends
            if stored:
                self.folder = opened.enter_context(closing(RunFolder(stored.folder)))
            source, kwargs = settings.env, settings.kwargs
            if stored and stored.spaces:
                source, kwargs = stored.spaces, None
            self._held = opened.enter_context(
                closing(HeldEnv(source, kwargs, settings.real_system))
            )
            self.env = self._held.env
            refuse_running_statistics(self.env)
            self.problem = make_problem(settings, self.env)
            logs = read_logs(settings, self.problem) if not stored or stored.reads_logs else None
            self._build(settings, logs)
            opened.callback(self._scores.evaluator.close)
            if stored:
                stored.require_same_components(self.settings, self.problem)
                self._take_up(logs)
            self._rehearse()
            if not stored and (path := self._new_folder(out)):
                self.folder = opened.enter_context(closing(RunFolder(path)))
                refuse_used(path)
            if self.folder:
                self.folder.write_config(self.settings)
                if not stored:  # it takes the same path as a run killed before its first round
                    self._take_up(logs)
                self.folder.save_agent(self.agent)
                self.folder.wait()
                if isinstance(self.env, SpacesOnly):
                    self.folder.release()
            self._cleanup = opened.pop_all()

    @classmethod
    def resume(
        cls, out: str | Path, *, trust: bool = False, same_system: bool = False, **changes: Any
    ) -> "Run":
        """The run in the folder `out`, where it stopped. `steps` is the new total.

        Args:
            trust: Run the code that the folder names, although someone else wrote it.
            same_system: Another `env` or other `kwargs` still describe the same system.
        """
        stored = Resumption(Path(out), changes, trust, same_system)
        return cls(out=stored, **stored.options)

    @property
    def agent(self) -> Agent:
        """The best agent evaluated so far, or the latest if none was."""
        agent = self._scores.best
        agent.folder = self.folder.path if self.folder else None
        return agent

    @property
    def collector(self) -> Collector:
        return self._parts.collector

    @property
    def learner(self) -> ModelLearner:
        return self._parts.learner

    @property
    def planner(self) -> Planner:
        return self._parts.planner

    @property
    def trackers(self) -> dict[str, Tracker]:
        return self._parts.trackers

    def __iter__(self) -> Generator[tuple[Round, Row], None, None]:
        if self._started:
            raise InputError("A Run can be iterated once. Continue its folder with Run.resume.")
        if self.folder:
            self.folder.reclaim()
        self._started, rounds = True, self._rounds(int(self.system.budget))
        try:
            with sigterm_as_exit(), self._cleanup:
                self._cleanup.push(self._wind_up)
                # First of all, since the env's last action is still applied.
                self._cleanup.push(lambda stop, *_: self._held.close(cut_short=_failed(stop)))
                while not self._closed:
                    with self._computing():  # not around the caller's own loop
                        finished = next(rounds, None)
                    if finished is None:
                        break
                    yield finished
                if self.folder:
                    self.folder.wait()
        except (Exception, KeyboardInterrupt, SystemExit) as stop:
            self._hand_over(stop)
            raise

    def ask(self) -> ExploringAgent:
        """The policy to run next, exploration included. It has `predict` and `export`."""
        with self._turn():
            self._learn_backlog()
            seed = self._describer.history.seed(self.settings.seed)
            rng = derive_rng(seed, self._batches.count_ask(), "ask", self.problem.device)
            with self._computing():
                return exploring_agent(self._latest_agent(), self._parts, seed, rng)

    def tell(self, log: Any, **options: Any) -> int:
        """Learn from the steps of `log` that the run does not have, and return how many there are.

        Args:
            log: Anything that `logs` takes. If it cannot be read, nothing changes.
            options: `log_columns` and the others for reading a log, by default the run's.
        """
        with self._turn():
            history, earlier = self._describer.history, self._batches.told
            told = read_told(log, options, self.settings, self.problem, history, earlier)
            self._learn_backlog(told if told.new.any() else None)
        return told.after - told.before

    def close(self) -> None:
        """End the run here, and close its env and folder. Leaving its loop does so too."""
        self._started = self._closed = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, stop: BaseException | None, trace: object) -> None:
        self._held.close(cut_short=stop is not None)
        self.close()
        if stop is not None and not hasattr(stop, "agent"):  # it came from the caller's own code
            self._hand_over(stop)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds the folder for one `ask` or `tell`."""
        if self._started:
            raise InputError("This Run was iterated or closed. Open its folder with Run.resume.")
        if self.folder:
            self.folder.reclaim()
        try:
            yield
        finally:
            if self.folder and not self._closed:
                self.folder.release()

    def _learn_backlog(self, told: Told | None = None) -> None:
        """Make rounds of all the rows not yet learned from, with those of `told`. Take no step."""
        try:
            with sigterm_as_exit(), ExitStack() as learning, self._computing():
                if told:
                    self._batches.add(told)
                    self._take_in(told)
                self._describer.train_seconds += self._parts.start_ahead()
                while len(self.data) < len(self._describer.history.rows or ()):
                    learning.push(self._wind_up)
                    deque(self._rounds(self.system.steps), maxlen=0)  # a certificate may end them
                    learning.close()
                if self.folder:
                    self.folder.wait()
        except (Exception, KeyboardInterrupt, SystemExit) as stop:
            self.close()  # the components may be in the middle of a round
            self._hand_over(stop)
            raise

    def _take_in(self, told: Told) -> None:
        """Its new rows become real steps that are not yet learned from, and spend no budget."""
        history, system = self._describer.history, self.system
        if rows := told.beyond(system.steps):
            if self.folder:
                self.folder.append(rows)
            system.steps += len(rows)
            stored = Transitions.concatenate([history.rows, rows]) if history.rows else rows
            history = replace(history, rows=stored)
        steps = range(told.before, told.after)
        self._describer.history = replace(history, told=(*history.told, steps))
        system.budget += len(steps)

    def _build(self, settings: Settings, logs: Transitions | None) -> None:
        problem, env, budget = self.problem, self.env, settings.steps + len(logs or ())
        if isinstance(env, SpacesOnly):  # `steps` says only how much data to expect
            settings = replace(settings, steps=0)
            if settings.env != LOGGED_SYSTEM:
                settings = replace(settings, env=SPACES_ONLY, kwargs=env.arguments())
        elif not budget and settings.logs is None:
            raise InputError("With steps=0 there is nothing to learn from, unless you give logs.")
        self.settings = settings = fill_defaults(settings, problem, budget)
        self.system = System(env, problem, budget=settings.steps, limit=settings.episode_limit)
        self.system.before_reset = self._between_episodes
        self.data, self.rows, self._batches = Dataset(), list[Row](), Batches(None, problem)
        self._describer = RowMaker(History(logs, len(logs or ())), settings)
        with self._computing():
            guards = self._safeguards = Safeguards(settings, problem)
        self._perception = Perception(
            problem, settings.memory, gates=settings.ignore_useless, least=guards.least_window
        )
        with self._computing():
            self._parts = Parts(
                settings, self._perception.view, self.system, self.data, logs, guards
            )
        self._parts.restrict(self._perception)
        self._parts.install()
        self._wandb = WandbLogger(settings.wandb)
        # A real system, or the env of a run on logs alone, is evaluated only on request.
        unasked = not settings.steps or (self._held.real and settings.eval_every == 1)
        episodes = 0 if settings.eval_episodes is None and unasked else settings.eval_episodes
        apart = episodes != 0 and not self._held.real
        copy = copier(env, settings.env, settings.kwargs) if apart else None
        evaluator = Evaluator(env, problem, self.system.episode_limit, copy=copy, seen=self.data)
        evaluator.limits = guards.limits
        self._scores = Scoreboard(evaluator, episodes, self._baseline() or self._latest_agent())

    @property
    def _awaits_data(self) -> bool:
        return isinstance(self.env, SpacesOnly) and not self._describer.history.rows

    def _rehearse(self) -> None:
        left = self._round_steps(0) if self._awaits_data else self.system.budget - self.system.steps
        if self.settings.rehearse and left:
            with self._computing():
                steps = int(min(self._round_steps(0), left))
                rehearse(self.settings, self._parts.view.problem, self._parts.components, steps)

    def _new_folder(self, out: Any) -> Path | None:
        costly = self._awaits_data or (self._held.real and self.settings.steps)
        if out is True or (out is None and costly):
            name = "logs" if self.settings.env == LOGGED_SYSTEM else self.settings.env
            out = layout.new_folder(
                name if isinstance(name, str) else type(self.env.unwrapped).__name__
            )
            _say(f"mbrl-il: this run is saved in {out.absolute()}")
        return None if out is None or out is False else Path(out)

    def _take_up(self, logs: Transitions | None) -> None:
        """Go on from what the folder holds: its rows, its last checkpoint and its best agent."""
        assert self.folder
        folder, problem, scores = self.folder, self.problem, self._scores
        found = folder.open_journal(problem, logs, fingerprint(self.env))
        rows = replace(found.rows, notes={})
        history = self._describer.history = History(rows, found.logged, found.lost_steps)
        history.require_logs(logs)
        self._parts.logs = logs and rows[: found.logged]  # a second copy of a long log is large
        self.system.steps, self.system.recorder = (
            history.real_steps(len(rows)),
            folder.journal.append,
        )
        self._batches = Batches(folder.path, problem)
        for told in self._batches.told:  # a kill may have kept the last one from the journal
            self._take_in(told)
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
            self._describer.train_seconds = progress["train_seconds"]
            self._wandb.id, scores.evaluator.last = progress["wandb_id"], progress["eval_last"]
            scores.evaluator.earlier_steps = progress["eval_steps"]
            scores.best = replace(best or self._latest_agent(), data=self.data, metrics=self.rows)
        self.rows += folder.mend_log(self.data.rounds, progress["rows"] if progress else [])
        self._describer.named = set(folder.set_aside)
        scores.recall(self.rows)

    def _parts_of(self, progress: dict[str, Any]) -> Anchors:
        """The components as they were built when a checkpoint with `progress` was saved."""
        if stored := progress.get("perception"):
            self._perception.take_up(stored)
            with self._computing():
                self._parts = self._parts.through(self._perception.view)
            self._parts.install()
        return self._parts.anchors

    def _learned_rounds(self, steps: int) -> Iterator[Round]:
        """Algorithm 1. It goes on with the new parts whenever the view has changed."""
        settings, history, view = self.settings, self._describer.history, None
        while view is not self._parts.view:
            view, warden = self._parts.view, self._parts.warden
            if warden:
                warden.compares = self._scores.episodes == 0
            for round in run_rounds(
                *(warden or self.collector, self.learner, self.planner, self.data),
                steps=steps,
                round_steps=self._round_steps,
                seed=history.seed(settings.seed),
                backlog=history.backlog(len(self.data), self._round_steps, self.learner.one_shot),
                masks=self._parts.masks,
            ):
                yield round
                if view is not self._parts.view:
                    break

    def _perceive(self, round: Round, row: Row) -> Agent:
        """Look at the data if that is due, add the findings to `row`, and give the agent."""
        agent, perception = self._agent(round.plan, round.model), self._perception
        if perception.is_due(len(self.data)) or row.get("certificate/met"):
            start, seed = time.perf_counter(), self._describer.history.seed(self.settings.seed)
            rng = derive_rng(seed, round.index, "perceive", self.problem.device)
            if perception.gates:
                perception.kept |= self._safeguards.columns(self.data.all())
            view = perception.look(self.data.all(), round.model, rng)
            try:
                parts = self._parts.caught_up(view, seed)
            except UnfitError as why:
                perception.refuse(str(why))
                warnings.warn(f"Memory would help, but {why}", stacklevel=2)
            else:
                relearned, self._parts = parts is not self._parts, parts
                perception.view = view
                parts.install()
                agent = self._latest_agent() if relearned else agent
            self._describer.add_time(row, "identify", time.perf_counter() - start)
        self._describer.add_findings(row, perception.row(), finite=self.problem.pairs > 0)
        return agent

    def _rounds(self, steps: int) -> Iterator[tuple[Round, Row]]:
        """Until all the rows are learned from, and there are `steps` real ones."""
        settings, scores, history = self.settings, self._scores, self._describer.history
        self._wandb.open(as_config(settings), self.folder.path if self.folder else None, self.rows)
        self._describer.train_seconds += self._parts.start_ahead()
        eval_seconds = scores.seconds
        for round in self._learned_rounds(steps):
            round.seconds["collect"] -= scores.seconds - eval_seconds
            row = self._describer.row(round, self.data, self.trackers, scores.evaluator.steps)
            if warden := self._parts.warden:
                row |= warden.row(round.batch, logged=len(self.data) <= history.logged)
            agent, certified = self._perceive(round, row), bool(row.get("certificate/met"))
            if isinstance(self.planner, ShieldedPlanner):  # a new window has a new one
                row |= self.planner.found
            spent = len(self.data) >= history.logged and row["real_steps"] >= steps
            last = certified or spent
            due = scores.episodes != 0 and (last or round.index % settings.eval_every == 0)
            scores.add(round, row, agent, evaluate=due, baseline=self._baseline())
            if last or scores.evaluator.copy or self.system.obs is None:
                scores.evaluate()
            if certified:
                scores.best = agent  # the certificate is about this policy alone
            if last and due:
                scores.test(row, settings.seed)
            self._save(round, row)
            for finished, its_row in scores.release():
                self._log(its_row)
                if self.folder:
                    self.folder.log(its_row)
                yield finished, its_row
            if certified:
                return
            eval_seconds = scores.seconds

    def _between_episodes(self, seed: int) -> None:
        self._scores.evaluate()  # a reset of its own would have cut the training episode
        self.problem.action_space.seed(seed + 1)  # the run's own copy, which an explorer may sample

    def _save(self, round: Round, row: Row) -> None:
        if self.folder:
            start = time.perf_counter()
            progress = {
                "offsets": self.data.offsets,
                "rows": self._scores.rows,
                "train_seconds": self._describer.train_seconds,
                "eval_steps": self._scores.evaluator.steps,
                "eval_last": self._scores.evaluator.last,
                "wandb_id": self._wandb.id,
                "perception": self._perception.as_json(),
            }
            self.folder.save_round(round, self.agent, progress, self._parts.anchors)
            row["time/save_seconds"] = time.perf_counter() - start

    def _log(self, row: Row) -> None:
        self.rows.append(row)
        self._wandb.log(row)

    def _wind_up(self, stop: type[BaseException] | None, *details: object) -> None:
        """However the run ended, log the rounds that it finished, and describe them."""
        for _, row in self._scores.release(unevaluated=True):
            self._log(row)
        if self.folder:
            stored = self._describer.history.real_steps(self.folder.journal.rows)
            self.folder.journal.lose(self.system.steps - stored)  # such as one that returned NaN
            try:
                self.folder.complete_log(self.rows)
                with self._computing():
                    report(self.folder.path)
            except StorageError as error:  # it must not hide why the run ended
                warnings.warn(f"The report is not up to date. {error}", stacklevel=2)
        self._wandb.close(self.agent, failed=_failed(stop))

    def _hand_over(self, stop: BaseException) -> None:
        """Real steps are too dear to lose with an exception, so it carries the agent and data."""
        if self.system.untaken:
            self.data.append(self.system.take())
        stop.agent = self.agent  # type: ignore[attr-defined]
        kept = "in this exception's `agent.data`"
        if self.folder:
            advice = self.advice or resume_call(self.folder.path, self.settings)
            kept = f"in {self.folder.path}. Continue with `{advice}`"
        tell = _say if isinstance(stop, SystemExit) else stop.add_note  # Python prints no exit's
        tell(f"The run took {self.system.steps} real steps. Its data is kept {kept}.")

    def _baseline(self) -> Agent | None:
        """The agent that acts as the user's controller does, if there is one."""
        if not isinstance(self.planner, ShieldedPlanner):
            return None
        return self._latest_agent(self.planner.copier.alone)

    def _latest_agent(self, policy: Policy | None = None) -> Agent:
        plan, model = self.planner.plan(), self.learner.model()
        plan = plan if policy is None else replace(plan, policy=policy)
        return self._agent(obeying(plan, model, self._parts.masks.masks(self.data)), model)

    def _agent(self, plan: Plan, model: Model) -> Agent:
        if not isinstance(plan, Plan) or not isinstance(model, Model):
            raise InputError(
                "The planner's plan() must return a Plan and the learner's model() a Model, even "
                f"before the first update. They returned {plan!r} and {model!r}."
            )
        parts = self.problem, plan.policy, plan.value, model, self.data.rounds
        return Agent(*parts, data=self.data, metrics=self.rows, view=self._parts.view)

    def _round_steps(self, taken: int) -> int:
        choice = self.settings.round_steps
        return choice if isinstance(choice, int) else round_schedule(choice == "table")(taken)

    def _computing(self) -> AbstractContextManager:
        return computing(self.settings.threads, shipped_only=shipped_only(self.settings))


def _failed(stop: type[BaseException] | None) -> bool:
    return stop not in (None, GeneratorExit)


def _say(line: str) -> None:
    with suppress(OSError):  # the terminal may have hung up
        print(line, file=sys.stderr)
