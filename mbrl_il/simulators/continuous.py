"""Scores where states do not repeat: each simulator is asked about the real system's own pairs."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from mbrl_il import defaults
from mbrl_il.advantage import expected_return, observed_return, outcome_returns
from mbrl_il.core import Model, Outcomes, Plan, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import EnvError, ModelError
from mbrl_il.learners.leader import FollowTheLeader
from mbrl_il.nn.networks import MLP, Adam, Normaliser, inverse, moments
from mbrl_il.nn.rollouts import imagine
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, categorical, integers, uniform
from mbrl_il.rules import apply_rules, ruled
from mbrl_il.simulators import uncertainty
from mbrl_il.simulators.env_model import EnvModel
from mbrl_il.simulators.expert import replay, roll_out, start_rows
from mbrl_il.simulators.model_env import Windowed
from mbrl_il.simulators.ranking import Fault, by_region, largest
from mbrl_il.simulators.uncertainty import Measured
from mbrl_il.view import plain_rows

_SCORED_ROWS = 1200
_DRAWS = 9600  # from all the scored pairs together, in a random simulator
_LONGEST_BLOCK = 250  # steps, after which an episode is taken to have forgotten its start
_IMAGINED_EPISODES, _SNAPPED_TO = 48, 4
_SIGNED_STEPS = 600  # of the expert in each simulator, roughly
_LONGEST_WALK = 2000
_ROLLOUT_STEPS, _HELD_OUT, _FITTING_UPDATES = 5000, 10, 1000  # to imitate a simulator
# To fit the expert's value:
_STARTS, _KEPT_STEPS, _MAX_HORIZON = 1024, 4, 300
_MEMBERS, _UPDATES, _BATCH, _RATE = 2, 500, 128, 2e-2
_SPARSITY, _DECAY, _IDLE_VARIANCE = 1e-2, 0.05, 0.015
# To average out the real system's noise:
_FOLDS, _NEIGHBOURS = 4, 32
_QUIET = 0.3  # of the closest simulator's squared error; below it, there is no noise to speak of


@dataclass(frozen=True)
class Answer:
    """What a simulator says of each scored row."""

    outcomes: Outcomes
    backup: np.ndarray  # r̂ + γP̂·V
    variance: np.ndarray  # of `backup`, as a mean of draws
    surprises: np.ndarray  # [n, outcomes]: each outcome's return less `backup`
    usable: np.ndarray
    signed: float
    imitation: float
    method: str
    errors: np.ndarray  # |D|, which `measure` fills in


class ContinuousScorer:
    def __init__(
        self,
        problem: Problem,
        rows: Transitions,
        expert: Policy,
        model: Model,
        rng: Rng,
        value: "SparseValue | None" = None,
    ) -> None:
        self.problem, self.model, self.starts = problem, model, rows.obs[start_rows(rows)]
        value = value or fit_value(problem, model, expert, rows.obs, rng)
        self.plan, self.ignored = Plan(expert, value), [] if problem.window else value.ignored()
        order = torch.randperm(len(rows), generator=rng, device=rng.device)
        self.chosen = order[:_SCORED_ROWS].sort().values
        self.all_rows, self.follows, self.rows = rows, rows.follows(), rows[self.chosen]
        self.inputs = Normaliser(problem.observations).to(problem.device)
        self.inputs.fit(self.rows.obs)
        self.features = self._features(self.rows.obs, self.rows.action)
        self.observed = _numbers(observed_return(self.rows, self.plan.value, problem.gamma))
        explored = _numbers(self.rows.exploratory | ~self.rows.exploratory.any())
        blocks = uncertainty.replicate_weights(rows, _LONGEST_BLOCK)
        halves = blocks[:, self.chosen.cpu()] * np.array(
            np.broadcast_arrays(self._occupancy(rows, blocks, rng), explored)
        )
        self.replicated_nu = (halves / halves.sum(-1, keepdims=True)).mean(0)
        self.nu = self.replicated_nu[0]

    def ask(self, simulator: gym.Env | Model, rng: Rng) -> Answer:
        rows, usable, imitation, method = self.rows, np.ones(len(self.rows), bool), 0.0, "model"
        plain, window = self.problem.plain, self.problem.window
        given = simulator if isinstance(simulator, Model) else EnvModel(simulator, plain)
        model, memory = Windowed(given, window) if window else given, 0
        if isinstance(given, EnvModel) and given.can_be_set(rng):
            method, memory, seen = "paired", given.memory, plain_rows(plain, rows)
            history, known = self._history(memory)
            given.draws = _DRAWS // len(rows) if given.is_random(seen, rng) else 1
            outcomes = model.predict(rows.obs, rows.action, rng, history=history)  # type: ignore[call-arg]
            usable, given.draws = given.determined(seen.obs) & known, 1
        else:
            if isinstance(given, EnvModel):
                (model, imitation), method = self._imitate(given.env, rng), "rollouts"
            outcomes = model.predict(rows.obs, rows.action, rng)
        outcomes = self._ruled(rows.obs, rows.action, outcomes)
        returns = _numbers(outcome_returns(outcomes, self.plan.value, self.problem.gamma))
        if not np.isfinite(returns).all():
            raise ModelError("It predicted NaN or infinity.")
        if usable.sum() < uncertainty.MIN_ROWS:
            raise EnvError("Too few real rows determine its state, and any actions that it delays.")
        prob, draws = _numbers(outcomes.prob), returns.shape[1]
        sampled = method == "paired" and draws > 1
        variance = returns.var(1, ddof=1) / draws if sampled else np.zeros(len(rows))
        backup = (prob * returns).sum(1) / prob.sum(1)
        signed, errors = self._signed(model, memory, rng), np.zeros(len(rows))
        # An imitation's outcomes scatter by its own error, which says nothing of the simulator.
        surprises = (returns - backup[:, None]) * (method != "rollouts")
        return Answer(
            outcomes, backup, variance, surprises, usable, signed, imitation, method, errors
        )

    def measure(self, answers: list[Answer]) -> list[Measured]:
        """Compares them all on the rows that every one could answer."""
        usable = np.all([answer.usable for answer in answers], 0)
        backups = np.array([answer.backup[usable] for answer in answers])
        sampling = np.array([answer.variance[usable] for answer in answers])
        observed, horizon = self.observed[usable], 1 / (1 - self.problem.gamma)
        real = _denoise(self.features[torch.from_numpy(usable)], observed, backups)
        gaps, predicted = observed - backups, real.predicted - backups
        # A simulator's sampling noise cancels as far as it is part of the blend.
        blended = (real.mixture**2 * sampling).sum(0) + (1 - 2 * real.mixture) * sampling
        deviation, variance = (gaps, sampling) if real.quiet else (predicted, blended.clip(min=0))
        sizes = uncertainty.absolute(deviation, variance)
        # No guess at the sign of D, made without the row's outcome, can average above |D|.
        lows = np.sign(predicted) * gaps - uncertainty.excess(predicted, sampling)
        nu = self.replicated_nu[:, usable] / self.replicated_nu[:, usable].sum(1, keepdims=True)
        estimates = horizon * np.stack([sizes, lows, np.abs(gaps)], 1) @ nu.T
        estimates[:, 0] = estimates[:, 0].clip(max=estimates[:, 2])
        seen = float(np.abs(observed - real.predicted).max())
        reach = max(
            uncertainty.reach(seen, each.surprises[usable], _numbers(each.outcomes.prob)[usable])
            for each in answers
        )
        for answer, size in zip(answers, sizes, strict=True):
            answer.errors[usable] = size
        return [
            Measured(
                own,
                noise=0.0,
                unseen=uncertainty.unseen(reach, horizon * nu[0]),
                rounding=uncertainty.rounding(observed, horizon),
                imitation=answer.imitation,
                signed=answer.signed,
                prediction_error=float(nu[0] @ self._distance(answer.outcomes)[usable]),
                method=answer.method,
                coverage=float(self.nu @ usable),
            )
            for answer, own in zip(answers, estimates, strict=True)
        ]

    def faults(self, answer: Answer) -> dict[str, list[Fault]]:
        """A dimension's error is what the simulator's value for it alone does to the return."""
        rows, outcomes, problem = self.rows, answer.outcomes, self.problem
        real = rows.next_obs[:, None].expand_as(outcomes.next_obs)
        reward, continues = rows.reward[:, None], 1.0 * ~rows.terminated[:, None]
        codec, window = problem.plain.observations, problem.window
        swapped = torch.eye(codec.width, real.shape[-1], dtype=torch.bool, device=real.device)
        variants = [(real, outcomes.reward, continues), (real, reward, outcomes.continues)]
        for reached in (outcomes.next_obs.where(one, real) for one in swapped):
            if window:  # the error is in the newest change too
                before = rows.obs[:, None], rows.action[:, None]
                reached = window.advance(*before, reached[..., : codec.width])
            variants.append((reached, reward, continues))
        backups = (self._backup(Outcomes(outcomes.prob, *variant)) for variant in variants)
        effects = [self.nu * answer.usable @ np.abs(backup - self.observed) for backup in backups]
        return {
            "states": by_region(codec, rows.obs[:, : codec.width], self.nu, answer.errors),
            "actions": by_region(problem.actions, rows.action, self.nu, answer.errors),
            "dimensions": largest(["reward", "termination", *codec.names], np.array(effects)),
        }

    def _occupancy(self, rows: Transitions, blocks: np.ndarray, rng: Rng) -> np.ndarray:
        """The expert's, imagined from the real starts and moved to the nearest scored pairs.

        Each replicate has its own, since a few starts say little of the start distribution.
        """
        problem, act, n = self.problem, self.plan.policy.act, len(self.rows)
        starts = start_rows(rows)
        spaced = torch.arange(_IMAGINED_EPISODES, device=rng.device) * len(starts)
        starts = starts[spaced // _IMAGINED_EPISODES]
        horizon = _effective_horizon(problem.gamma)
        rollout = imagine(self.model, act, rows.obs[starts], horizon, rng)
        obs, discount = rollout.obs[:-1].flatten(0, 1), problem.gamma ** np.arange(horizon)
        # Not SciPy's KDTree, which crashes on repeated zeros while denormals are flushed.
        distances = torch.cdist(self._features(obs, act(obs)), self.features)
        nearest = distances.topk(_SNAPPED_TO, largest=False).indices.numpy(force=True)
        mass = _numbers(rollout.alive()[:-1]) * discount[:, None]
        weighted = ((mass * weights).repeat(_SNAPPED_TO) for weights in blocks[:, starts.cpu()])
        return np.array([np.bincount(nearest.ravel(), each, n) for each in weighted])

    def _signed(self, model: Any, memory: int, rng: Rng) -> float:
        """H·E over the simulator's own occupancy of r̂ + γV(s′) − V(s), which is r̂ − r + A."""
        gamma = self.problem.gamma
        walks = max(math.ceil(_SIGNED_STEPS * (1 - gamma)), 4)
        obs = self.starts[integers(len(self.starts), (walks,), rng)]
        history = obs.new_full((walks, memory, self.problem.actions.width), math.nan)
        # Stratified geometric lengths: a share γᵗ of the walks reaches step t.
        staying = (torch.arange(walks, device=obs.device) + 0.5) / walks
        visited: list[tuple[Tensor, ...]] = []
        while len(obs) and len(visited) < _LONGEST_WALK:
            action = self.plan.policy.act(obs)
            predict = partial(model.predict, history=history) if memory else model.predict
            outcomes = self._ruled(obs, action, predict(obs, action, rng))
            drawn = torch.arange(len(obs), device=obs.device), categorical(outcomes.prob, rng)
            step = outcomes.next_obs[drawn], outcomes.reward[drawn], outcomes.continues[drawn]
            visited.append((obs, *step))
            goes_on = (staying < gamma ** len(visited)) & (uniform((len(obs),), rng) < step[2])
            history = torch.cat([history, action[:, None]], 1)[goes_on, 1:]
            obs, staying = step[0][goes_on], staying[goes_on]
        obs, next_obs, reward, continues = map(torch.cat, zip(*visited, strict=True))
        value = self.plan.value
        return float((reward + gamma * continues * value(next_obs) - value(obs)).sum() / walks)

    def _ruled(self, obs: Tensor, action: Tensor, outcomes: Outcomes) -> Outcomes:
        """The user's reward and termination are the task's, whatever a simulator's own may be."""
        if not outcomes.next_obs.isfinite().all():  # the simulator's fault, and not the rule's
            return outcomes
        step = outcomes.next_obs, outcomes.reward, outcomes.continues
        reward, continues = apply_rules(self.problem, obs[:, None], action[:, None], *step)
        return replace(outcomes, reward=reward, continues=continues)

    def _imitate(self, env: gym.Env, rng: Rng) -> tuple[Model, float]:
        """A model fitted to the simulator's rollouts, and the score that its own error can add."""
        real = self.all_rows[-_ROLLOUT_STEPS // 2 :].map(lambda part: torch.cat([part] * 4))
        replayed = replay(env, self.problem, real[: _ROLLOUT_STEPS // 2], rng)
        played = roll_out(env, self.problem, self.plan.policy, _ROLLOUT_STEPS - len(replayed), rng)
        rows = ruled(self.problem, Transitions.concatenate([replayed, played]))
        held_out = torch.arange(len(rows), device=rng.device) % _HELD_OUT == 0
        with torch.enable_grad():
            learner = FollowTheLeader(self.problem, updates=_FITTING_UPDATES)
            learner.update(Dataset(rows[~held_out]), self.plan.value, rng)
        model, rows = learner.model(), rows[held_out]
        observed = _numbers(observed_return(rows, self.plan.value, self.problem.gamma))
        error = np.abs(self._backup(model.predict(rows.obs, rows.action, rng)) - observed).mean()
        return model, float(error / (1 - self.problem.gamma))

    def _history(self, length: int) -> tuple[Tensor, np.ndarray]:
        """The actions before each scored row [n, length, width], NaN before its episode; and
        whether they are known, which they are not where the data begins within an episode."""
        index, linked = self.chosen, torch.ones_like(self.chosen, dtype=torch.bool)
        history = self.rows.action.new_empty(len(index), length, self.problem.actions.width)
        for slot in reversed(range(length)):
            linked = linked & self.follows[index]
            index = index - linked.long()
            history[:, slot] = self.all_rows.action[index].where(linked[:, None], math.nan)
        return history, (linked | (self.all_rows.step[index] == 0)).numpy(force=True)

    def _distance(self, outcomes: Outcomes) -> np.ndarray:
        """Each row's root mean square error, in deviations of each column's real change."""
        features = self.problem.observations.features
        real = features(self.rows.next_obs)
        mean = (outcomes.prob[..., None] * features(outcomes.next_obs)).sum(1)
        gain = inverse(moments(real - features(self.rows.obs))[1])
        return _numbers(((mean - real) * gain).square().mean(-1).sqrt())

    def _backup(self, outcomes: Outcomes) -> np.ndarray:
        return _numbers(expected_return(outcomes, self.plan.value, self.problem.gamma))

    def _features(self, obs: Tensor, action: Tensor) -> Tensor:
        actions = Normaliser(self.problem.actions).to(self.problem.device).fit_bounds()
        return torch.cat([self.inputs(obs), actions(action)], -1)


def _numbers(tensor: Tensor) -> np.ndarray:
    return tensor.double().numpy(force=True)


def _effective_horizon(gamma: float) -> int:
    """Steps that hold about nine tenths of the discounted weight, up to a limit."""
    return min(math.ceil(2.3 / (1 - gamma)), _MAX_HORIZON)


class SparseValue(nn.Module):
    """The mean of a few networks, in real reward units."""

    def __init__(self, problem: Problem, obs: Tensor, returns: Tensor) -> None:
        super().__init__()
        self.inputs = Normaliser(problem.observations).to(problem.device)
        self.inputs.fit(obs)
        self.mean, self.scale = moments(returns)
        hidden = [defaults.capacity(problem.observations.feature_width)] * 2
        sizes = [problem.observations.feature_width, *hidden, 1]
        self.network = MLP(sizes, members=_MEMBERS, output_gain=0.0).to(problem.device)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.inputs(obs.reshape(-1, obs.shape[-1])).expand(_MEMBERS, -1, -1)
        return self.mean + self.scale * self.network(features).mean(0).reshape(obs.shape[:-1])

    @torch.no_grad()
    def drop_idle_inputs(self, features: Tensor) -> None:
        """Ignore the inputs that together explain next to none of the value's variance."""
        width, features = features.shape[1], features.expand(_MEMBERS, -1, -1)
        whole, masks = self.network(features).mean(0), 1 - torch.eye(width, device=features.device)
        effects = [
            (self.network(features * mask).mean(0) - whole).square().mean() for mask in masks
        ]
        ascending, order = torch.stack(effects).sort()
        idle = order[ascending.cumsum(0) < _IDLE_VARIANCE]
        self.inputs.gain[idle] = self.inputs.offset[idle] = 0

    def ignored(self) -> list[str]:
        """The names of the continuous columns that have no effect."""
        codec = self.inputs.codec
        return [codec.names[c] for i, c in enumerate(codec.continuous) if not self.inputs.gain[i]]


def fit_value(
    problem: Problem, model: Model, expert: Policy, real: Tensor, rng: Rng
) -> SparseValue:
    """Regress the expert's imagined returns from the states `real`.

    A planner's critic keeps a slight slope along irrelevant dimensions, which a large error there
    would turn into a large score. A group lasso (Yuan and Lin, 2006) on each input shrinks
    that slope, and inputs that stay idle are then dropped.
    """
    with torch.no_grad():
        starts = real[integers(len(real), (_STARTS,), rng)]
        horizon = _effective_horizon(problem.gamma) + _KEPT_STEPS
        rollout = imagine(model, expert.act, starts, horizon, rng)
        # Past the horizon, each rollout is taken to go on earning as it did near its end.
        late = slice(-max(horizon // 8, 1), None)
        survives = problem.gamma * rollout.continues[late].mean(0)
        tail = rollout.reward[late].mean(0) / (1 - survives)
        returns = rollout.returns(tail.expand(horizon, -1), problem.gamma, 1.0)
        obs, returns = rollout.obs[:_KEPT_STEPS].flatten(0, 1), returns[:_KEPT_STEPS].flatten()
        alive = rollout.alive()[:_KEPT_STEPS].flatten()
    value = SparseValue(problem, obs, returns)
    if value.scale == 0:
        return value.requires_grad_(False)
    features, targets = value.inputs(obs), (returns - value.mean) / value.scale
    optimiser, first = Adam(value.parameters(), decay=_DECAY), value.network.layers()[0][0]
    with torch.enable_grad():
        for update in range(_UPDATES):
            if update == _UPDATES // 2:
                value.drop_idle_inputs(features[:_STARTS])
                features = value.inputs(obs)
            rows = integers(len(obs), (_MEMBERS, _BATCH), rng)
            errors = value.network(features[rows]).squeeze(-1) - targets[rows]
            loss = (alive[rows] * errors.square()).mean()
            loss = loss + _SPARSITY * first.norm(dim=-1).sum(-1).mean()
            optimiser.minimise(loss, _RATE * (1 + math.cos(math.pi * update / _UPDATES)) / 2)
    return value.requires_grad_(False)


@dataclass(frozen=True)
class Denoised:
    """Estimates of each row's expected return: [n].

    Attributes:
        predicted: Made without the row's own outcome.
        mixture: [K, n], the weight of each simulator in `predicted`.
        quiet: Whether the outcomes are so predictable that they serve better themselves.
    """

    predicted: np.ndarray
    mixture: np.ndarray
    quiet: bool


def _denoise(features: Tensor, observed: np.ndarray, backups: np.ndarray) -> Denoised:
    """Cross-fitted stacking of the `backups` [K, n], corrected by nearest neighbours' residuals."""
    n, errors = len(observed), observed - backups
    mixture, fold = np.empty(backups.shape), np.arange(n) % _FOLDS
    for held_out in range(_FOLDS):
        mixture[:, fold == held_out] = _blend(errors[:, fold != held_out])[:, None]
    residual = (mixture * errors).sum(0)

    distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
    nearest = distances.topk(_NEIGHBOURS, largest=False).indices.numpy(force=True)
    means = residual[nearest].cumsum(1) / np.arange(1, _NEIGHBOURS + 1)
    shrunk = means * (residual @ means / ((means**2).sum(0) + 1e-300)).clip(0, 1)
    left = residual[:, None] - shrunk
    left = left[:, (left**2).sum(0).argmin()]
    return Denoised(observed - left, mixture, left @ left <= _QUIET * (errors**2).sum(1).min())


def _blend(errors: np.ndarray) -> np.ndarray:
    """Weights of at least 0 that sum to 1, and minimise the blended squared error."""
    scale = np.sqrt((errors**2).sum(1).min()) or 1.0
    system = np.vstack([errors.T / scale, np.ones(len(errors))])
    weights = nnls(system, np.append(np.zeros(errors.shape[1]), 1), maxiter=50 * len(errors))[0]
    return weights / weights.sum()
