"""A run as users hold it: opened, iterated or asked and told, and closed however it ends."""

import os
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from mbrl_il.agent import Agent
from mbrl_il.config import layout
from mbrl_il.config.settings import LOGGED_SYSTEM, Settings
from mbrl_il.config.text import expanded
from mbrl_il.config.wiring import make_problem
from mbrl_il.core import Collector, ModelLearner, Planner
from mbrl_il.errors import InputError
from mbrl_il.metrics import Row
from mbrl_il.randomness import derive_rng
from mbrl_il.regret import Tracker
from mbrl_il.runs.asking import ExploringAgent, exploring_agent
from mbrl_il.runs.history import read_logs
from mbrl_il.runs.loop import Loop, has_failed
from mbrl_il.runs.rehearsal import rehearse
from mbrl_il.runs.resuming import Resumption, resume_call
from mbrl_il.runs.telling import read_told
from mbrl_il.storage.batches import Told
from mbrl_il.storage.folder import RunFolder, refuse_used
from mbrl_il.systems.making import refuse_running_statistics
from mbrl_il.systems.signals import sigterm_as_exit
from mbrl_il.systems.spaces_only import SpacesOnly
from mbrl_il.systems.system import HeldEnv
from mbrl_il.trainer import Round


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
            loop = self._loop = Loop(settings, self.problem, self._held, logs)
            self.settings, self.system = loop.settings, loop.system
            self.data, self.rows = loop.data, loop.rows
            opened.callback(self._loop.scores.evaluator.close)
            if stored and self.folder:
                stored.require_same_components(self.settings, self.problem)
                loop.take_up(self.folder, logs)
            self._rehearse()
            if not stored and (path := self._new_folder(out)):
                self.folder = opened.enter_context(closing(RunFolder(path)))
                refuse_used(path)
            if self.folder:
                self.folder.write_config(self.settings)
                if not stored:  # it takes the same path as a run killed before its first round
                    loop.take_up(self.folder, logs)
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
        return self._loop.agent

    @property
    def collector(self) -> Collector:
        return self._loop.parts.collector

    @property
    def learner(self) -> ModelLearner:
        return self._loop.parts.learner

    @property
    def planner(self) -> Planner:
        return self._loop.parts.planner

    @property
    def trackers(self) -> dict[str, Tracker]:
        return self._loop.parts.trackers

    def __iter__(self) -> Generator[tuple[Round, Row], None, None]:
        if self._started:
            raise InputError("A Run can be iterated once. Continue its folder with Run.resume.")
        if self.folder:
            self.folder.reclaim()
        self._started, rounds = True, self._loop.rounds(int(self.system.budget))
        try:
            with sigterm_as_exit(), self._cleanup:
                self._cleanup.push(self._loop.wind_up)
                # First of all, since the env's last action is still applied.
                self._cleanup.push(lambda stop, *_: self._held.close(cut_short=has_failed(stop)))
                while not self._closed:
                    with self._loop.computing():  # not around the caller's own loop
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
            seed = self._loop.describer.history.seed(self.settings.seed)
            rng = derive_rng(seed, self._loop.batches.count_ask(), "ask", self.problem.device)
            with self._loop.computing():
                return exploring_agent(self._loop.latest_agent(), self._loop.parts, seed, rng)

    def tell(self, log: Any, **options: Any) -> int:
        """Learn from the steps of `log` that the run does not have, and return how many there are.

        Args:
            log: Anything that `logs` takes. If it cannot be read, nothing changes.
            options: `log_columns` and the others for reading a log, by default the run's.
        """
        with self._turn():
            history, earlier = self._loop.describer.history, self._loop.batches.told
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
            with sigterm_as_exit(), ExitStack() as learning, self._loop.computing():
                if told:
                    self._loop.batches.add(told)
                    self._loop.take_in(told)
                self._loop.describer.train_seconds += self._loop.parts.start_ahead()
                while len(self.data) < len(self._loop.describer.history.rows or ()):
                    learning.push(self._loop.wind_up)
                    deque(
                        self._loop.rounds(self.system.steps), maxlen=0
                    )  # a certificate may end them
                    learning.close()
                if self.folder:
                    self.folder.wait()
        except (Exception, KeyboardInterrupt, SystemExit) as stop:
            self.close()  # the components may be in the middle of a round
            self._hand_over(stop)
            raise

    @property
    def _awaits_data(self) -> bool:
        return isinstance(self.env, SpacesOnly) and not self._loop.describer.history.rows

    def _rehearse(self) -> None:
        left = (
            self._loop.round_steps(0)
            if self._awaits_data
            else self.system.budget - self.system.steps
        )
        if self.settings.rehearse and left:
            with self._loop.computing():
                steps = int(min(self._loop.round_steps(0), left))
                rehearse(
                    self._loop.parts.settings,
                    self._loop.parts.view.problem,
                    self._loop.parts.components,
                    steps,
                )

    def _new_folder(self, out: Any) -> Path | None:
        costly = self._awaits_data or (self._held.real and self.settings.steps)
        if out is True or (out is None and costly):
            name = "logs" if self.settings.env == LOGGED_SYSTEM else self.settings.env
            out = layout.new_folder(
                name if isinstance(name, str) else type(self.env.unwrapped).__name__
            )
            _say(f"mbrl-il: this run is saved in {out.absolute()}")
        return None if out is None or out is False else Path(out)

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


def _say(line: str) -> None:
    with suppress(OSError):  # the terminal may have hung up
        print(line, file=sys.stderr)
