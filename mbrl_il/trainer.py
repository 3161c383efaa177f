"""Algorithm 1."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from mbrl_il.core import Collector, Exploration, Metrics, Model, ModelLearner, Plan, Planner
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError, ModelError
from mbrl_il.masking.learning import MaskLearner
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.masking.rounds import Substitute, imagined, obeying, wishing
from mbrl_il.outliers import Screen
from mbrl_il.problem import Problem
from mbrl_il.process import seeded
from mbrl_il.randomness import Rng, derive_rng
from mbrl_il.relabelling import Pull, PulledModel, relabelled
from mbrl_il.shielding.planners import ShieldedPlanner
from mbrl_il.view import View, Viewed

_STARTS, _STEPS = 32, 10
_MAX_GROWTH = 1e6  # times the largest observed number


@dataclass(frozen=True)
class Round:
    """What one round played, saw and learned."""

    index: int  # from 1
    real_steps: int  # in all rounds so far
    played_model: Model  # as it was before it saw `batch`
    played_plan: Plan
    exploration: Exploration | None
    batch: Transitions  # as the system gave it
    model: Model
    plan: Plan
    metrics: Metrics
    seconds: dict[str, float]  # by stage: collect, learn, plan
    data: Dataset = field(default_factory=Dataset)  # as the components were shown it
    set_aside: dict[int, str] = field(default_factory=dict)  # why each wild row so far is so


class Trainer:
    """The two halves of a round: collecting a batch, and learning from one.

    `data` gets every row as it is. The components see it with the wild readings set aside, and
    as the states that `view` makes. Once it holds action masks, `masks` learns them, and the plan
    and the model that is planned in obey them.
    """

    def __init__(
        self,
        problem: Problem,
        learner: ModelLearner,
        planner: Planner,
        data: Dataset,
        seed: int,
        view: View | None = None,
        masks: MaskLearner | None = None,
    ) -> None:
        self.problem, self.learner, self.planner = problem, learner, planner
        self.data, self.seed, self.screen = data, seed, Screen(data, problem.plain)
        self._viewed = Viewed(view or View(problem))
        self.masks, self.model = masks or MaskLearner(problem), learner.model()
        self.plan = obeying(planner.plan(), self.model, self.masks.masks(self.shown))
        self._seconds = {"collect": 0.0}

    @property
    def shown(self) -> Dataset:
        """The data as the components see it."""
        return self._viewed.of(self.screen.data)

    def prepare(self, collector: Collector, rng: Rng) -> Exploration | None:
        """Have the collector choose how the coming round explores."""
        plan, shown = self.plan, self.shown
        return collector.prepare(plan, imagined(plan.policy, self.model, shown), shown, rng)

    def collect(self, collector: Collector, n: int) -> tuple[Transitions, Exploration | None]:
        """Take `n` real steps with the current policy and the collector's explorer."""
        before = collector.system.steps
        with self._stage("collect", self.data.rounds + 1) as rng, torch.no_grad():
            plan, model, exploration = self.plan, self.model, self.prepare(collector, rng)
            collector.system.instead = Substitute(self.problem, plan, model, exploration, rng)
            batch = collector.collect(wishing(plan.policy), n, rng)
        if not batch or len(batch) != collector.system.steps - before:
            raise InputError(
                "The collector must take its steps through self.system, and return every one."
            )
        return batch, exploration

    def learn(
        self, batch: Transitions, exploration: Exploration | None = None, real_steps: int = 0
    ) -> Round:
        """Add `batch` to the data, update the model, and improve the policy in it."""
        played_model, played_plan = self.model, self.plan
        self.data.append(batch)
        index = self.data.rounds

        with self._stage("learn", index) as rng:
            self.screen.update()
            shown = self.shown
            practice, pull = self._practice(shown, rng)
            learned = self.learner.update(practice, self.plan.value, rng)
            self.model = self.learner.model()
            check_model(self.model, shown, self.problem, rng)
            self.masks.update(shown, rng)

        with self._stage("plan", index) as rng:
            model = PulledModel(self.model, pull) if pull else self.model
            if masks := self.masks.masks(shown):
                played = MaskedPolicy.of(self.problem, played_plan, played_model)
                model = played.imagined(model, shown, masks)
            # A shield compares with what the baseline did, which was under the real goals.
            starts = shown if isinstance(self.planner, ShieldedPlanner) else practice
            planned = self.planner.update(model, starts, rng)
            self.plan = obeying(self.planner.plan(), self.model, masks)

        seconds, self._seconds = self._seconds, {"collect": 0.0}
        return Round(
            index=index,
            real_steps=real_steps,
            played_model=played_model,
            played_plan=played_plan,
            exploration=exploration,
            batch=batch,
            model=self.model,
            plan=self.plan,
            metrics=_prefixed("model", learned) | _prefixed("planner", planned),
            seconds=seconds,
            data=shown,
            set_aside=self.screen.set_aside,
        )

    def _practice(self, shown: Dataset, rng: Rng) -> tuple[Dataset, Pull | None]:
        """`shown`, under other goals if the task has any. A table has no use for those."""
        goal, window = self.problem.goal, self.problem.window
        tabular = self.learner.one_shot or (window and window.finite)
        return relabelled(shown, goal, rng) if goal and not tabular else (shown, None)

    @contextmanager
    def _stage(self, name: str, index: int) -> Iterator[Rng]:
        """Gives each stage of a round its own randomness, and times it."""
        start, rng = time.perf_counter(), derive_rng(self.seed, index, name, self.problem.device)
        with seeded(rng):
            yield rng
        self._seconds[name] = time.perf_counter() - start


def run_rounds(
    collector: Collector,
    learner: ModelLearner,
    planner: Planner,
    data: Dataset,
    *,
    steps: int,
    round_steps: Callable[[int], int],
    seed: int,
    backlog: Sequence[Transitions] = (),
    masks: MaskLearner | None = None,
) -> Iterator[Round]:
    """Yield the sequence of policies until the system has taken `steps` real steps.

    `round_steps` maps the steps taken so far to the next round's size. Each batch of `backlog`
    (logs, or steps recovered after a crash) makes a round before any new step is taken.
    """
    system = collector.system
    trainer = Trainer(system.view.problem, learner, planner, data, seed, system.view, masks)
    for batch in backlog:
        yield trainer.learn(batch, None, system.steps)
    while system.steps < steps:
        n = min(round_steps(system.steps), steps - system.steps)
        batch, exploration = trainer.collect(collector, n)
        yield trainer.learn(batch, exploration, system.steps)


def _prefixed(prefix: str, metrics: Metrics | None) -> Metrics:
    return {f"{prefix}/{name}": float(number) for name, number in (metrics or {}).items()}


@torch.no_grad()
def check_model(model: Model, data: Dataset, problem: Problem, rng: Rng) -> None:
    """Roll the model out briefly from real states, and raise `ModelError` if it blows up."""
    name, batch = type(model).__name__, data.sample(_STARTS, rng)
    seen = torch.cat([data.latest().next_obs, batch.obs, batch.next_obs]).abs().max()
    obs = batch.obs
    for count in range(1, 2 if problem.observations.finite else _STEPS + 1):
        step = model.sample(obs, batch.action, rng)
        for part, numbers in vars(step).items():
            if not bool(numbers.isfinite().all()):
                raise ModelError(f"The model {name} predicted NaN or infinity as {part}.")
        obs = step.next_obs
        if not problem.observations.finite and obs.abs().max() > _MAX_GROWTH * seen > 0:
            raise ModelError(
                f"The model {name} diverges: after {count} imagined steps an observation reaches "
                f"{obs.abs().max():.3g}, where real ones are near {seen:.3g}."
            )
