"""What samples say without the true MDP: the online loss, and imagined against real return."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import torch
from torch import Tensor

from mbrl_il.advantage import expected_return, observed_return
from mbrl_il.core import Model, Outcomes, Policy, Value
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.intervals import MIN_SAMPLES, Estimate, sample_mean, span_of
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.metrics import Row, finite
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, derive_rng, draw_seed
from mbrl_il.regret.tracker import Tracker
from mbrl_il.systems.system import System
from mbrl_il.trainer import Round

_TAIL = 1e-4  # a rollout stops once the rest of it has this much weight
_KEPT = 512
_MIN_STEPS, _MAX_STEPS = 256, 2048  # in the window, and scored in a round
_MIN_EPISODES, _MAX_EPISODES = 3, 64
_STARTS = 256


class OnlineLoss(Tracker):
    """Scores each model on the batch that it has not seen, and the newest on the same steps.

    The loss is the squared error of the predicted mean (the Brier score for a discrete column),
    which any `Model` offers. Each column is divided by its variance, so units do not matter.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # Reservoir sampling: the rows with the lowest random tickets are uniform over all the data.
        self.tickets = torch.empty(0, dtype=torch.float64, device=problem.device)
        self.rows = torch.empty(0, dtype=torch.long, device=problem.device)
        self.errors = torch.empty(0, problem.observations.width + 2, device=problem.device)

    @torch.no_grad()
    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        tickets = torch.rand(
            len(round.batch), generator=rng, dtype=torch.float64, device=rng.device
        )
        drawn = _lowest(tickets)
        batch, value, gamma = round.batch[drawn], round.played_plan.value, self.problem.gamma
        outcomes = round.played_model.predict(batch.obs, batch.action, rng)
        errors = self._errors(outcomes, batch)
        error = expected_return(outcomes, value, gamma) - observed_return(batch, value, gamma)

        tickets = torch.cat([self.tickets, tickets[drawn]])
        kept = _lowest(tickets)
        self.tickets, self.errors = tickets[kept], torch.cat([self.errors, errors])[kept]
        self.rows = torch.cat([self.rows, len(data) - len(round.batch) + drawn])[kept]
        past = data.all()[self.rows]
        hindsight = self._errors(round.model.predict(past.obs, past.action, rng), past)
        weights = self._column_weights(past)
        regrets = ((self.errors - hindsight) @ weights).numpy(force=True)  # of a uniform sample
        # A batch gives no interval on a loss: in other episodes the model may be off by any amount.
        return (
            _row("online_loss", Estimate(float((errors @ weights).mean())))
            | _row("advantage_loss", Estimate(float(error.square().mean())))
            | _row("hindsight_regret", sample_mean(regrets, span=2 * span_of(regrets)))
        )

    def _errors(self, outcomes: Outcomes, batch: Transitions) -> Tensor:
        """For each column of the observation, the reward and termination: [B, width + 2]."""
        prob = outcomes.prob
        misses = torch.column_stack(
            [
                (prob[..., None] * (outcomes.next_obs - batch.next_obs[:, None])).sum(1),
                (prob * outcomes.reward).sum(1) - batch.reward,
                (prob * outcomes.continues).sum(1) - (~batch.terminated).float(),
            ]
        )
        errors = misses.square()
        for column in self.problem.observations.categorical:
            predicted = outcomes.next_obs[..., column]
            hit = (prob * (predicted == batch.next_obs[:, column, None])).sum(1)
            errors[:, column] = 1 - 2 * hit + _collision(prob, predicted)
        return errors

    def _column_weights(self, rows: Transitions) -> Tensor:
        """One over the error of the best constant guess; 0 for a column that never varies."""
        targets = torch.column_stack([rows.next_obs - rows.obs, rows.reward, rows.terminated])
        variance = targets.var(0, correction=0)
        varies = variance > 1e-10 * targets.square().mean(0)
        for column in self.problem.observations.categorical:
            shares = rows.next_obs[:, column].unique(return_counts=True)[1] / len(rows)
            variance[column], varies[column] = 1 - shares.square().sum(), len(shares) > 1
        return torch.where(varies, 1 / (variance * varies.sum()), 0)


def _lowest(tickets: Tensor) -> Tensor:
    """The positions of the lowest tickets, in order of time."""
    return tickets.topk(min(_KEPT, len(tickets)), largest=False).indices.sort().values


def _collision(prob: Tensor, predicted: Tensor) -> Tensor:
    """The probability that two draws from each row agree, where outcomes may repeat: [B]."""
    ordered, order = predicted.sort(1)
    distinct = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
    return torch.zeros_like(prob).scatter_add_(1, distinct, prob.gather(1, order)).square().sum(1)


class ReturnGapTracker(Tracker):
    """Splits each on-policy step's TD error, r + γV(s′) - V(s), and sums it over an episode.

    The three parts are the model's reward error, its dynamics error, and the error of the planner's
    V within the model. Each step is scored by the model and plan that played it.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.real_steps = problem, 0
        # For each step of the newest episode: the three parts, the imagined return, and a weight.
        self.recent = torch.empty(0, 5, dtype=torch.float64, device=problem.device)
        # The same, summed over each earlier episode, and then its number of steps.
        self.episodes = self.recent.new_empty(0, 6)
        self.begun, self.last_step = 0, -1
        self.value_span = self.reward_span = 0.0  # how much an episode that was not seen may differ
        self.starts = torch.empty(0, problem.observations.width, device=problem.device)

    @torch.no_grad()
    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        if round.real_steps > self.real_steps:  # logs were not played
            self._add(round, rng)
        self.real_steps = round.real_steps
        window = torch.cat([self.episodes[:, :5], self.recent.sum(0, keepdim=True)])
        reward, dynamics, value, imagined, weights = window.numpy(force=True).T
        parts = {
            "real_return": imagined + reward + dynamics + value,
            "reward_gap": reward,
            "dynamics_gap": dynamics,
            "value_gap": value,
        }
        row: Row = {"estimate/imagined_return": finite(sample_mean(imagined, weights).mean)}
        for name, part in parts.items():
            span = self.reward_span if name == "reward_gap" else self.value_span
            row |= _row(name, sample_mean(part, weights, span=span))
        return row

    def _add(self, round: Round, rng: Rng) -> None:
        batch = round.batch
        self.starts = torch.cat([self.starts, batch.obs[batch.step == 0]])[-_STARTS:]
        steps = batch[(~batch.exploratory).nonzero()[-_MAX_STEPS:, 0]]
        if not len(steps) or not len(self.starts):
            return
        values = round.played_plan.value(torch.cat([self.starts, steps.obs]))
        self.value_span = span_of(values.numpy(force=True))
        self.reward_span = max(self.reward_span, span_of(batch.reward.numpy(force=True)))
        # The explorer may have taken an episode's first steps, so any fall in the count begins one.
        before = torch.cat([steps.step.new_tensor([self.last_step]), steps.step[:-1]])
        begins = (steps.step == 0) | ((steps.step > 0) & (steps.step <= before))
        self.begun, self.last_step = self.begun + int(begins.sum()), int(steps.step[-1])
        episode = torch.cat([before.new_zeros(len(self.recent)), begins.cumsum(0)])
        scored = torch.cat([self.recent, self._score(round, steps, rng)])
        counted = torch.column_stack([scored, torch.ones_like(episode)])
        sums = counted.new_zeros(int(episode[-1]) + 1, 6).index_add_(0, episode, counted)
        self.recent, ended = scored[episode == episode[-1]], torch.cat([self.episodes, sums[:-1]])
        # Early policies drop out of the window: it reaches over the newer half of the episodes.
        age = torch.arange(len(ended), 0, -1, device=ended.device)
        later_steps = len(self.recent) + ended[:, 5].sum() - ended[:, 5].cumsum(0)
        wanted = min(max(self.begun // 2, _MIN_EPISODES), _MAX_EPISODES)
        self.episodes = ended[(age < wanted) | (later_steps < max(_MIN_STEPS, len(steps)))]

    def _score(self, round: Round, steps: Transitions, rng: Rng) -> Tensor:
        gamma, value = self.problem.gamma, round.played_plan.value
        outcomes = round.played_model.predict(steps.obs, steps.action, rng)
        backup = expected_return(outcomes, value, gamma)
        reward = steps.reward - (outcomes.prob * outcomes.reward).sum(1)
        dynamics = observed_return(steps, value, gamma) - backup - reward
        # Discounted, these weights sum to 1 over an episode, so their total counts the episodes.
        weight = 1 - gamma * (~steps.terminated).double()
        imagined = weight * value(self.starts).mean()
        scored = torch.column_stack([reward, dynamics, backup - value(steps.obs), imagined, weight])
        if round.exploration is not None and round.exploration.episode_limit is None:
            return scored  # a generative model's samples follow the discounted occupancy already
        return scored * gamma ** steps.step.clamp(min=0).double()[:, None]


def _row(name: str, estimate: Estimate) -> Row:
    ends = {"": estimate.mean, "_low": estimate.low, "_high": estimate.high}
    return {f"estimate/{name}{end}": finite(number) for end, number in ends.items()}


@dataclass(frozen=True)
class ReturnGap:
    """J_real - J_model, and its two parts."""

    total: Estimate
    reward: Estimate  # H·E[r - r̂]
    dynamics: Estimate  # H·E[γ(P - P̂)·V_model]: the expected model-advantage of real steps


def imagined_return(
    model: Model, act: Callable[[Tensor], Tensor], obs: Tensor, gamma: float, rng: Rng
) -> Tensor:
    """A discounted rollout from each of `obs`: [B].

    Unlike a planner's rollout it may be long, so it keeps no steps and stops once all have ended.
    """
    total, weight = obs.new_zeros(len(obs)), obs.new_ones(len(obs))
    for _ in range(math.ceil(-math.log(_TAIL) / (1 - gamma))):
        step = model.sample(obs, act(obs), rng)
        total, weight = total + weight * step.reward, weight * gamma * step.continues
        obs = torch.where(weight[:, None] > 0, step.next_obs, obs)  # past its end, it may diverge
        if weight.max() < _TAIL:
            break
    return total


@torch.no_grad()
def estimate_model_advantage(
    model: Model,
    policy: Policy,
    problem: Problem,
    obs: Tensor,
    next_obs: Tensor,
    *,
    terminated: Tensor | None = None,
    value: Value | None = None,
    draws: int = 256,
    seed: int = 0,
) -> list[Estimate]:
    """Eq. 1 for each row: γ[V(s′) - E V(s″)], where s″ follows s under `policy` in `model`.

    V is sampled by rollouts in the model, unless `value` is given; the intervals do not cover the
    errors of a given value. `terminated` marks the rows whose s′ ended the episode.
    """
    _require_samples("draws", draws)
    width = problem.observations.width
    if obs.shape != next_obs.shape or obs.shape[1:] != (width,):
        shapes = f"{tuple(obs.shape)} and {tuple(next_obs.shape)}"
        raise InputError(f"obs and next_obs must both be rows [B, {width}], not {shapes}.")
    rng = derive_rng(seed, device=problem.device)

    def act(rows: Tensor) -> Tensor:
        return policy.act(rows, rng)

    before, reached = obs.repeat(draws, 1), next_obs.repeat(draws, 1)
    step = model.sample(before, act(before), rng)
    both = torch.cat([reached, step.next_obs])
    values = value(both) if value else imagined_return(model, act, both, problem.gamma, rng)
    actual, expected = values.reshape(2, draws, -1)
    actual = actual if terminated is None else actual * ~terminated
    both = problem.gamma * torch.stack([actual, step.continues.reshape(draws, -1) * expected])
    rows = both.permute(2, 0, 1).numpy(force=True)
    return [sample_mean(row[0] - row[1], span=span_of(row)) for row in rows]


@torch.no_grad()
def estimate_performance_difference(
    real: gym.Env,
    model: Model,
    policy: Policy,
    problem: Problem,
    *,
    episodes: int = 20,
    rollouts: int = 16,
    deterministic: bool = True,
    seed: int = 0,
) -> ReturnGap:
    """J_real(π) - J_model(π) = H·E_{d_real} D[V_model], from new real episodes.

    Along an episode the sum of D telescopes, so V_model is needed only at its two ends, where
    `rollouts` rollouts in the model sample it without bias. Errors that the model would make after
    the env's time limit go unseen.
    """
    _require_samples("episodes", episodes)
    if rollouts < 1:
        raise InputError(f"rollouts must be at least 1, not {rollouts}.")
    rng = derive_rng(seed, device=problem.device)
    system, gamma = System(real, problem), problem.gamma

    def act(rows: Tensor) -> Tensor:
        return policy.act(rows, None if deterministic else rng)

    if isinstance(masked := policy, MaskedPolicy):
        system.instead = lambda obs, wished, mask, _: masked.act(obs, mask=mask)
    for _ in range(episodes):
        system.reset(draw_seed(rng))
        while system.obs is not None:
            system.step(act(system.obs))
    steps = system.view.states(system.take())
    first, last = steps[steps.step == 0], steps[steps.terminated | steps.truncated]
    episode, discount = (steps.step == 0).cumsum(0) - 1, gamma ** steps.step.double()

    def discounted(per_step: Tensor) -> Tensor:
        return discount.new_zeros(episodes).index_add_(0, episode, discount * per_step)

    ends = torch.cat([first.obs, last.next_obs]).repeat(rollouts, 1)
    imagined = imagined_return(model, act, ends, gamma, rng).reshape(rollouts, 2, -1)
    start, rest = imagined.mean(0)
    returns = discounted(steps.reward) + gamma ** (last.step + 1) * ~last.terminated * rest
    outcomes = model.predict(steps.obs, steps.action, rng)
    reward = discounted(steps.reward - (outcomes.prob * outcomes.reward).sum(-1))
    # A real episode that was not seen may earn whatever one seen or imagined did.
    span = span_of(returns.numpy(force=True), imagined[:, 0].numpy(force=True))
    reward_span = span_of(steps.reward.numpy(force=True), outcomes.reward.numpy(force=True))
    total = returns - start
    parts = (total, span), (reward, reward_span), (total - reward, span)
    return ReturnGap(*(sample_mean(part.numpy(force=True), span=its) for part, its in parts))


def _require_samples(name: str, count: int) -> None:
    if count < MIN_SAMPLES:
        raise InputError(f"An interval needs at least {MIN_SAMPLES} {name}, not {count}.")
