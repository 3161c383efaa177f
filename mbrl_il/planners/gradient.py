"""The default planner: an actor-critic that takes gradients through the model.

As in SVG (Heess and others, 2015), the gradient of the return flows back through the model's
reparameterised steps. As in Dreamer (Hafner and others, 2020), the rollouts are short, start from
real states, and are scored by λ-returns, which the critic learns too.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mbrl_il.core import Metrics, Model, Plan, Planner, Policy, Value
from mbrl_il.data import Dataset, Transitions
from mbrl_il.defaults import capacity, supplied
from mbrl_il.errors import InputError
from mbrl_il.nn.actor_critic import (
    Actor,
    CategoricalActor,
    Critic,
    EMAPolicy,
    GaussianActor,
)
from mbrl_il.nn.graphs import Replayed, suits_graphs
from mbrl_il.nn.networks import Adam, Normaliser, annealing, exact, freshness, frozen_copy, inverse
from mbrl_il.nn.rollouts import POOL, Rollout, Starts, early_states, effort, imagine
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, integers
from mbrl_il.recipe import RECIPE


class GradientPlanner(Planner):
    """Alternates between improving an actor in the model and fitting its value.

    The actor also earns an entropy bonus, whose temperature follows a target as in SAC (Haarnoja
    and others, 2018). The bonus stays out of the value, which the loss needs in real reward units.

    Args:
        iterations: Batches of rollouts a round. By default `base_iterations` for a round of 50
            steps, growing with the round's size to the power of `growth`.
        horizon: Imagined steps before the value takes over. Each past action in the state adds
            one, since an action may take that long to show.
        rollouts: Rollouts a batch.
        hidden: Hidden layers of the actor and of the value. By default two, which widen as the
            data grows.
        rate: The actor's learning rate.
        start_recency: Real state i starts a rollout as often as i to this power.
        carried: The share of rollouts that go on from where the last ones ended.
        short_sighted: Where the system can fall, warm the actor up on a horizon that grows with
            the data until it is γ's. The plan's value is at γ throughout. A run turns this on for
            continuous actions, unless it is given a `gamma`.
        range_penalty: Penalise states beyond the range that the system has survived.
        sharp_critic: Start the value's first layer steep, and fit it in more minibatches.
        normed_critic: Give the value layer normalisation. By default it gets that once it is
            wider than 64, since a plain one can then diverge.
        target_entropy: Of a column of the action, less a uniform policy's. Not for `fqi`.
        entropy_decay: What a real step takes off that target at first, until an episode terminates.
        ema: The newest actor's least share in the moving average that acts. Its share is larger
            while a round is much of the data. With 0 it acts alone.
    """

    tuned_as = "gradient"
    ema_policy: EMAPolicy | None = None
    far_critic: Critic | None = None  # at γ, while the actor's own critic is short-sighted

    @supplied
    def __init__(
        self,
        problem: Problem,
        *,
        iterations: int | None = None,
        base_iterations: int,
        growth: float,
        horizon: int,
        rollouts: int,
        hidden: Sequence[int] | None = None,
        rate: float,
        start_recency: float,
        carried: float,
        short_sighted: bool = False,
        range_penalty: bool,
        sharp_critic: bool = False,
        normed_critic: bool | None = None,
        target_entropy: float,
        entropy_decay: float,
        ema: float,
    ) -> None:
        sizes = {"iterations": iterations, "horizon": horizon, "rollouts": rollouts, "rate": rate}
        for name, size in (sizes | {"base_iterations": base_iterations}).items():
            if size is not None and not size > 0:
                raise InputError(f"The planner's {name} must be positive, not {size}.")
        if not (0 <= carried <= 1 and 0 <= ema <= 1 and min(growth, start_recency) >= 0):
            raise InputError(
                "carried and ema must be from 0 to 1; growth and start_recency at least 0."
            )
        self.problem, self.rate, self.grows = problem, rate, hidden is None
        self.hidden = (
            [capacity(problem.observations.feature_width)] * 2 if hidden is None else hidden
        )
        self.iterations, self.base_iterations, self.growth = iterations, base_iterations, growth
        late = problem.window.past_actions if problem.window else 0
        self.horizon, self.rollouts = horizon + late, rollouts
        self.start_recency, self.carried = start_recency, carried
        self.short_sighted, self.range_penalty = short_sighted, range_penalty
        self.sharp_critic, self.normed_critic, self.ema = sharp_critic, normed_critic, ema
        self.target_entropy, self.entropy_decay = target_entropy, entropy_decay
        self.inputs = Normaliser(problem.observations)
        self.actor = self.make_actor().to(problem.device)
        wide = max([0, *self.hidden]) > RECIPE.narrowest
        normed = wide if normed_critic is None else normed_critic
        self.critic = Critic(
            self.inputs, self.hidden, problem.device, sharp=sharp_critic, normed=normed
        )
        self.optimiser = Adam(self.actor.parameters())
        self.temperature = exact(RECIPE.first_temperature, problem.device)

    def make_actor(self) -> Actor:
        kind = CategoricalActor if self.problem.actions.finite else GaussianActor
        return kind(self.problem, self.inputs, self.hidden)

    def plan(self) -> Plan:
        value = (self.far_critic or self.critic).value
        return Plan(self.ema_policy or frozen_copy(self.actor), frozen_copy(value))

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        context = self._prepare(model, data, rng)
        iterations = self.iterations or effort(data, self.base_iterations, self.growth)
        # The rates fall to 0 over the second half of the round, so that the actor settles.
        # Wider layers take smaller steps.
        annealed = annealing(data) / max(1, self.actor.network.width / RECIPE.narrowest)
        paces = [annealed * min(1, 2.0 * (1 - done / iterations)) for done in range(iterations)]
        # Discrete actions copy the generator.
        replays = suits_graphs(self.problem, model) and not self.problem.actions.finite
        step = Replayed(
            partial(self.gradient_step, context),
            rng,
            lambda: replays and all(critic.started() for critic in self._critics),
        )
        for pace in exact(paces, self.problem.device):
            if not step(pace):
                self.critic.settle(context.real.reward[0] / (1 - context.gamma))
                break
        share = max(self.ema, freshness(data)) if self.ema else 1
        self.ema_policy = EMAPolicy(self.actor, self.ema_policy, share) if share < 1 else None
        metrics = (self.far_critic or self.critic).metrics(self.optimiser)
        warming = {"warm_up_horizon": 1 / (1 - context.gamma)} if self.far_critic else {}
        return metrics | warming | {"gamma": self.problem.gamma}

    def gradient_step(self, context: "RoundContext", pace: Tensor) -> bool:
        """Update the actor and then the critic from one batch of rollouts, at `pace` times their
        rates. Returns False if there is nothing to plan for yet.
        """
        rollout, returns = self.improve(context, self.rate * pace)
        if not self.critic.started() and _nothing_to_gain(self.problem, context.real, rollout):
            return False
        returns = _attainable(returns, rollout, context.rewards, context.gamma)
        self.critic.fit(rollout, returns, context.rng, pace, context.minibatches)
        if self.far_critic:
            with torch.no_grad():
                returns = self.far_critic.returns(rollout, self.problem.gamma)
            returns = _attainable(returns, rollout, context.rewards, self.problem.gamma)
            self.far_critic.fit(rollout, returns, context.rng, pace, 1)
        context.starts.advance(rollout, context.rng)
        return True

    def improve(self, context: "RoundContext", rate: Tensor) -> tuple[Rollout, Tensor]:
        """Update the actor from new rollouts. Returns them, with their λ-returns."""
        value, model, rng = self.critic.value, context.model, context.rng
        kind = CounterfactualEstimator if self.problem.actions.finite else PathwiseEstimator
        estimator = kind(self.actor, model, rng)  # type: ignore[arg-type]
        rollout = imagine(
            model, estimator.act, context.starts.obs, self.horizon, rng, differentiable=True
        )
        rollout = context.penalty.apply(rollout, self.actor)
        returns = self.critic.returns(rollout, context.gamma)
        if not self.critic.started():  # the returns have no scale yet
            return rollout, returns
        gain = returns[0].mean() / value.scale
        objectives = estimator.objectives(gain, rollout, lambda obs: context.gamma * value(obs))
        for surrogate, entropy in objectives:
            self.optimiser.minimise(-surrogate - self.temperature.float() * entropy, rate)
        shortfall = (context.target_entropy - entropy.detach().double()).nan_to_num(1).clamp(-1, 1)
        self.temperature.mul_((RECIPE.temperature_rate * shortfall).exp()).clamp_(1e-5, 10)
        return rollout, returns

    @property
    def _critics(self) -> list[Critic]:
        return [critic for critic in (self.critic, self.far_critic) if critic]

    def _copy_critic(self) -> Critic:
        return copy.deepcopy(self.critic, {id(self.inputs): self.inputs})

    def _grow(self, rows: int, obs: Tensor, rng: Rng) -> None:
        width = capacity(self.problem.observations.feature_width, rows)
        if self.grows and width > self.actor.network.width:
            self.ema_policy = None
            self.actor.network.widen(width)
            self.optimiser.start(self.actor.parameters())
            for critic in self._critics:
                critic.widen(width, obs, rng, normed=self.normed_critic is not False)

    def _prepare(self, model: Model, data: Dataset, rng: Rng) -> "RoundContext":
        real, gamma = data.pool(POOL, rng), self.problem.gamma
        self._grow(len(data), real.obs, rng)
        # One odd episode must not move the inputs' scales under a policy that took long to learn.
        self.inputs.fit(real.obs, freshness(data) if self.inputs.offset.any() else 1.0)
        if data.edition(len(data)):  # V may have learned from a row that is now set aside
            for critic in self._critics:
                critic.forget_beyond(2 * real.reward.abs().max() / (1 - gamma))
        if self.short_sighted and _can_fall(real):
            horizon = max(RECIPE.first_horizon, len(data) / RECIPE.steps_per_horizon)
            gamma = min(gamma, 1 - 1 / horizon)
        warming = gamma < self.problem.gamma
        self.far_critic = (self.far_critic or self._copy_critic()) if warming else None
        penalty = UncertaintyPenalty(model, real, self.critic.value, gamma, self.range_penalty)
        # Where episodes can end, noisy actions teach the policy to recover. Elsewhere they only
        # lower its return.
        decay = 0.0 if _can_fail(real) else self.entropy_decay * len(data)
        target_entropy = self.target_entropy - decay / (1 + decay / RECIPE.most_entropy_decay)
        starts = Starts(
            early_states(real), self.rollouts, rng, recency=self.start_recency, carried=self.carried
        )
        minibatches = effort(data, RECIPE.critic_minibatches, 0.5 if self.sharp_critic else 0)
        rewards = torch.stack([*real.reward.aminmax(), real.reward.new_zeros(())])
        return RoundContext(
            model, real, rewards, starts, penalty, gamma, target_entropy, minibatches, rng
        )


@dataclass(frozen=True)
class RoundContext:
    """What all the gradient steps of one round share."""

    model: Model
    real: Transitions
    rewards: Tensor  # the least and the most so far, and 0 for an end
    starts: Starts
    penalty: "UncertaintyPenalty"
    gamma: float
    target_entropy: float
    minibatches: int  # of the critic
    rng: Rng


@torch.no_grad()
def _attainable(returns: Tensor, rollout: Rollout, rewards: Tensor, gamma: float) -> Tensor:
    """`returns`, kept to what the rewards allow, or bootstrapping could carry a value far off.

    A rule may pay more than any real step did, so `rewards` takes in those of the rollout.
    """
    least, most = torch.cat([rewards, rollout.reward.flatten().nan_to_num(0, 0, 0)]).aminmax()
    rewards[:2] = torch.stack([least, most])
    return returns.clamp(least / (1 - gamma), most / (1 - gamma))


def _can_fail(real: Transitions) -> bool:
    """Whether episodes terminate, and not all at one known step as by a clock."""
    steps = real.step[real.terminated].unique()
    return len(steps) > 1 or bool((steps < 0).any())


def _can_fall(real: Transitions) -> bool:
    """Whether episodes end by failure, while some ways of going on pay more than others.

    A far-sighted actor that is still clumsy then settles for standing still, or for ending at once.
    """
    falls, lived = real[real.terminated], real.reward[~real.terminated]
    if not _can_fail(real) or len(lived.unique()) < 2:
        return False
    costly = lived.max() > 0 or falls.reward.max() < lived.min()
    return bool(costly and falls.reward.max() <= lived.max())


def _nothing_to_gain(problem: Problem, real: Transitions, rollout: Rollout) -> bool:
    """Whether every step, real or imagined, has paid the same and ended nothing."""
    if problem.reward or problem.terminated:  # a rule may pay where no rollout has been yet
        return False
    alike = all((rows.reward == real.reward[0]).all() for rows in (real, rollout))
    return alike and not real.terminated.any() and bool((rollout.continues == 1).all())


class PathwiseEstimator:
    """The policy gradient for continuous actions: backpropagation through the whole rollout."""

    def __init__(self, actor: GaussianActor, model: Model, rng: Rng) -> None:
        self.actor, self.model, self.rng = actor, model, rng
        self.draws: list[Tensor] = []

    def act(self, obs: Tensor) -> Tensor:
        action, draw = self.actor.draw(obs, self.rng)
        self.draws.append(draw)
        return action

    def objectives(
        self, gain: Tensor, rollout: Rollout, ahead: Value
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each update of the actor: a surrogate with the gradient of `gain`, and the entropy.

        `ahead` is the discounted value of a next state.
        """
        if self.actor.inputs.codec.categorical:
            gain = gain + self._score_function_term(gain, rollout, ahead)
        yield gain, _mean(self.actor.entropy(torch.stack(self.draws)), rollout.alive()[:-1])

    def _score_function_term(self, gain: Tensor, rollout: Rollout, ahead: Value) -> Tensor:
        """No gradient passes through a discrete column, but one does through its probability."""
        (of_reward,) = torch.autograd.grad(gain, rollout.reward, retain_graph=True)
        obs, action = rollout.obs[:-1].flatten(0, 1), torch.cat(rollout.actions)
        drawn = self.model.predict(obs, action, self.rng)
        with torch.no_grad():
            baseline = (rollout.continues * ahead(rollout.obs[1:])).reshape(-1, 1)
            advantage = drawn.continues * ahead(drawn.next_obs) - baseline
        return of_reward.flatten() @ (drawn.prob * advantage).sum(-1)


class CounterfactualEstimator:
    """The policy gradient for discrete actions, which have no gradient of their own.

    Each action is compared with an alternative that differs in one column. The model tells how
    the step would change, under common random numbers, and the rollout's gradient tells what that
    change is worth.
    """

    def __init__(self, actor: CategoricalActor, model: Model, rng: Rng) -> None:
        self.actor, self.model, self.rng = actor, model, rng

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.actor.act(obs, self.rng)

    def objectives(
        self, gain: Tensor, rollout: Rollout, ahead: Value
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """As `PathwiseEstimator.objectives`, for each minibatch of the rollout's steps."""
        actor, codec, rng = self.actor, self.actor.actions, self.rng
        obs, alive = rollout.obs[:-1].detach().flatten(0, 1), rollout.alive()[:-1].flatten()
        action = torch.cat(rollout.actions)
        column = integers(codec.width, (len(obs), 1), rng)
        size, low = actor.sizes[column], codec.low[column]
        shift = 1 + integers(2**30, column.shape, rng) % (size - 1).clamp(min=1)
        other = (action.gather(1, column) - low + shift) % size
        alternative = action.scatter(1, column, other + low)
        advantage = self._advantage(gain, rollout, obs, action, alternative, ahead)
        # One alternative stands for all of them, and one minibatch for all the steps.
        advantage = advantage * (size[:, 0] - 1) * codec.width * RECIPE.discrete_minibatches
        place = column * max(codec.sizes) + other.long()
        order = torch.randperm(len(obs), generator=rng, device=rng.device)
        for rows in order.chunk(RECIPE.discrete_minibatches):
            logits = actor.logits(obs[rows])
            chance = logits.softmax(-1).flatten(1).gather(1, place[rows])[:, 0]
            yield chance @ advantage[rows], _mean(actor.entropy(logits), alive[rows])

    def _advantage(
        self,
        gain: Tensor,
        rollout: Rollout,
        obs: Tensor,
        action: Tensor,
        alternative: Tensor,
        ahead: Value,
    ) -> Tensor:
        """What `gain` would rise by, to first order, if each step took its alternative."""
        parts = [part for step in rollout.steps for part in vars(step).values()]
        gradients = torch.autograd.grad(gain, parts, materialize_grads=True)
        of_obs, of_reward, of_continues = (torch.cat(gradients[i::3]) for i in range(3))
        with torch.no_grad():
            taken = self.model.sample(obs, action, self.rng.clone_state())
            other = self.model.sample(obs, alternative, self.rng)
            reward = other.reward - taken.reward
            if columns := self.actor.inputs.codec.categorical:  # which no gradient passes through
                jumped = taken.next_obs.clone()
                jumped[:, columns] = other.next_obs[:, columns]
                reward += taken.continues * (ahead(jumped) - ahead(taken.next_obs))
            moved = (of_obs * (other.next_obs - taken.next_obs)).sum(-1)
            return moved + of_reward * reward + of_continues * (other.continues - taken.continues)


def _mean(numbers: Tensor, weights: Tensor) -> Tensor:
    return (numbers * weights).sum() / weights.sum().clamp(min=1e-30)


class UncertaintyPenalty:
    """Ends rollouts early where the model is uncertain, with a poor value in place of the rest.

    It is a soft form of MOReL's pessimistic MDP (Kidambi and others, 2020). A state is uncertain if
    the model's members disagree on what follows it. With `ranges`, where episodes can end, so is a
    state beyond all that the system has survived: a few terminations do not show every limit.
    """

    def __init__(
        self, model: Model, real: Transitions, value: Value, gamma: float, ranges: bool = True
    ) -> None:
        self.model, self.gamma = model, gamma
        low, high = torch.cat([real.obs, real.next_obs[~real.terminated]]).aminmax(dim=0)
        self.middle, self.gain = (low + high) / 2, inverse((high - low) / 2)
        can_end = bool(real.terminated.any())
        few = int((high > low).sum()) <= RECIPE.most_ranged_columns
        self.ranges = ranges and can_end and few
        self.poor = float(real.reward.quantile(RECIPE.poor)) / (1 - gamma)
        some = real[:: max(len(real) // RECIPE.calibration_rows, 1)]
        if can_end:  # poor rewards lead to an end, so they cannot go on for ever
            low_value = float(value(some.obs).detach().quantile(RECIPE.poor))
            self.poor = min(max(self.poor, low_value), 0)
        self.usual = 0.0  # the disagreement that real steps reach
        if len(real) >= RECIPE.calibration_rows:
            self.usual = float(model.disagreement(some.obs, some.action).quantile(0.95))

    def apply(self, rollout: Rollout, policy: Policy) -> Rollout:
        """`rollout`, in which each step halts with probability 1 − exp(−hazard)."""
        reached = rollout.obs[1:]
        hazard = torch.zeros_like(rollout.reward)
        if self.usual > 0:
            with torch.no_grad():
                states = reached[:: RECIPE.asked_every].flatten(0, 1)
                ratio = self.model.disagreement(states, policy.act(states)) / self.usual
            ratio = ratio.view(-1, hazard.shape[1]).repeat_interleave(RECIPE.asked_every, 0)
            hazard = RECIPE.disagreement_hazard * (ratio[: len(hazard)] - RECIPE.tolerated).relu()
        if self.ranges:
            beyond = (((reached - self.middle) * self.gain).abs() - 1).relu().sum(-1)
            hazard = hazard + beyond
        trusted = rollout.continues * (-hazard).exp()
        reward = rollout.reward + self.gamma * self.poor * (rollout.continues - trusted)
        return replace(rollout, reward=reward, continues=trusted)
