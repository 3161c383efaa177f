"""The contract of each kind of component, as a check."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Exploration, Model, Outcomes, Plan, Policy, Step
from mbrl_il.data import Dataset, Transitions
from mbrl_il.learners.leader import FollowTheLeader
from mbrl_il.losses import Likelihood
from mbrl_il.models.trainable import TrainableModel
from mbrl_il.nn.networks import frozen_copy
from mbrl_il.policies import UniformPolicy, ZeroValue
from mbrl_il.problem import Problem
from mbrl_il.systems.system import System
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


def check_model(model: Any, env: Any, **options: Any) -> None:
    """Check shapes, probabilities and randomness, and a `TrainableModel`'s gradients too."""
    trial = Trial("model", model, env, options)
    model = trial.component()
    _predictions(model, trial)
    if not isinstance(model, TrainableModel):
        return
    with stage("calibrate()"):
        model.calibrate(trial.batches[0])
    with stage("The likelihood of the model") as rng:
        loss = Likelihood(trial.problem)(model, trial.rows(), ZeroValue(), rng).sum()
    parameters = [tensor for tensor in model.parameters() if tensor.requires_grad]
    require(parameters, "The model has nothing to train. Wrap its tensors in torch.nn.Parameter.")
    with stage("The gradient of predict()"):
        total = loss + 0 * parameters[0].sum()
        gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
    require(
        any(each.any() for each in gradients) and all(each.isfinite().all() for each in gradients),
        "No finite gradient reaches the model's parameters. Compute predict() from them with "
        "torch operations, without detach, no_grad, rounding or NumPy.",
    )
    with stage("Copying the model, as each round's snapshot does,"):
        _predictions(frozen_copy(model), trial)


def check_loss(loss: Any, env: Any, *, model: Any = None, **options: Any) -> None:
    """Check shape, gradients and randomness, under an ordinary value and a flat one.

    `model` is the one to score, by default the learners' own. To check that a loss is not biased,
    see `learned_probability`.
    """
    trial = Trial("loss", loss, env, options)
    problem, loss = trial.problem, trial.component()
    learner = {"class_path": FollowTheLeader, "init_args": {"model": model}}
    scored = trial.built("learner", learner).network
    scored.calibrate(trial.batches[0])

    def losses(value: Any, weight: float = 1.0, global_seed: int = 0) -> Tensor:
        rows = replace(trial.rows(), weight=torch.full((ROWS,), weight))
        before = rows.to_matrix()
        with stage("The loss", global_seed=global_seed) as rng:
            result = loss(scored, rows, value, rng)
        require(same(before, rows.to_matrix()), "The loss changed its batch. Clone before writing.")
        flat = " under a value of 0, as in round one," if isinstance(value, ZeroValue) else ""
        require_tensor(f"The loss{flat}", result, (ROWS,), "[B], a number a row with no mean taken")
        return result

    value = _SomeValue(problem)
    first = losses(value)
    require(first.requires_grad, "The loss has no gradient. Do not detach the model's outputs.")
    require_repeatable("The loss", first, losses(value, global_seed=1))
    require(
        same(first, losses(value, weight=2.0)),
        "The loss uses batch.weight. The learner applies it, so it would count twice.",
    )
    losses(ZeroValue())


def check_learner(learner: Any, env: Any, **options: Any) -> None:
    """Check two rounds of learning: the models, the snapshots, the seed and the checkpoint."""
    trial = Trial("learner", learner, env, options)
    first, second = (_learned(trial) for _ in range(2))
    require_repeatable("The learned model", first, second)


def _learned(trial: Trial) -> Outcomes:
    (_, untrained), *_, (_, predicted) = trial.snapshots(
        Model,
        lambda learner, data, rng: learner.update(data, _SomeValue(trial.problem), rng),
        _predictions,
        "Return a copy, such as copy.deepcopy(self.network), since regret scores the model that "
        "was played.",
    )
    require(
        not same(untrained, predicted),
        "Two updates left the model's predictions as they were. Does model() return what "
        "update() trains?",
    )
    return predicted


@torch.no_grad()
def _predictions(model: Model, trial: Trial) -> Outcomes:
    """What `model` predicts for a fixed batch, checked."""
    _predict(model, trial, 1)
    outcomes = _predict(model, trial, ROWS)
    require_repeatable("predict()", outcomes, _predict(model, trial, ROWS, global_seed=1))
    rows, width = trial.rows(), trial.problem.observations.width
    with stage("sample()") as rng:
        step = model.sample(rows.obs, rows.action, rng)
    require_instance("What sample() returns", step, Step)
    require_tensor("sample().next_obs", step.next_obs, (ROWS, width), "[B, width]")
    require_tensor("sample().reward", step.reward, (ROWS,), "[B]")
    require_tensor("sample().continues", step.continues, (ROWS,), "[B]")
    return outcomes


def _predict(model: Model, trial: Trial, n: int, global_seed: int = 0) -> Outcomes:
    rows, codec = trial.rows(n), trial.problem.observations
    with stage(f"predict(), on a batch of {n},", global_seed=global_seed) as rng:
        outcomes = model.predict(rows.obs, rows.action, rng)
    require_instance("What predict() returns", outcomes, Outcomes)
    require(
        same(rows.to_matrix(), trial.rows(n).to_matrix()),
        "predict() changed its inputs. Write `obs = obs + change`, not `obs += change`.",
    )
    prob = outcomes.prob
    k = prob.shape[-1] if isinstance(prob, Tensor) and prob.dim() == 2 else 1
    layout = "[B, K], with K = 1 for a single outcome"
    for name in ("prob", "reward", "continues"):
        require_tensor(f"predict().{name}", getattr(outcomes, name), (n, k), layout)
    require_tensor("predict().next_obs", outcomes.next_obs, (n, k, codec.width), "[B, K, width]")
    require(
        (prob >= 0).all() and ((prob.sum(-1) - 1).abs() < 1e-3).all(),
        f"predict().prob must be at least 0 and sum to 1 over the K outcomes; a row sums to "
        f"{prob.sum(-1)[(prob.sum(-1) - 1).abs().argmax()]:.4g} and the least is {prob.min():.4g}.",
    )
    require(
        ((outcomes.continues >= 0) & (outcomes.continues <= 1)).all(),
        "predict().continues must be a probability. Pass a logit through torch.sigmoid.",
    )
    require_legal("predict().next_obs", outcomes.next_obs, codec, codec.categorical)
    return Outcomes(*(part.clone() for part in vars(outcomes).values()))


class _SomeValue:
    """A smooth value that depends on every column."""

    def __init__(self, problem: Problem) -> None:
        self.slopes = torch.linspace(1, 2, problem.observations.width)

    def __call__(self, obs: Tensor) -> Tensor:
        return (obs * self.slopes).sin().sum(-1)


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
    *_, (plan, behaviour) = trial.snapshots(
        Plan,
        lambda planner, data, rng: planner.update(model, data, rng),
        _behaviour,
        "Return copies of the policy and the value, since the best policy so far is kept.",
    )
    require_saveable([plan.policy, plan.value])
    if trial.problem.observations.continuous:
        with stage("The value, on observations that require a gradient as the default loss asks,"):
            plan.value(trial.rows().obs.requires_grad_())
    return behaviour


@torch.no_grad()
def _behaviour(plan: Plan, trial: Trial) -> list[Tensor]:
    """The deterministic actions and the values on a fixed batch, checked."""
    require_instance("plan().policy", plan.policy, Policy)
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
    system = System(trial.env, problem, recorder=lambda rows, **_: recorded.append(rows))
    collector.system = system
    plan = Plan(UniformPolicy(problem.actions), ZeroValue())
    model = trial.default("learner").model()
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
