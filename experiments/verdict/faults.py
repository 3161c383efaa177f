"""Ways to hold a run back, each with the cause that the verdict should name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from experiments.verdict.tasks import Task
from mbrl_il import Dataset, Model, ModelLearner, Outcomes, Plan, Planner, Problem, Transitions
from mbrl_il.config.wiring import build
from mbrl_il.core import Metrics, Value
from mbrl_il.defaults import default_names
from mbrl_il.policies import UniformPolicy
from mbrl_il.randomness import Rng

CAUSES = {
    "sound": "steps",  # if it is far from solved all the same
    "short": "steps",
    "forgetful": "memory",
    "narrow": "model",
    "stale": "model",
    "deaf": "model",
    "hasty": "planner",
    "myopic": "planner",
    "contrary": "planner",
    "stuck": "exploration",
    "greedy": "exploration",
}
UNSEEN = ("deaf", "contrary")  # only the held-out tasks get these


def _default(slot: str, problem: Problem) -> Any:
    return build(slot, default_names(problem, 0)[slot], problem)


class Misinformed(ModelLearner):
    """The default learner, on rows that `spoil` has changed."""

    def __init__(self, problem: Problem, spoil: Callable[[Transitions], Transitions]) -> None:
        self.learner, self.spoil, self.shown = _default("learner", problem), spoil, Dataset()
        self.one_shot = self.learner.one_shot

    def update(self, data: Dataset, value: Value, rng: Rng) -> Metrics:
        self.shown.append(self.spoil(data.latest()))
        return self.learner.update(self.shown, value, rng)

    def model(self) -> Model:
        return self.learner.model()


def _stale(problem: Problem) -> Misinformed:
    """Every batch is the first ten rows again."""
    first: list[Transitions] = []

    def spoil(batch: Transitions) -> Transitions:
        first.append(first[0] if first else batch[:10].map(torch.clone))
        return first[0]

    return Misinformed(problem, spoil)


def _shuffled(batch: Transitions) -> Transitions:
    return replace(batch, action=batch.action[torch.randperm(len(batch))])


class Negated(Model):
    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        outcomes = self.model.predict(obs, action, rng)
        return replace(outcomes, reward=-outcomes.reward)


class Contrary(Planner):
    """The default planner, which takes each reward for a cost."""

    def __init__(self, problem: Problem) -> None:
        self.planner = _default("planner", problem)

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        return self.planner.update(Negated(model), data, rng)

    def plan(self) -> Plan:
        return self.planner.plan()


def _idle(problem: Problem) -> Callable:
    middle = UniformPolicy(problem.actions).act(problem.actions.low[None])[0].numpy()
    return lambda obs: problem.actions.decode(middle)


def options(task: Task, fault: str) -> dict[str, Any]:
    """Those of `train` for `task` with `fault`."""

    def hidden() -> gym.Env:
        assert task.hide
        return task.hide(task.make())

    table = isinstance(task.make().observation_space, gym.spaces.Discrete)
    narrow = {"class_path": "ensemble", "init_args": {"hidden": [1], "linear": False}}
    rank_one = {"class_path": "low-rank", "init_args": {"rank": 1}}
    hasty = {"class_path": "table-fqi" if table else "gradient", "init_args": {"iterations": 1}}
    faults: dict[str, dict[str, Any]] = {
        "sound": {},
        "short": {"steps": task.few_steps},
        "forgetful": {"env": hidden, "memory": 0},
        "narrow": {"model": rank_one, "round_steps": 500} if table else {"model": narrow},
        "stale": {"learner": _stale},
        "deaf": {"learner": partial(Misinformed, spoil=_shuffled)},
        "hasty": {"planner": hasty},
        "myopic": {"planner": lambda problem: _default("planner", replace(problem, gamma=0.1))},
        "contrary": {"planner": Contrary},
        "stuck": {"explorer": _idle, "explore_share": 1},
        "greedy": {"explore_share": 0},
    }
    return {"env": task.make, "steps": task.steps} | faults[fault]
