"""Checks of planners and collectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Exploration, Plan, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.policies import UniformPolicy, ZeroValue
from mbrl_il.system import System
from mbrl_il.testing.trial import (
    ROUND_STEPS,
    ROWS,
    Trial,
    require,
    require_instance,
    require_legal,
    require_repeatable,
    require_saveable,
    require_tensor,
    same,
    saveable,
    stage,
)


def check_planner(planner: Any, env: Any, **options: Any) -> None:
    """Check two rounds of planning: the actions, the value, the snapshots and the checkpoint."""
    trial = Trial("planner", planner, env, options)
    learner = trial.default("learner")
    with stage("The default learner") as rng:
        learner.update(Dataset(*trial.batches), ZeroValue(), rng)
    first, second = (_planned(trial, learner.model()) for _ in range(2))
    require_repeatable("The plan", first, second)


def check_collector(collector: Any, env: Any, **options: Any) -> None:
    """Check that it takes exactly the steps asked for, through the system, and returns them."""
    trial = Trial("collector", collector, env, options)
    first, second = (_collected(trial) for _ in range(2))
    require_repeatable("The data", first, second)


def _planned(trial: Trial, model: Any) -> list[Tensor]:
    planner = trial.component()

    def snapshot(when: str) -> tuple[Plan, list[Tensor]]:
        with stage(f"plan(), called {when},"):
            plan = planner.plan()
        require_instance(f"What plan() returns {when}", plan, Plan)
        require_instance("plan().policy", plan.policy, Policy)
        return plan, _behaviour(plan, trial)

    with saveable(planner):
        plan, behaviour = snapshot("before the first update")
        for _ in trial.updates(lambda data, rng: planner.update(model, data, rng)):
            require(
                same(behaviour, _behaviour(plan, trial)),
                "update() changed a plan that plan() had returned. Return copies of the policy "
                "and the value, since the best policy so far is kept.",
            )
            plan, behaviour = snapshot("after an update")
    require_saveable([plan.policy, plan.value])
    if trial.problem.observations.continuous:
        with stage("The value, on observations that require a gradient as the default loss asks,"):
            plan.value(trial.rows().obs.requires_grad_())
    return behaviour


@torch.no_grad()
def _behaviour(plan: Plan, trial: Trial) -> list[Tensor]:
    """The deterministic actions and the values on a fixed batch, checked."""
    obs, actions = trial.rows().obs, trial.problem.actions

    def act(n: int, *, sampled: bool, global_seed: int = 0) -> Tensor:
        with stage(f"policy.act(), on a batch of {n},", global_seed=global_seed) as rng:
            action = plan.policy.act(obs[:n], rng if sampled else None)
        require_tensor("policy.act()", action, (n, actions.width), "[B, action width]")
        require_legal("policy.act()", action, actions, list(range(actions.width)))
        return action.clone()

    act(1, sampled=True)
    chosen, drawn = act(ROWS, sampled=False), act(ROWS, sampled=True)
    require(
        same(chosen, act(ROWS, sampled=False, global_seed=1)),
        "policy.act(obs) must be deterministic when it is given no `rng`.",
    )
    if trial.problem.pairs:
        with stage("policy.probabilities()"):
            prob = plan.policy.probabilities(obs, actions)
        require_tensor("policy.probabilities()", prob, (ROWS, actions.count), "[B, actions]")
        require(
            ((prob.sum(-1) - 1).abs() < 1e-3).all()
            and (prob.gather(1, actions.index(drawn)[:, None]) > 0).all(),
            "policy.probabilities() is not what act(obs, rng) draws from, so regret would be "
            "wrong. Override it in a policy that samples.",
        )
    values = []
    for rows in (obs, obs[:, None].expand(-1, 3, -1)):
        with stage(f"The value, on observations of shape {list(rows.shape)},"):
            values.append(plan.value(rows))
        require_tensor("The value", values[-1], rows.shape[:-1], "the input less its last axis")
    return [chosen, values[0].clone()]


def _collected(trial: Trial) -> Tensor:
    collector, problem, data = trial.component(), trial.problem, Dataset()
    recorded: list[np.ndarray] = []
    collector.system = system = System(trial.env, problem, recorder=recorded.append)
    plan, model = (
        Plan(UniformPolicy(problem.actions), ZeroValue()),
        trial.default("learner").model(),
    )
    with saveable(collector), torch.no_grad():
        for n in (1, ROWS, ROUND_STEPS):
            with stage("prepare()", n) as rng:
                exploration = collector.prepare(plan, model, data, rng)
            if exploration is not None:
                require_instance("What prepare() returns, if not None,", exploration, Exploration)
            with stage("collect()", n + 1) as rng:
                batch = collector.collect(plan.policy, n, rng)
            require(
                system.steps - len(data) == n,
                f"collect(n={n}) took {system.steps - len(data)} steps through self.system. "
                "It must take exactly n, each by self.system.step, which counts and records it.",
            )
            require_instance("What collect() returns", batch, Transitions)
            taken = torch.from_numpy(np.concatenate(recorded))[len(data) :]
            require(
                same(batch.to_matrix(), taken),
                "collect() must return the steps that it took, unchanged and in order, or a "
                "resumed run would see other data. Return self.system.take().",
            )
            require_legal("An action", batch.action, problem.actions, problem.actions.categorical)
            data.append(batch)
    return data.all().to_matrix()
